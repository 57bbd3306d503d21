/* The settings of a rendezvous, and the rules that decide which nodes are in the job and when it
 * restarts. The rules are a state machine without I/O, which only the endpoint's launcher has, so
 * that seeded tests cover histories that would take hours.
 *
 *     GATHERING -> RUNNING -> STOPPING -> GATHERING, or OVER
 *
 * A round never starts while a rank of an earlier one may be alive: each member must have reported
 * that its processes have ended, or be gone for certain. */
#pragma once

#include "base/json.h"

#define MAX_NODES 16384
#define MAX_WORLD_SIZE (1 << 20)

struct rdzv_settings {
    /* All nodes must agree on these. */
    const char *purpose; /* "launch" or "check" */
    bool once;           /* the first round is the only one */
    const char *run_id;
    bool is_static;
    int least;
    int most;
    const char *secret; /* NULL for none */

    const char *host;
    int port;
    int port_choices; /* above 1, the endpoint takes the first free one from `port` on */
    int is_host;      /* -1 to find out; it becomes 1 once this node is sure to be the endpoint */
    int node_rank;    /* -1 for any */
    int local_ranks;
    const char *script;      /* its name without a folder; NULL for none */
    int64_t script_checksum; /* 0 for none */
    char *const *arguments;  /* the script's; NULL for none */
    const char *python;      /* a text that identifies the ranks' interpreter; NULL for none */
    const char *local_addr;  /* NULL for the one that the links use */
    double dial_timeout;
    bool signalled_together; /* with --hosts, every node gets a stop signal directly */

    /* The endpoint's values apply to the whole job. */
    int max_restarts;
    bool notifies; /* it has --notify */
    double join_timeout;
    double wait_for_gpus; /* others may take this much longer to join the first round */
    double last_call;
    double silence;      /* after this a link warns, or an elastic job drops the node */
    double link_timeout; /* silence, and no progress either, that ends a job of fixed size */
};

static inline bool rdzv_is_elastic(const struct rdzv_settings *rdzv)
{
    return rdzv->least < rdzv->most;
}

/* This node's place in a job, for one attempt. The endpoint sends it, without the port. */
struct membership {
    int round; /* from 1; it numbers the log folders */
    int restarts;
    int nodes, node_rank;
    int world_size;
    int first_rank; /* the global rank of local rank 0 */
    int local_ranks;
    const char *master_addr;
    int master_port;
    const char *endpoint_addr; /* by which another machine has reached the endpoint */
    bool apart;                /* the nodes are not all on one machine */
    bool grown;                /* some were in the last round, and some are new */
    bool newcomer;             /* this is one of the new */
    /* Only node 0 gets these, for its store: all nodes' addresses, one on each line, or else why
     * those do not show where the ranks will connect from. */
    const char *addresses;
    const char *why_no_addresses;
};

extern const struct field membership_fields[];

/* Turns the members' posts, by node rank and null where there is none, into the answer to all,
 * which is an object. Its field "each", if any, is an array of which each node gets its own entry,
 * as "own". The posts of the key "ended" give the round's result: cause_to_json's object, with
 * "final". */
typedef json_t *server_reducer(const char *key, const json_t *posts);

enum round_phase { ROUND_GATHERING = 0, ROUND_RUNNING, ROUND_STOPPING, ROUND_OVER };
/* The caller sets READY and ENDED, when a node reports that in the state before. */
enum slot_state { SLOT_FREE = 0, SLOT_PREPARING, SLOT_READY, SLOT_MEMBER, SLOT_ENDED };

struct slot {
    enum slot_state state;
    struct peer *peer; /* the server's; NULL for a free slot */
    bool is_host;
    int wanted; /* a node rank, or -1 */
    int ranks;
    long arrival;
    bool was_member; /* a member of the round before */
    bool idle;       /* it runs no rank in this round any more */
    bool finished;   /* its ranks have all succeeded */
    bool leaving;
    int rank; /* among the nodes of the latest round; -1 if it was not in it */
    int first_rank;
};

struct round {
    const struct rdzv_settings *rdzv;
    enum round_phase phase;
    int number; /* from 1 */
    int restarts;
    int nodes;
    int world_size;
    struct slot *items; /* the slots, which the caller frees */
    size_t count;
    long arrivals;
    bool changing; /* it is stopping because the set of nodes changed, not for a failure */
    bool lost_finished_node; /* a member has left after finishing */
    bool restart_counted;    /* the next round is already counted as a restart */
    double too_few_since;
    double quorum_since;
    double lost_ranks_until; /* until when a lost node's ranks may be alive */
};

enum round_event {
    ROUND_NOTHING = 0,
    ROUND_STARTED,
    ROUND_GROWS,   /* the members must stop, so that a new node can join */
    ROUND_ENDED,   /* call round_finish */
    ROUND_EXPIRED, /* too few nodes joined in time */
};

enum leave_kind {
    LEAVE_CLEAN,  /* its ranks are gone when its link closes */
    LEAVE_FAILED, /* likewise, but starting it again would not help */
    LEAVE_UNSURE, /* it is unreachable, and its ranks may still run */
};
enum loss { LOSS_HARMLESS, LOSS_RESTARTS, LOSS_FATAL };
/* The numbers go over the wire. */
enum next_action { NEXT_END = 0, NEXT_RESTART = 1, NEXT_NEW_NODES = 2 };

/* The one rule for restarts, on one node or many. `final`: no restart would help. */
enum next_action restart_rule(bool failed, bool final, int restarts, int max_restarts);

void round_open(struct round *round, const struct rdzv_settings *rdzv, double now);
/* Returns the number of the node's slot. The slots may move. */
size_t round_join(struct round *round, int wanted, int ranks, bool is_host);
/* The slot of the node that asked for this rank, or NULL. */
struct slot *round_holder(const struct round *round, int wanted);
/* Stops the round after a failure. False if it was not running. */
bool round_alarm(struct round *round);
/* The node is leaving. It keeps its slot until round_free_slot. */
enum loss round_leave(struct round *round, struct slot *slot, enum leave_kind how);
/* No rank of the node will be alive at `gone_by`. */
void round_free_slot(struct round *round, struct slot *slot, double gone_by);
/* Whether the job would restart to add a new node. */
bool round_has_room(const struct round *round);
/* Call until it returns ROUND_NOTHING. */
enum round_event round_step(struct round *round, double now);
/* `final`: no restart would help. */
enum next_action round_finish(struct round *round, bool failed, bool final, double now);
/* The nodes that have joined and are not leaving. */
int round_present(const struct round *round);
double round_join_timeout(const struct round *round);
