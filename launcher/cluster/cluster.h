/* A node's side of the rendezvous, as blocking calls for the supervisor. The loop serves the links
 * whatever the caller waits for, also after Ctrl-Z, and a stop signal is forwarded at once.
 *
 * All nodes run the same steps. At each step they post a value under a key. The endpoint combines
 * the values with its reducer, and sends all nodes the same answer. So the check between nodes
 * reads as sequential code, and one function finds the cause on one node or on a thousand.
 *
 * One node is a cluster of one. It has no socket, and calls the reducer itself, so each answer is
 * there as soon as the value is posted. */
#pragma once

#include "launcher/config/config.h"
#include "rendezvous/net.h"
#include "rendezvous/round.h"

/* The current round, as this node sees it. */
struct round_status {
    bool is_endpoint;
    bool stopping;      /* another node's ranks have failed, or the set of nodes changes */
    bool secondary;     /* that failure is a result of another rank's */
    bool over;          /* the job has ended for this node */
    bool succeeded;     /* and without a failure */
    bool cut_off;       /* an elastic node has lost the endpoint; others may take its place */
    bool interrupted;   /* a wait has failed because the round was stopped */
    bool idle;          /* this node has said that it runs no rank */
    bool others_run;    /* some node still runs a rank */
    bool others_write;  /* some node's ranks are saving their work */
    bool has_result;    /* all nodes have reported */
    bool has_joined;    /* an endpoint has accepted this node */
    bool lost_endpoint; /* and that has ended the job */
    bool was_node_one;  /* in the last round that it was in */
    enum next_action next_action;
    int next_restart;
};

/* Makes this process a cluster of one. `rdzv` must stay in place. `bad_nodes` is an array, or NULL.
 * What any node adds to its own is added to that of all, before that node's next message. */
void cluster_open(const struct rdzv_settings *rdzv, json_t *bad_nodes, server_reducer *reduce);
/* Begins to join the other nodes, if `rdzv` has any and that has not begun. It does not wait. */
void cluster_connect(const struct rdzv_settings *rdzv);
/* Whether it is connected, or connecting, to other nodes. */
bool cluster_has_others(void);
/* Tells the other nodes why this one cannot continue. Before the first round of a fixed-size job,
 * it waits a short time for them to join, so that they fail at once and do not time out. */
void cluster_leave(const struct error *why);
/* Call once the ranks are gone. It is then a cluster of one again. */
void cluster_disconnect(void);

struct round_status cluster_state(void);
/* Includes the endpoint's values, once this node has joined. */
const struct rdzv_settings *cluster_settings(void);
const struct membership *cluster_membership(void);
/* The numeric address by which the other nodes have reached this one. */
struct label cluster_own_address(void);
/* The first address of this host's name, if a name server returns it within seconds. */
union address cluster_resolve_own_name(void);
/* What to add to clock_now to get the endpoint's clock. */
double cluster_clock_shift(void);

/* Whether the other nodes may have had a round without this one. It waits a moment to learn it. */
bool cluster_may_have_begun(void);
/* Asks to join the next round, and forgets the last one. */
void cluster_request_join(void);
/* Returns 1 once the round has started with this node, 0 at the deadline, or -1. */
int cluster_await_round(double deadline, struct error *err);
/* Whether the round must end: for a failure or a change on any node, or a signal here. */
bool cluster_is_stopping(void);
/* Returns -1, with the reason why the round must end. */
int cluster_interrupt(struct error *err);
/* Finds this node's place for the next attempt, and reserves `port` if the ranks meet here. */
int cluster_place(const struct config *config, int ranks, struct port *port, struct membership *own,
                  struct error *err);

struct label cluster_key(const char *name, int number);
/* Takes ownership of `value`. The answer comes once `among` nodes have posted; 0 means all. */
void cluster_post(const char *key, json_t *value, int among);
/* Takes ownership of `value`, which replaces this node's earlier one. The answer waits for no
 * other node, and comes from the latest value of each. */
void cluster_share(const char *key, json_t *value);
bool cluster_has_answer(const char *key);
/* Removes the answer and returns it; NULL if it has not come. */
json_t *cluster_take(const char *key);
/* The same, but waits for the answer. */
json_t *cluster_await(const char *key, struct error *err);
/* Posts, and waits until all nodes have posted. */
json_t *cluster_agree(const char *key, json_t *value, struct error *err);

/* For the next ping: seconds without progress, and whether stopped ranks are saving their work. */
void cluster_set_stalled_for(double seconds);
void cluster_set_writing(bool writing);
/* Tell the endpoint that a rank here has failed (alarm), or that no rank runs here (idle). Only the
 * first call of each in a round has an effect. */
void cluster_report_failure(bool secondary);
void cluster_idle(bool finished);
/* Sends the node report, taking ownership of it, and waits for the round's result (see
 * server_reducer). NULL if a stop signal ends that wait. */
json_t *cluster_end_round(json_t *node_report);
/* Call once after each round. The endpoint has decided from all nodes' reports, so the arguments
 * count only in a cluster of one. `final`: no restart would help. */
enum next_action cluster_next_action(bool failed, bool final);
