/* A node that sees no progress cannot tell alone that the job makes none. It calls a hearing:
 * every node takes its ranks' stacks, and all get the same answer. */
#pragma once

#include "launcher/cluster/cluster.h"
#include "launcher/watch/rank_watch.h"

struct hang_check {
    int number;
    json_t *call; /* NULL between hearings */
    bool called;
    bool testified;
    double began;
};

/* Call while the ranks run. `cluster` is NULL on one node. */
void hang_check_step(struct hang_check *hang_check, struct rank_watch *watch,
                     struct cluster *cluster);
json_t *hang_check_judge(const json_t *node_reports);
void hang_check_close(struct hang_check *hang_check);
