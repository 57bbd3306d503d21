/* Measures a job on this node, across its attempts: its steps, and what each rank and GPU does. The
 * rules are in health/performance. It points into no attempt, so it can be read at any time. */
#pragma once

#include "launcher/records/record.h"
#include "launcher/watch/gpu_monitor.h"

struct gpu_performance {
    struct gpu_row row; /* without its host and its load */
    double read_at;
    double load; /* of the last few seconds */
    double mean_load, load_count;
};

struct rank_performance {
    struct rank_row row; /* without what make_row adds */
    pid_t pid;           /* of the process that was last sampled */
    bool active;
    /* These add up all the processes that had this rank in this attempt. */
    struct progress_reading progress;
    int64_t batches, collectives;
    int thread;      /* that trains; 0 until its wait for a CPU is known */
    double cpu_wait; /* the thread's in ns, at the last sample */
    bool knows_throttle;
    struct sample sample;
    struct samples samples;
    struct looks looks;
};

struct performance {
    struct progress progress;
    struct rank_performance *items; /* ordered by rank */
    size_t count;
    struct gpu_performance *gpus;
    size_t gpu_count;
    int world_size;
    bool uses_torch, has_optimizer; /* in this attempt */
    double began, children_read_at;
    /* On several nodes, these come from the endpoint. */
    struct looks reference;
    double clock_shift;
};

/* A process that reports for a rank. Several may have one rank in turn, as when a shell script
 * trains twice. */
struct reporter {
    pid_t pid;
    int rank;
    json_int_t collectives; /* in all; -1 if they are not counted */
    struct work counted;    /* so far */
};

void performance_begin_attempt(struct performance *performance, const struct plan *plan);
/* Takes a message of the hook that has "work". */
void performance_add_work(struct performance *performance, struct reporter *reporter,
                          const json_t *message);
/* On every turn of the attempt's loop. */
void performance_step(struct performance *performance, const struct gpu_monitor *monitor);
/* When this attempt's start was over, by clock_now: infinite if it is not, and 0 if nothing would
 * show that. */
double performance_trains_since(const struct performance *performance, bool has_succeeded);
/* For how long it has made no progress, if that is a stall and its start is over; else 0. */
double performance_stalled_for(const struct performance *performance);
/* The looks at this node's median rank. They stay ours. */
struct looks performance_median(const struct performance *performance);
/* This node's usage, as bottleneck_find takes it. */
json_t *performance_usage(const struct performance *performance, bool is_live);
/* Fills record->performance and has_trained, once record->usage has the rows. `bottleneck` is that
 * of bottleneck_find. */
void performance_describe(const struct performance *performance, struct record *record,
                          json_t *bottleneck);
