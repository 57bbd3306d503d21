/* One rank's counters over time, in fixed memory, and what lasts in them. It does no I/O. */
#pragma once

#include "base/common.h"

#define SAMPLES_KEPT 32
#define SECONDS_TO_JUDGE 10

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

/* Evenly spaced, and then the latest. */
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
    bool holds_back[CAUSE_COUNT]; /* it is a bottleneck */
};

void samples_add(struct samples *samples, const struct sample *sample);
/* A running job is judged by its last minutes first, and one that has ended by all of its time. */
struct shares samples_judge(const struct samples *samples, bool is_live);
/* Bytes a second, if its memory grows steadily; else 0. `seen_for` gets for how long it has. */
double samples_memory_growth(const struct samples *samples, double *seen_for);
