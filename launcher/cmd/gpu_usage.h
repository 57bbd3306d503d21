/* What ps and clean both need to know: the GPUs, who holds them, and who is a leftover. It runs in
 * a supervisor with no job, which may therefore wait for /proc or a directory server. */
#pragma once

#include "health/leftovers/leftovers.h"
#include "launcher/config/config.h"

#define AUTO_GPU_USAGE __attribute__((cleanup(gpu_usage_free)))

struct gpu_usage {
    struct inventory inventory;
    struct process_table table;
};

/* Orphaned ranks, if there are any, are watched for `seconds`. With READ_MARKED, large processes
 * are still read if those do not explain the GPUs' memory. Fails only on a stop signal. */
int gpu_usage_make(struct gpu_usage *usage, const struct config *config, enum process_depth depth,
                   double seconds, struct error *err);
/* Memory in use that belongs neither to a process that is visible here nor to a display server. */
int64_t gpu_usage_unexplained(const struct gpu_usage *usage, const struct gpu *gpu);
void gpu_usage_free(struct gpu_usage *usage);
