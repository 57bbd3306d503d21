/* Which GPUs the job gets, and how many ranks.
 *
 * A list in --gpus has nvidia-smi's numbers or UUIDs, inside any inherited CUDA_VISIBLE_DEVICES.
 *
 * `--gpus auto` and `--wait` take only GPUs that are available: idle and unreserved. With
 * --min-free, a GPU is also available if it has that much free memory and every job that reserved
 * it has had time to allocate. auto also leaves out what `gpulaunch check` would fail, and prefers,
 * in this order: idle cards, one model, NVLink, the nearest PCIe switch, free memory, low
 * numbers. */
#pragma once

#include "health/checks/findings.h"
#include "launcher/config/config.h"
#include "launcher/gpus/reservation.h"

/* Adds the GPUs in the order typed. An error has the reason, and the caller adds the value. */
int gpu_list_select(const char *typed, const struct inventory *inventory, char *const *env,
                    struct gpu_set *chosen, struct error *err);

enum pick {
    PICKED,
    PICK_LATER, /* others hold them */
    PICK_NEVER, /* waiting would not help */
};

#define AUTO_GPU_SURVEY __attribute__((cleanup(gpu_survey_free)))
#define GPU_ROOM_IDLE INT64_MAX

struct gpu_survey {
    struct strv excluded; /* set by the caller, which owns it: UUIDs that auto must not take */
    size_t needed;
    struct gpu_set usable;    /* those that the job could ever take */
    struct gpu_set available; /* those of them that it can take now */
};

/* `wanted` is a given list, or NULL for auto. Unless PICKED, the error says who holds what. */
enum pick gpu_survey(struct gpu_survey *survey, const struct config *config,
                     const struct inventory *inventory, const struct gpu_set *wanted,
                     const struct reservations *reserved, struct error *err);
void gpu_survey_free(struct gpu_survey *survey);
/* The first finding that has failed on this GPU, or -1. The fabric manager may still be starting,
 * so its finding does not count. */
int gpu_find_fault(const struct findings *findings, const struct gpu *gpu);
/* The free memory that a job with --min-free may count on, or GPU_ROOM_IDLE. */
int64_t gpu_room(const struct gpu *gpu, const struct reservations *reserved);
void gpu_pick_closest(struct gpu_set *picked, const struct gpu_set *available, size_t count);
/* The best one to add to `group`, or NULL. */
const struct gpu *gpu_pick_nearest(const struct gpu_set *group, const struct gpu_set *available);
/* Returns "2 idle GPUs" for a `count` of 2, or "GPUs 1,2 to be idle" if `wanted` is not NULL. */
char *gpu_describe_need(const struct gpu_set *wanted, size_t count, int64_t min_free);
/* Returns a bit for each GPU that the leftovers of a dead job hold. This reads all of /proc. */
uint64_t gpus_with_leftovers(const struct inventory *inventory, bool only_own);
/* Adds a line if this user's dead jobs still hold GPUs. Returns true if they do, and no other GPU
 * is busy. */
bool gpu_pick_describe_leftovers(struct text *text, const struct inventory *inventory);

struct allocation {
    bool chosen;            /* by --gpus; otherwise the ranks inherit the variables as they are */
    struct gpu_set visible; /* cuda:0, cuda:1 and so on, as the ranks will see them */
    struct gpu_set used;    /* those that we check and watch */
    int ranks;
    bool allocated; /* Slurm or --hosts chose the GPUs, and we gave each a rank */
    bool pooled;    /* under exec, no GPU belongs to one rank */
};

/* `picked` lists the GPUs that auto has already picked. If it is NULL, auto takes GPUs that are
 * idle now. This reserves nothing. */
int allocation_make(struct allocation *allocation, const struct config *config, const char *picked,
                    const struct inventory *inventory, struct error *err);
/* The GPU that a rank takes with set_device(LOCAL_RANK), or NULL. */
const struct gpu *allocation_gpu(const struct allocation *allocation, int local_rank);
/* Adds "local rank 0 on GPU 1 = cuda:0, ...". */
void allocation_describe(struct text *text, const struct allocation *allocation);
void allocation_free(struct allocation *allocation);
/* The number of ranks to start if `gpus` GPUs are visible. */
int allocation_count_ranks(const struct config *config, int gpus);
