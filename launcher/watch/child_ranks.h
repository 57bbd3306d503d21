/* The ranks that another launcher starts below ours: torchrun, accelerate or deepspeed under exec,
 * Lightning, or mp.spawn. We know them only from their hooks, and never signal them one by one. */
#pragma once

#include "health/ranks/rank_state.h"

struct child_ranks {
    struct rank_state *states; /* ordered by rank */
    size_t count;
};

/* NULL if none of them is that running process. */
struct rank_state *child_ranks_find(const struct child_ranks *children, pid_t pid);
/* Adds a process, or gives it another rank. It moves the others. NULL if there are too many. */
struct rank_state *child_ranks_add(struct child_ranks *children, pid_t pid, int rank, size_t local);
/* Its connection has ended. */
void child_ranks_disconnect(struct child_ranks *children, pid_t pid);
/* Whether `own`, which we started and may be NULL, failed only because one of them did. */
bool child_ranks_explain(const struct child_ranks *children, const struct rank_state *own);
void child_ranks_free(struct child_ranks *children);
