/* Who is in the job, and when it starts anew. Pure: it is told what the nodes did, and says what
 * follows. Only the endpoint's launcher keeps one.
 *
 *     GATHERING -> RUNNING -> STOPPING -> GATHERING, or OVER
 *
 * A round never starts while a rank of an earlier one may be alive: each member must have reported
 * itself swept, or be gone for certain. */
#pragma once

#include "rendezvous/settings.h"

enum round_phase { ROUND_GATHERING, ROUND_RUNNING, ROUND_STOPPING, ROUND_OVER };
enum slot_state { SLOT_FREE, SLOT_PREPARING, SLOT_READY, SLOT_MEMBER, SLOT_ENDED };

struct slot {
    enum slot_state state;
    bool is_host;
    int wanted; /* a node rank, or -1 */
    int ranks;
    long arrival;
    bool was_member; /* a member of the round before */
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
    struct slot *slots;
    size_t count;
    long arrivals;
    bool changing; /* it is stopping for a change of members, and not for a failure */
    bool depleted; /* a member has left after finishing */
    bool paid;     /* a restart has been spent on the next round */
    double short_since;
    double quorum_since;
    double fence; /* until when a lost node's ranks may be alive */
};

enum round_event {
    ROUND_NOTHING,
    ROUND_STARTED,
    ROUND_GROWS,   /* the members must stop, to take a newcomer in */
    ROUND_ENDED,   /* call round_conclude */
    ROUND_EXPIRED, /* too few came */
};

enum departure {
    DEPARTURE_CLEAN,  /* its ranks are gone when its link closes */
    DEPARTURE_FAILED, /* likewise, but starting it again would not help */
    DEPARTURE_UNSURE, /* it was cut off */
};
enum loss { LOSS_HARMLESS, LOSS_RESTARTS, LOSS_FATAL };
/* The numbers go over the wire. */
enum next_action { NEXT_END = 0, NEXT_RESTART = 1, NEXT_NEW_NODES = 2 };

/* The one rule for restarts, on one node or many. `final`: no restart would help. */
enum next_action restart_rule(bool failed, bool final, int restarts, int max_restarts);

void round_open(struct round *round, const struct rdzv_settings *rdzv, double now);
/* Gives its seat. */
size_t round_join(struct round *round, int wanted, int ranks, bool is_host);
/* The seat of the node that asked for this rank, or -1. */
long round_holder(const struct round *round, int wanted);
void round_ready(struct round *round, size_t slot);
/* Returns whether this is what stops the round. */
bool round_alarm(struct round *round);
void round_node_ended(struct round *round, size_t slot);
/* The node will not go on. It keeps its seat until round_vacate. */
enum loss round_depart(struct round *round, size_t slot, enum departure how);
/* No rank of the node will be alive at `gone_by`. */
void round_vacate(struct round *round, size_t slot, double gone_by);
/* Whether a newcomer would make the job form anew. */
bool round_has_room(const struct round *round);
/* Call until it gives nothing. */
enum round_event round_step(struct round *round, double now);
/* `final`: no restart would help. */
enum next_action round_conclude(struct round *round, bool failed, bool final, double now);
/* The nodes that have joined and are not leaving. */
int round_present(const struct round *round);
void round_free(struct round *round);
