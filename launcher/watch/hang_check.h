/* One node cannot know whether the whole job is stuck. So when it sees no progress, it asks all
 * nodes for their ranks' stacks, and all get the same result. */
#pragma once

#include "launcher/cluster/cluster.h"
#include "launcher/watch/rank_watch.h"

struct hang_check {
    int number;
    enum {
        HANG_CHECK_IDLE,
        HANG_CHECK_ASKED,     /* this node has asked all nodes for a check */
        HANG_CHECK_GATHERING, /* the stacks are being taken */
        HANG_CHECK_REPORTED,  /* this node's have been sent */
    } phase;
    int question; /* an enum hang_question */
    double limit;
    double began;
    /* These are kept from one check to the next. */
    int late_call;       /* the last call that forms a group, and that was dealt with */
    double absent_since; /* since when the store has missed ranks; else 0 */
    double error_asked_at;
};

/* Call while the ranks run. If it has just shown the report of a stall, it returns a copy. */
char *hang_check_step(struct hang_check *check, struct rank_watch *watch);
