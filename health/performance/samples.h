/* One rank's counters: what its hook reports, their samples over time, and what persists in those.
 * It does no I/O.
 *
 * Samples are kept in arrays of a fixed size, whose intervals double. So the launcher's memory and
 * the job's record are no larger after a week than after a minute. */
#pragma once

#include "base/json.h"

#define SAMPLES_KEPT 32
#define SECONDS_TO_JUDGE 10
#define LEAST_SHARE 0.1 /* of the time, for a bottleneck */

/* What the hook has counted in one process since it started. Times are clock_now's, or 0. */
struct work {
    pid_t pid; /* 0 until it has reported */
    double heard_at;
    bool has_optimizer;
    int64_t steps, batches;
    double first_step, last_step, first_batch;
    int native_thread; /* that made the last step, or 0 */
    int workers;       /* of the DataLoader that it last used */
    /* Seconds spent waiting for data; of those, while an epoch's workers start; and collecting. */
    double data, epoch_starts, gc;
};

/* The first four are the causes of a bottleneck. Each adds up seconds. */
enum counter {
    COUNTER_DATA = 0,
    COUNTER_CPU,
    COUNTER_GC,
    COUNTER_THROTTLE,
    COUNTER_EPOCH_STARTS, /* a part of COUNTER_DATA */
    COUNTER_GPU_BUSY,
    COUNTER_GPU_READ, /* its GPU's load was known */
    COUNTER_COUNT
};

#define CAUSE_COUNT (COUNTER_THROTTLE + 1)

struct sample {
    double time;
    double progress; /* steps, or whatever else is counted; it only matters whether it grows */
    double memory;   /* in bytes */
    double seconds[COUNTER_COUNT];
};

/* Evenly spaced samples, followed by the latest one. */
struct window {
    struct sample items[SAMPLES_KEPT + 1];
    size_t count;
    double interval;
};

struct samples {
    struct window whole;  /* all of it, ever more coarsely */
    struct window recent; /* the last two minutes */
};

struct shares {
    double seconds;               /* of the window that was judged; 0 if it is too short */
    double spent[COUNTER_COUNT];  /* as parts of that */
    double gpu_idle;              /* the part in which its GPU had no work; 1 if not known */
    bool holds_back[CAUSE_COUNT]; /* it is a bottleneck */
    bool has_bottleneck;
};

/* Does nothing unless the hook's message has "work". */
void work_read(struct work *work, const json_t *message, pid_t sender);
void samples_add(struct samples *samples, const struct sample *sample);
/* A running job is judged by its last minutes first, and one that has ended by all of its time. */
struct shares samples_judge(const struct samples *samples, bool is_live);
/* Bytes a second, if its memory grows steadily; else 0. `seen_for` is set to the time observed. */
double samples_memory_growth(const struct samples *samples, double *seen_for);
