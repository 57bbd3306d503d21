/* The other nodes, as calls for the supervisor's sequential code. The links are served on every
 * turn of the loop, whatever that code waits for, and a stop signal is passed on at once.
 *
 * All nodes run the same steps. At each they post a value under a key, and get the same answer,
 * which the endpoint computes with its reducer. */
#pragma once

#include "launcher/config/config.h"
#include "rendezvous/address.h"
#include "rendezvous/port.h"
#include "rendezvous/round.h"

struct cluster;

/* What the endpoint has said of the current round. */
struct cluster_state {
    bool is_endpoint;
    bool stopping;     /* another node's ranks have failed, or the set of nodes changes */
    bool secondary;    /* that failure only follows from another rank's */
    bool over;         /* the job has ended for this node */
    bool succeeded;    /* and without a failure */
    bool cut_off;      /* the others may start again at any moment */
    bool interrupted;  /* a wait has failed because the round was stopped */
    bool idle;         /* this node has said that it runs no rank */
    bool others_run;   /* some node still runs a rank */
    bool others_write; /* some node's ranks are saving their work */
    bool has_result;   /* all nodes have reported */
    enum next_action next_action;
    int next_restart;
};

/* Begins to join, and does not wait. */
struct cluster *cluster_open(const struct config *config, int ranks, server_reducer *reduce,
                             struct error *err);
struct cluster_state cluster_state(const struct cluster *cluster);
/* With the endpoint's values, once it has welcomed this node. */
const struct rdzv_settings *cluster_settings(const struct cluster *cluster);
const struct membership *cluster_membership(const struct cluster *cluster);
/* Asks for a place in the next round. */
void cluster_apply(struct cluster *cluster);
/* The next cluster_apply keeps this round, in which the nodes have only waited for their GPUs. */
void cluster_keep_round(struct cluster *cluster);
/* Gives 1 once this node has its place, and 0 at the deadline. */
int cluster_await_place(struct cluster *cluster, double deadline, struct error *err);
/* Whether the round must end: for a failure or a change on any node, or a signal here. */
bool cluster_is_stopping(const struct cluster *cluster);
/* Fails with the reason for that. */
int cluster_interrupt(struct cluster *cluster, struct error *err);

struct label cluster_key(const char *name, int number);
/* Takes `value` over. The answer comes once `among` nodes have posted, or for 0 all. */
void cluster_post(struct cluster *cluster, const char *key, json_t *value, int among);
bool cluster_has_answer(const struct cluster *cluster, const char *key);
/* The answer, once, or NULL. */
json_t *cluster_take(struct cluster *cluster, const char *key);
/* Waits for it. */
json_t *cluster_await(struct cluster *cluster, const char *key, struct error *err);
/* Posts, and waits for all. */
json_t *cluster_agree(struct cluster *cluster, const char *key, json_t *value, struct error *err);
/* Node 0 takes the store's port, and all nodes learn it. */
int cluster_agree_on_port(struct cluster *cluster, struct port *port, bool listening,
                          struct error *err);

/* The numeric address by which the other nodes have reached this one. */
struct label cluster_own_address(const struct cluster *cluster);
/* The first address of this host's name, if a name server gives it within seconds. */
union address cluster_resolve_own_name(const struct cluster *cluster);
/* What to add to clock_now to get the endpoint's. Takes NULL. */
double cluster_clock_shift(const struct cluster *cluster);

/* For the next ping: seconds without progress, and whether stopped ranks are saving their work. */
void cluster_set_stillness(struct cluster *cluster, double seconds);
void cluster_set_writing(struct cluster *cluster, bool writing);
/* Each acts once in a round. They say that a rank here has failed, and that none runs here. */
void cluster_alarm(struct cluster *cluster, bool secondary);
void cluster_idle(struct cluster *cluster, bool finished);
/* Sends this node's report, which it takes over, and waits for the round's result: an object of
 * failure_report. NULL after a stop signal. */
json_t *cluster_end_round(struct cluster *cluster, json_t *node_report);

/* Tells the others why this node cannot go on. Before the first round of a job of fixed size, it
 * waits a little for them, so that they need not wait for it. */
void cluster_resign(struct cluster *cluster, const struct error *why);
/* Call once the ranks are gone. Takes NULL, and leaves it. */
void cluster_close(struct cluster **cluster);
