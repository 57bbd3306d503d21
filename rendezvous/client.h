/* A node's side of rendezvous/server.h. It finds the endpoint, or becomes it, and then keeps what
 * the endpoint has said. Nothing here waits: the owner calls client_step, and reads the fields. */
#pragma once

#include "base/strv.h"
#include "rendezvous/link.h"
#include "rendezvous/resolver.h"
#include "rendezvous/round.h"
#include "rendezvous/server.h"

struct search {
    struct resolver *resolver;
    size_t next;       /* among its addresses, times the choices of port */
    struct link *call; /* until it has been welcomed */
    bool introduced;
    struct label callee;
    int port;
    double began;
    double called_at;
    double retry_at;
    double next_notice;
    struct text tried; /* in this pass over the addresses */
    char *last_tried;
    char *obstacle; /* why this node, which should listen, does not */
};

struct client {
    struct rdzv_settings rdzv;
    server_reducer *judge;
    void (*notice)(const char *text, bool warning);
    int epoll;
    double now;
    struct search search;
    struct server *server; /* if this is the endpoint */
    struct link *link;     /* NULL until it has been welcomed, and after it is lost */
    bool ready;
    bool said_ready;
    bool quitting;

    /* A ping that was answered gives a lease from when it was sent. */
    double still; /* set by the owner: for how long the ranks are known to have made no progress */
    double pinged_at;
    double pinged_clock;
    bool awaits_pong;
    double lease_from;
    bool warned;
    double protected_at; /* when a silence was last borne, since the ranks might be training */
    bool writing;        /* set by the owner: its ranks have been told to stop, and are saving */
    bool others_write;
    double clock_offset; /* the endpoint's clock_now, less ours */
    double clock_doubt;

    /* Of the latest round. */
    json_t *start;
    json_t *answers; /* by key */
    json_t *alarm;   /* the first, once the ranks must stop */
    bool alarmed;
    bool quiet;
    json_t *verdict; /* the whole message */

    json_t *ending; /* the job's verdict, once it is over for this node */
    bool cut_off;   /* the others may start anew any moment, so its ranks get no grace */
};

/* The caller fills in `terms`, `judge` and `notice`. `client` must stay in place. */
int client_open(struct client *client, double now, struct error *err);
/* Call when client->epoll is readable, and after client_rest seconds. */
void client_step(struct client *client, double now);
double client_rest(const struct client *client);
/* Asks for a place in the next round, and forgets the last. */
void client_ready(struct client *client);
/* Sends a message about the current round. Takes `fields` over. */
void client_send(struct client *client, const char *kind, json_t *fields);
/* `why` is a predicate. The node's ranks must be gone before client_close. */
void client_quit(struct client *client, const char *why, bool unfit);
/* Ends the job for this node with 125. */
void client_give_up(struct client *client, const char *format, ...) PRINTF_LIKE(2, 3);
void client_close(struct client *client);

/* client_search.c: until client->link is set. */
void search_step(struct client *client);
/* Whether there is anything left to search for. */
bool search_goes_on(const struct client *client);
void search_free(struct search *search);
/* "HOST:PORT". */
char *search_describe_endpoint(const struct rdzv_settings *rdzv);
