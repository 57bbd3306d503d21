/* Gets a job its GPUs, waiting for them in this host's queue with --wait. A waiter holds nothing:
 * it takes all of its GPUs at once or none. The nodes of a job keep their GPUs only when all have
 * them. */
#pragma once

#include "launcher/job/state.h"

#define GPUS_KEY "gpus"

enum retake {
    GPUS_FAILED,
    GPUS_KEPT,
    GPUS_TAKEN, /* they may be other ones */
    GPUS_LOST,  /* an elastic job continues without this node, which must leave it and wait alone */
};

/* Fills job->inventory and job->allocation. */
int gpu_wait_take(struct job *job, struct error *err);
/* How many ranks the node will have, for nodes that meet before they have GPUs; or -1. */
int gpu_wait_count_ranks(struct job *job, struct error *err);
/* Every node calls this once it has joined a round. A node that released its GPUs while it waited
 * takes GPUs again. */
enum retake gpu_wait_retake(struct job *job, bool released, struct error *err);
/* Combines the nodes' posts of GPUS_KEY. */
json_t *gpu_wait_reduce(const json_t *posts);
