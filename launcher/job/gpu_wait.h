/* Gets a job its GPUs and their reservations, waiting for them with --wait.
 *
 * A waiter holds nothing: it takes all of its GPUs at once or none, so waiters cannot block each
 * other, and they are served in no fixed order. Without --wait, listed GPUs are taken even if they
 * are in use. The nodes of a job keep their GPUs only when all have them. */
#pragma once

#include "launcher/job/state.h"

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
/* Reads the GPUs that the job already has again. */
int gpu_wait_renew(struct job *job, struct error *err);
