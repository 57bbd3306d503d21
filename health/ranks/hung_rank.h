/* Which rank the others wait for, if the evidence points to one. It does no I/O. It must take
 * linear time, because one launcher checks the ranks of all nodes and also keeps their links alive.
 *
 * On gloo a collective blocks, so the stacks show who waits. On NCCL it returns at once, and the
 * host blocks at some later line, so only the counters do. */
#pragma once

#include "health/ranks/counters.h"

#define SECONDS_IDLE                                                                               \
    6 /* for so long a rank must do nothing before its peers' wait is a deadlock                   \
       */

enum hang_kind {
    HANG_UNKNOWN,
    HANG_AWAITED,   /* some ranks wait for others, which are elsewhere */
    HANG_DIFFERENT, /* they wait in different collectives */
    HANG_SAME,      /* all have launched the same collectives */
    HANG_AT_EXIT,   /* no rank waits, but one does not exit */
};

struct hang {
    enum hang_kind kind;
    const struct rank_state *who; /* NULL if naming one would be a guess */
    bool all_blocked;             /* each stands in a collective, or at a line that waits for one */
    bool unfinished;              /* a collective is known not to have finished */
    bool deadlock;                /* no rank that could end the wait is doing anything */
};

struct hang hang_find(const struct rank_state *ranks, size_t count);
/* What rank `i` waits in, or NULL if it is elsewhere or that is not known. */
const char *hang_waits_in(const struct rank_state *ranks, size_t i,
                          const struct standings *standings);
