/* Who is in the job, and when it starts anew. Pure: it is told what the nodes did, and says what
 * follows. Only the endpoint's launcher keeps one.
 *
 *     GATHERING -> RUNNING -> STOPPING -> GATHERING, or OVER
 *
 * A round never starts while a rank of an earlier one may be alive: each member must have reported
 * itself swept, or be gone for certain. */
#pragma once

#include "rendezvous/settings.h"

#include <stddef.h>

enum round_phase { ROUND_GATHERING, ROUND_RUNNING, ROUND_STOPPING, ROUND_OVER };
enum seat_state { SEAT_FREE, SEAT_PREPARING, SEAT_READY, SEAT_MEMBER, SEAT_SWEPT };

struct seat {
    enum seat_state state;
    bool is_host;
    int wanted; /* a node rank, or -1 */
    int ranks;
    long arrival;
    bool veteran;  /* a member of the round before */
    bool finished; /* its ranks have all succeeded */
    bool leaving;
    int rank; /* among the nodes of the latest round; -1 if it was not in it */
    int first_rank;
};

struct round {
    const struct terms *terms;
    enum round_phase phase;
    int number; /* from 1 */
    int restarts;
    int nodes;
    int world_size;
    struct seat *seats;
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
    ROUND_SWEPT,   /* call round_conclude */
    ROUND_EXPIRED, /* too few came */
};

enum departure {
    DEPARTURE_CLEAN,  /* its ranks are gone when its link closes */
    DEPARTURE_UNFIT,  /* likewise, but starting it again would not help */
    DEPARTURE_UNSURE, /* it was cut off */
};
enum loss { LOSS_HARMLESS, LOSS_REFORMS, LOSS_FATAL };
enum sequel { SEQUEL_NONE, SEQUEL_RESTART, SEQUEL_REFORM };

void round_open(struct round *round, const struct terms *terms, double now);
/* Gives its seat. */
size_t round_join(struct round *round, int wanted, int ranks, bool is_host);
/* The seat of the node that asked for this rank, or -1. */
long round_holder(const struct round *round, int wanted);
void round_ready(struct round *round, size_t seat);
/* Returns whether this is what stops the round. */
bool round_alarm(struct round *round);
void round_swept(struct round *round, size_t seat);
/* The node will not go on. It keeps its seat until round_vacate. */
enum loss round_depart(struct round *round, size_t seat, enum departure how);
/* No rank of the node will be alive at `gone_by`. */
void round_vacate(struct round *round, size_t seat, double gone_by);
/* Whether a newcomer would make the job form anew. */
bool round_has_room(const struct round *round);
/* Call until it gives nothing. */
enum round_event round_step(struct round *round, double now);
/* `final`: no restart would help. */
enum sequel round_conclude(struct round *round, bool failed, bool final, double now);
/* The nodes that have joined and are not leaving. */
int round_present(const struct round *round);
void round_free(struct round *round);
