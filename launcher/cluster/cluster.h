/* The other nodes, for the supervisor's sequential code. The links are served on every turn of the
 * loop, whatever that code waits for, and a stop signal is passed on at once.
 *
 * All nodes run the same steps. At each they post a value under a key, and get the same answer,
 * which the endpoint works out by the table in cluster_judge.c. */
#pragma once

#include "launcher/config/config.h"
#include "launcher/process/loop.h"
#include "rendezvous/client.h"
#include "rendezvous/membership.h"

struct cluster {
    const struct config *config;
    struct client client;
    struct fd_watch *watch;
    struct resolver *own_name;
    struct membership membership; /* of the current round, less the store's port */
    struct label master;
    bool unused; /* the nodes have only waited for their GPUs in this round */
    bool idle;
    bool called_off;       /* a wait has failed because the round was stopped */
    struct strv variables; /* the interfaces that we chose */
};

/* `purpose` is "launch", "launch with --wait" or "check". It begins to join, and does not wait. */
struct cluster *cluster_open(const struct config *config, const char *purpose, int ranks,
                             struct error *err);
/* Asks for a place in the next round, unless it has one in a round that has not been used. */
void cluster_apply(struct cluster *cluster);
/* Waits for that place. Gives 1 once it has it, and 0 at the deadline. */
int cluster_await_place(struct cluster *cluster, double deadline, struct error *err);
/* Whether the round must end: for a failure or a change on any node, or a signal here. */
bool cluster_is_stopping(const struct cluster *cluster);
/* Fails with the reason for that. */
int cluster_call_off(struct cluster *cluster, struct error *err);

struct label cluster_key(const char *name, int number);
/* Takes `value` over. The answer comes once `among` nodes have posted, or for 0 all. */
void cluster_post(struct cluster *cluster, const char *key, json_t *value, int among);
/* The answer, once, or NULL. */
json_t *cluster_take(struct cluster *cluster, const char *key);
/* Waits for it. */
json_t *cluster_await(struct cluster *cluster, const char *key, struct error *err);
/* Posts, and waits for all. */
json_t *cluster_agree(struct cluster *cluster, const char *key, json_t *value, struct error *err);
json_t *cluster_judge(const char *key, const json_t *posts);
/* The numeric address by which the other nodes have reached this one. */
struct label cluster_own_address(const struct cluster *cluster);
/* What to add to clock_now to get the endpoint's. Takes NULL. */
double cluster_clock_shift(const struct cluster *cluster);

/* Both act once in a round. The first takes `value` over. */
void cluster_alarm(struct cluster *cluster, json_t *value);
void cluster_idle(struct cluster *cluster, bool finished);
/* Reports this node swept, and waits for the verdict. NULL after a stop signal. */
const json_t *cluster_verdict(struct cluster *cluster, json_t *node_report);
enum next_action cluster_next_action(const struct cluster *cluster);

/* Tells the others why this node cannot go on. Before the first round of a job of fixed size, it
 * waits a little for them, so that they need not wait for it. */
void cluster_resign(struct cluster *cluster, const struct error *why);
/* Call once the ranks are gone. Takes NULL, and leaves it. */
void cluster_close(struct cluster **cluster);
