/* Which GPUs `--gpus auto` and `--wait` may take, and which of those go best together.
 *
 * A GPU is available if it is idle and unreserved. With --min-free, it is also available if it has
 * that much free memory and every job that reserved it has had time to allocate. auto also leaves
 * out what `gpulaunch check` would fail, and prefers, in this order: idle cards, one model, NVLink,
 * the nearest PCIe switch, free memory, low numbers. */
#pragma once

#include "launcher/config/config.h"
#include "launcher/gpus/reservation.h"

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
/* The free memory that a job with --min-free may count on, or GPU_ROOM_IDLE. */
int64_t gpu_room(const struct gpu *gpu, const struct reservations *reserved);
void gpu_pick_closest(struct gpu_set *picked, const struct gpu_set *available, size_t count);
/* The best one to add to `group`, or NULL. */
const struct gpu *gpu_pick_nearest(const struct gpu_set *group, const struct gpu_set *available);
/* Adds "2 idle GPUs", or "GPUs 1,2 to be idle". */
void gpu_pick_describe_need(struct text *text, const struct config *config,
                            const struct gpu_set *wanted);

/* Adds a line if this user's dead jobs still hold GPUs. Returns true if they do, and no other GPU
 * is busy. */
bool gpu_pick_describe_leftovers(struct text *text, const struct inventory *inventory);
