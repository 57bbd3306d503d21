/* Asks helpers what this node has, and whether the GPUs' memory came back after processes ended.
 * NVML runs only in such helpers, which have deadlines, so a hung driver cannot hang the launcher.
 *
 * Each reading has a new helper, since an NVML client keeps what it has once learned, such as MIG
 * slices that are gone. But without persistence mode the driver shuts a GPU down when its last
 * client exits, and the next one waits 1 to 3 s for each. So the helper of one reading may stay,
 * idle, until that of the next has answered. */
#pragma once

#include "health/gpus/inventory.h"
#include "launcher/process/helper.h"

struct gpu_query {
    char *const *env;
    double timeout;
    enum inventory_depth depth;
    bool in_order; /* CUDA is asked how it numbers the GPUs */
    bool
        keeps_driver; /* the GPUs stay started until the next such query, or query_release_driver */
};

/* If the driver hangs or crashes, the inventory says so. */
void query_gpus(struct inventory *inventory, const struct gpu_query *query);
/* What `in_order` does, for an inventory that was read without it. */
void query_order(struct inventory *inventory, const struct gpu_query *query);
/* Opens a question to the helper that reads NVML, and takes ownership of the request. */
void query_ask(struct question *question, char *const *env, json_t *request);
/* The end of SCOPE_JOB does this too. */
void query_release_driver(void);
/* Opens the question that health/probe/python/find_libraries.py answers, without importing torch,
 * which takes seconds. */
void query_libraries(struct question *question, const char *python, char *const *env);

/* The driver needs a moment, and has no event for it. Calls `is_pending` until it returns false,
 * for a few seconds at most, or until a stop signal comes. Returns its last answer. */
bool memory_await_release(bool (*is_pending)(void *context), void *context);
/* For the end of an attempt. Warns about memory that is still in use. */
void memory_confirm_release(const struct gpu_set *gpus, const struct numbers *ranks,
                            char *const *env, double timeout);
