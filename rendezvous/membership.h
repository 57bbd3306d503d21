/* This node's place in a job, for one attempt. One node is the simplest membership. */
#pragma once

#include "rendezvous/settings.h"

struct membership {
    int node_rank;
    int nodes;
    int first_rank; /* the global rank of local rank 0 */
    int local_ranks;
    int world_size;
    const char *master_addr;
    int master_port;
};

static inline struct membership membership_alone(int ranks, const char *address, int port)
{
    return (struct membership){.nodes = 1,
                               .local_ranks = ranks,
                               .world_size = ranks,
                               .master_addr = address,
                               .master_port = port};
}

/* What it will be if all nodes come, and are alike. */
static inline struct membership membership_foreseen(const struct rdzv_settings *rdzv, int ranks)
{
    struct membership membership = membership_alone(ranks, rdzv->host, rdzv->port);
    membership.node_rank = rdzv->node_rank < 0 ? 0 : rdzv->node_rank;
    membership.nodes = rdzv->most;
    membership.first_rank = membership.node_rank * ranks;
    membership.world_size = rdzv->most * ranks;
    return membership;
}
