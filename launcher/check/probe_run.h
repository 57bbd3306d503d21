/* Runs the processes of one probe on this node, and makes its result from their messages. */
#pragma once

#include "health/probe/probe.h"
#include "launcher/cluster/cluster.h"

/* This node's part in a probe on several. */
struct probe_span {
    struct label key; /* under which the nodes post their results */
    int nodes, ranks; /* that take part */
    int first_rank;
};

/* All of its processes have ended when it returns. */
struct probe_result probe_run(const struct probe_plan *plan);
/* Whether another node has ended the probe, or the round. `span` may be NULL. */
bool probe_is_cancelled(const struct probe_span *span);
/* Combines the offers of ranks, and as the endpoint's reducer those of nodes. */
json_t *multinode_reduce_offers(const json_t *posts);
