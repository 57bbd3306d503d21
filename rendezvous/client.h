/* A node's side of rendezvous/server.h. It finds the endpoint, or becomes it, and then keeps what
 * the endpoint has said. Nothing here waits: the owner calls client_step, and reads the fields. */
#pragma once

#include "base/cause.h"
#include "rendezvous/client_connect.h"

struct client {
    struct connection connection;
    bool ready;
    bool said_ready;
    bool quitting;

    /* A ping that was answered gives a lease from when it was sent. */
    double still; /* set by the owner: for how long the ranks are known to have made no progress */
    double pinged_at;
    double pinged_clock;
    bool awaits_pong;
    double lease_from;
    struct silence silence;
    bool writing; /* set by the owner: its ranks have been told to stop, and are saving */
    bool others_write;
    double clock_offset; /* the endpoint's clock_now, less ours */
    double clock_doubt;

    /* Of the latest round. */
    struct membership membership; /* its `round` is 0 until this node has a place */
    json_t *start;                /* owns its strings */
    json_t *answers;              /* by key */
    bool stopping;                /* the ranks must stop */
    bool secondary;               /* because of an error that only follows from another rank's */
    bool alarmed;                 /* this node has asked for that */
    bool quiet;                   /* no node runs a rank */
    json_t *result;               /* the answer to "ended", once all have sent that */
    enum next_action next_action;
    int next_restart;

    bool over; /* the job is, for this node */
    struct cause ending;
    bool cut_off; /* the others may start again at any moment, so its ranks are killed at once */
};

/* The caller fills in the connection's first three members. `client` must stay in place. */
int client_open(struct client *client, double now, struct error *err);
/* Call when the connection's epoll is readable, and after client_rest seconds. */
void client_step(struct client *client, double now);
double client_rest(const struct client *client);
/* Asks for a place in the next round, and forgets the last. */
void client_ready(struct client *client);
/* Sends a message about the current round. Takes `fields` over. */
void client_send(struct client *client, const char *kind, json_t *fields);
/* `why` is a predicate. The node's ranks must be gone before client_close. */
void client_quit(struct client *client, const char *why, bool unfit);
void client_close(struct client *client);
