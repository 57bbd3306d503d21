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

/* `wanted` is a given list, or NULL for auto. Unless PICKED, the error says who holds what. */
enum pick gpu_pick(struct gpu_set *picked, const struct config *config,
                   const struct inventory *inventory, const struct gpu_set *wanted,
                   const struct reservations *reserved, struct error *err);
/* Adds "2 idle GPUs", or "GPUs 1,2 to be idle". */
void gpu_pick_describe_need(struct text *text, const struct config *config,
                            const struct gpu_set *wanted);

/* Adds a line if this user's dead jobs still hold GPUs. Returns true if they do, and no other GPU
 * is busy. */
bool gpu_pick_describe_leftovers(struct text *text, const struct inventory *inventory);
