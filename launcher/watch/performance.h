/* Measures a job on this node, across its attempts: its steps, and what each rank and GPU does. The
 * rules are in health/performance. It keeps nothing of an attempt, so it can be read at any time.
 */
#pragma once

#include "health/performance/progress.h"
#include "health/performance/samples.h"
#include "launcher/watch/gpu_monitor.h"

/* A number that is not known is -1. */
struct gpu_performance {
    int index;
    struct gpu_use use; /* the last reading */
    int64_t load_peak, memory_peak;
    double load; /* of the last few seconds */
    double load_sum, load_count;
};

struct rank_performance {
    int rank;
    int gpu;   /* its position among the job's, or -1 */
    pid_t pid; /* of the process that was last sampled */
    bool active;
    struct work work; /* of all the processes that had this rank in this attempt */
    int64_t collectives;
    int thread;
    double cpu_wait; /* the thread's, at the last sample */
    bool measures[CAUSE_COUNT];
    double memory, memory_peak, children_memory;
    struct sample sample;
    struct samples samples;
};

struct performance {
    struct progress progress;
    struct rank_performance *ranks; /* ordered by rank */
    size_t count;
    struct gpu_performance *gpus;
    size_t gpu_count;
    int world_size;
    bool uses_torch, has_optimizer; /* in this attempt */
    double began, children_read_at;
};

void performance_begin_attempt(struct performance *performance, const struct plan *plan);
/* On every turn of the attempt's loop. */
void performance_step(struct performance *performance, struct rank_watch *watch,
                      const struct gpu_monitor *monitor);
/* When this attempt's start was over, by clock_now: infinite if it is not, and 0 if nothing would
 * show that. */
double performance_trains_since(const struct performance *performance, bool has_succeeded);
/* This node's usage, as health/performance/bottleneck.h takes it. It is in performance_json.c. */
json_t *performance_usage(const struct performance *performance, bool is_live);
/* The report's "performance", from the result of bottleneck_find with its rows. */
json_t *performance_to_json(const struct performance *performance, const json_t *found,
                            bool is_live);
void performance_free(struct performance *performance);
