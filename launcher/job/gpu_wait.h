/* Gets a job its GPUs and their reservations, waiting for them with --wait.
 *
 * A waiter holds nothing: it takes all of its GPUs at once or none, so waiters cannot block each
 * other, and none has a place in a line. A list given without --wait is taken whoever has it.
 * The nodes of a job keep their GPUs only when all have them. */
#pragma once

#include "launcher/job/state.h"

/* Fills job->inventory and job->allocation, and job->cluster if the nodes wait together. */
int gpu_wait_take(struct job *job, struct error *err);
/* For cluster_open: nodes that wait together take a step that others do not. */
const char *gpu_wait_purpose(const struct config *config);
enum { GPUS_KEPT, GPUS_TAKEN, GPUS_TAKEN_OUTSIDE_ROUND };

/* For all nodes, once they have a place in a round. One that gave its GPUs up meanwhile takes some
 * again; if it has to queue for them, an elastic job goes on without it, and it must join anew. */
int gpu_wait_take_again(struct job *job, bool gave_up, struct error *err);
/* Fills them afresh, with the GPUs that the job already has. */
int gpu_wait_renew(struct job *job, struct error *err);
