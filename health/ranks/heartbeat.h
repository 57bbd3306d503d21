/* The verdicts on ranks that are alive: silent, or making no progress. Pure. */
#pragma once

#include "health/ranks/rank_state.h"

#define SILENCE_WARNING 60
#define SUSPENSION_LIMIT 600

struct heartbeat_limits {
    double silence;   /* -1: only a suspended rank ends the job; 0: off */
    double hang_warn; /* 0: off */
    double hang;      /* 0: off */
    double stuck;     /* in uninterruptible sleep; 0: off */
};

struct heartbeat {
    struct heartbeat_limits limits;
    double excused_until;   /* the last moment at which someone was debugging */
    double moved_elsewhere; /* the last progress that we know of on another node */
    bool warned_stalled;
};

enum liveness {
    LIVENESS_NOTHING,
    LIVENESS_SILENT,
    LIVENESS_BACK,
    LIVENESS_DEAD,
    LIVENESS_STUCK,
    LIVENESS_STALLED,
    LIVENESS_RESUMED,
    LIVENESS_HUNG
};

struct liveness_change {
    enum liveness kind;
    const struct rank_state *who; /* for the first four */
    double seconds;
};

/* Gives each warning once, so call it until it gives nothing, or an end. */
struct liveness_change heartbeat_check(struct heartbeat *heartbeat, struct rank_state *ranks,
                                       size_t count, double now);
/* Whether progress would show: some rank is in a process group, or has touched its file. */
bool heartbeat_is_armed(const struct rank_state *ranks, size_t count);
/* When a rank last made progress, or was excused. */
double heartbeat_last_move(const struct heartbeat *heartbeat, const struct rank_state *ranks,
                           size_t count);
/* How often the hook must beat for these limits. */
double heartbeat_interval(const struct heartbeat_limits *limits);
