/* A node that sees no progress cannot tell alone that the job makes none. It calls a hearing:
 * every node takes its ranks' stacks, and all get the same answer. */
#pragma once

#include "launcher/cluster/cluster.h"
#include "launcher/watch/rank_watch.h"

struct hearing {
    int number;
    json_t *call; /* NULL between hearings */
    bool called;
    bool testified;
    double began;
};

/* Call while the ranks run. `cluster` is NULL on one node. */
void hearing_step(struct hearing *hearing, struct watch_state *watch, struct cluster *cluster);
json_t *hearing_judge(const json_t *testimonies);
void hearing_close(struct hearing *hearing);
