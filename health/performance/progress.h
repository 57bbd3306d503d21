/* A job's steps, its speed over time and its stalls, in fixed memory. It does no I/O. */
#pragma once

#include "base/common.h"

#define PLOT_COLUMNS 60
#define SPEED_POINTS 30

/* What shows that an attempt trains. The highest that it has is used. */
enum progress_kind { BY_NOTHING = 0, BY_COLLECTIVES = 1, BY_BATCHES = 2, BY_STEPS = 3 };

/* Of the attempt so far, each from the rank that is furthest. */
struct progress_reading {
    enum progress_kind kind;
    double began; /* the first step, batch or collective */
    int64_t steps;
    double last_step;
    int64_t events; /* steps, batches and collectives together */
};

struct progress {
    double longest_wait; /* a pause of this length is always a stall; 0 for no such limit */

    /* This attempt. */
    struct progress_reading last;
    double moved_at;
    double counted_at; /* the last of the `moves`, which are a second or more apart */
    int64_t moves;
    double stalled;  /* in pauses that have ended */
    double stepping; /* from its first step to its last, without stalls */
    struct speed_point {
        double time;
        int64_t steps;
    } points[SPEED_POINTS];
    size_t point_count;

    /* The attempts before it. */
    int64_t earlier_steps, earlier_intervals;
    double earlier_seconds; /* from the first step of each to its last */

    /* The steps in each interval since the job's first. */
    double plot[PLOT_COLUMNS];
    double plot_began, plot_ended, plot_interval;
};

void progress_next_attempt(struct progress *progress);
void progress_note(struct progress *progress, const struct progress_reading *reading, double now);
int64_t progress_steps(const struct progress *progress);
/* For how long it has been stalled at this moment, or 0. */
double progress_stalled_for(const struct progress *progress, double now);
/* Steps a second: of about the last half minute, and of all attempts. -1 before two steps. */
double progress_speed_now(const struct progress *progress, double now);
double progress_mean_speed(const struct progress *progress);
/* Fills `speeds` with those of equal intervals up to `now`, and gives their number. A `now` of 0
 * ends them at the last step. */
size_t progress_plot(const struct progress *progress, double now, double *speeds, double *interval);
