/* Which GPUs the job gets, and how many ranks. */
#pragma once

#include "health/gpus/inventory.h"
#include "launcher/config/config.h"

struct allocation {
    bool chosen;            /* by --gpus; otherwise the ranks inherit the variables as they are */
    struct gpu_set visible; /* cuda:0, cuda:1 and so on, as the ranks will see them */
    struct gpu_set used;    /* those that we check and watch */
    int ranks;
    bool allocated; /* Slurm chose the GPUs, and we gave each a rank */
    bool pooled;    /* under exec, no GPU belongs to one rank */
};

/* With --gpus auto it takes GPUs that are idle now. It reserves nothing. */
int allocation_make(struct allocation *allocation, const struct config *config,
                    const struct inventory *inventory, struct error *err);
/* The same with `list` instead of --gpus, for GPUs that auto has already picked. */
int allocation_make_from(struct allocation *allocation, const struct config *config,
                         const char *list, const struct inventory *inventory, struct error *err);
/* The GPU that a rank takes with set_device(LOCAL_RANK), or NULL. */
const struct gpu *allocation_gpu(const struct allocation *allocation, int local_rank);
/* Adds "local rank 0 on GPU 1 = cuda:0, ...". */
void allocation_describe(struct text *text, const struct allocation *allocation);
void allocation_free(struct allocation *allocation);
/* The number of ranks to start if `gpus` GPUs are visible. */
int allocation_count_ranks(const struct config *config, int gpus);
