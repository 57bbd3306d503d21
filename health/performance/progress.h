/* A job's steps, its speed over time, its stalls, and where its time went. It uses fixed memory,
 * and does no I/O. */
#pragma once

#include "base/common.h"

#define PLOT_COLUMNS 60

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
    } older, newer;           /* the present speed is counted from one of these */
    double step, step_before; /* the lengths of its last two steps */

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
/* Fills `speeds` with those of equal intervals up to `now`, and returns their number. A `now` of 0
 * ends them at the last step. */
size_t progress_plot(const struct progress *progress, double now, double *speeds, double *interval);

enum time_use {
    TIME_TOTAL,
    TIME_QUEUED,
    TIME_CHECKING,
    TIME_STARTING,
    TIME_TRAINING,
    TIME_STALLED,
    TIME_RESTARTING,
    TIME_USE_COUNT
};

struct times {
    double spent[TIME_USE_COUNT];
};

struct timeline {
    struct times times;
    enum time_use use; /* of the time since `since`; while ranks run, of that before they train */
    double since;      /* by clock_now */
    bool has_run, ranks_run;
    double stopped_at; /* when the ranks were told to stop, or 0 */
};

/* Call it only while no ranks run. After an attempt, a wait or a start counts as restarting. */
void timeline_enter(struct timeline *timeline, enum time_use use);
void timeline_begin_attempt(struct timeline *timeline);
/* `trains_since` is that of performance_trains_since. */
void timeline_end_attempt(struct timeline *timeline, const struct progress *progress,
                          double trains_since);
/* Counts the time since the ranks were told to stop as a part of this restart. */
void timeline_restart(struct timeline *timeline);
/* The times at this moment, to the millisecond. */
struct times timeline_read(struct timeline timeline, const struct progress *progress,
                           double trains_since);
