/* Gets a job its GPUs and their reservations, waiting for them with --wait.
 *
 * A waiter holds nothing: it takes all of its GPUs at once or none, so waiters cannot block each
 * other, and none has a place in a line. A list given without --wait is taken whoever has it.
 * The nodes of a job keep their GPUs only when all have them. */
#pragma once

#include "launcher/job/state.h"

enum retake {
    GPUS_FAILED,
    GPUS_KEPT,
    GPUS_TAKEN, /* they may be other ones */
    GPUS_LOST,  /* an elastic job goes on without this node, which must leave it and wait alone */
};

/* Fills job->inventory and job->allocation. */
int gpu_wait_take(struct job *job, struct error *err);
/* How many ranks the node will have, for nodes that meet before they have GPUs; or -1. */
int gpu_wait_count_ranks(struct job *job, struct error *err);
/* For all nodes, once they have a place in a round. One that released its GPUs while it waited for
 * that takes some again. */
enum retake gpu_wait_retake(struct job *job, bool released, struct error *err);
/* Reads the GPUs that the job already has again. */
int gpu_wait_renew(struct job *job, struct error *err);
