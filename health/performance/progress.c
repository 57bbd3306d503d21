#include "health/performance/progress.h"

/* A stall is a pause of this many seconds and of this many usual steps. */
#define SHORTEST_STALL 10
#define STEPS_IN_A_STALL 5
#define BETWEEN_MOVES 0.9
#define SECONDS_FOR_THE_SPEED 30 /* at most, and at least half as many */

void progress_next_attempt(struct progress *progress)
{
    const struct progress_reading *last = &progress->last;
    if (last->steps) {
        progress->earlier_steps += last->steps;
        progress->earlier_intervals += last->steps - 1;
        progress->earlier_seconds += last->last_step - last->began;
    }
    progress->last = (struct progress_reading){0};
    progress->stalled = progress->stepping = progress->step = 0;
}

/* The shortest pause that is a stall. It is infinite until the usual length of a step is known. */
static double stall_limit(const struct progress *progress)
{
    const struct progress_reading *last = &progress->last;
    double usual = INFINITY;
    /* The last steps count too, so that a job which has slowed down is not stalled at each. */
    if (last->steps > 1)
        usual = fmax(progress->stepping / (double)(last->steps - 1),
                     fmin(progress->step, progress->step_before));
    else if (last->kind != BY_STEPS && progress->moves > STEPS_IN_A_STALL)
        usual = (progress->moved_at - last->began - progress->stalled) / (double)progress->moves;
    double limit = fmax(SHORTEST_STALL, STEPS_IN_A_STALL * usual);
    return progress->longest_wait > 0 ? fmin(limit, progress->longest_wait) : limit;
}

double progress_stalled_for(const struct progress *progress, double now)
{
    double pause = now - progress->moved_at;
    if (!progress->last.kind || pause < stall_limit(progress))
        return 0;
    return pause;
}

static void widen_plot(struct progress *progress, double until)
{
    while (until >= progress->plot_began + (PLOT_COLUMNS * progress->plot_interval)) {
        double *plot = progress->plot;
        for (size_t i = 0; i < PLOT_COLUMNS; i++) {
            double steps = plot[i];
            plot[i] = 0;
            plot[i / 2] += steps;
        }
        progress->plot_interval *= 2;
    }
    progress->plot_ended = fmax(progress->plot_ended, until);
}

static void note_steps(struct progress *progress, struct speed_point to)
{
    struct progress_reading *last = &progress->last;
    struct speed_point from = {last->last_step, last->steps};
    if (!last->steps)
        from = progress->older = progress->newer = (struct speed_point){last->began, 1};
    to.time = fmax(to.time, from.time);
    last->steps = to.steps;
    last->last_step = to.time;
    progress->stepping = fmax(progress->stepping, to.time - last->began - progress->stalled);
    if (to.time >= progress->newer.time + (SECONDS_FOR_THE_SPEED / 2.0)) {
        progress->older = progress->newer;
        progress->newer = to;
    }
    double steps = (double)(to.steps - from.steps);
    progress->step_before = progress->step;
    progress->step = (to.time - from.time) / fmax(1, steps);

    if (progress->plot_interval == 0) {
        progress->plot_began = from.time;
        progress->plot_interval = 1;
    }
    widen_plot(progress, to.time);
    /* Steps are spread over their time. Otherwise those longer than a column would look uneven. */
    for (size_t i = 0; i < PLOT_COLUMNS && to.time > from.time; i++) {
        double left = progress->plot_began + ((double)i * progress->plot_interval);
        double overlap = fmin(to.time, left + progress->plot_interval) - fmax(from.time, left);
        progress->plot[i] += steps * fmax(0, overlap) / (to.time - from.time);
    }
}

void progress_note(struct progress *progress, const struct progress_reading *reading, double now)
{
    struct progress_reading *last = &progress->last;
    if (reading->kind > last->kind) { /* all before this was still the start */
        *last = (struct progress_reading){.kind = reading->kind, .began = reading->began};
        progress->moved_at = now;
        progress->stalled = 0;
        progress->moves = 0;
    }
    if (!last->kind || reading->events == last->events)
        return;
    progress->stalled += progress_stalled_for(progress, now);
    progress->moved_at = now;
    if (now >= progress->counted_at + BETWEEN_MOVES) {
        progress->counted_at = now;
        progress->moves++;
    }
    last->events = reading->events;
    if (reading->steps > last->steps)
        note_steps(progress, (struct speed_point){reading->last_step, reading->steps});
}

int64_t progress_steps(const struct progress *progress)
{
    return progress->earlier_steps + progress->last.steps;
}

double progress_mean_speed(const struct progress *progress)
{
    struct progress all = *progress;
    progress_next_attempt(&all);
    return all.earlier_seconds > 0 ? (double)all.earlier_intervals / all.earlier_seconds : -1;
}

static bool has_stopped_stepping(const struct progress *progress, double now)
{
    if (!progress->last.steps)
        return progress->earlier_steps > 0;
    return now - progress->last.last_step >= stall_limit(progress);
}

double progress_speed_now(const struct progress *progress, double now)
{
    const struct progress_reading *last = &progress->last;
    if (has_stopped_stepping(progress, now))
        return 0;
    struct speed_point from = progress->older;
    if (last->last_step > from.time + SECONDS_FOR_THE_SPEED && last->steps > progress->newer.steps)
        from = progress->newer;
    double seconds = last->last_step - from.time;
    return seconds > 0 ? (double)(last->steps - from.steps) / seconds : -1;
}

size_t progress_plot(const struct progress *progress, double now, double *speeds, double *interval)
{
    struct progress copy = *progress;
    if (copy.plot_interval > 0 && has_stopped_stepping(progress, now))
        widen_plot(&copy, now);
    *interval = copy.plot_interval;
    size_t count = 0;
    for (; count < PLOT_COLUMNS && *interval > 0; count++) {
        double seconds = copy.plot_ended - copy.plot_began - ((double)count * *interval);
        if (seconds < *interval / 4)
            break;
        speeds[count] = copy.plot[count] / fmin(seconds, *interval);
    }
    return count;
}

void timeline_enter(struct timeline *timeline, enum time_use use)
{
    double now = clock_now();
    if (timeline->since > 0)
        timeline->times.spent[timeline->use] += now - timeline->since;
    timeline->since = now;
    timeline->use = use;
    if (use != TIME_CHECKING)
        timeline_restart(timeline);
}

void timeline_begin_attempt(struct timeline *timeline)
{
    timeline_enter(timeline, TIME_STARTING);
    timeline->has_run = timeline->ranks_run = true;
    timeline->stopped_at = 0;
}

/* Only at its end is it known how much of an attempt was its start. */
void timeline_end_attempt(struct timeline *timeline, const struct progress *progress,
                          double trains_since)
{
    double end = timeline->stopped_at > 0 ? timeline->stopped_at : clock_now();
    double began = fmin(fmax(trains_since, timeline->since), end);
    double is_stalled_for = progress_stalled_for(progress, end);
    double stalled = fmin(progress->stalled + is_stalled_for, end - began);
    double *spent = timeline->times.spent;
    spent[timeline->use] += began - timeline->since;
    spent[TIME_STALLED] += stalled;
    spent[TIME_TRAINING] += end - began - stalled;
    if (began < end)
        timeline->use = is_stalled_for > 0 ? TIME_STALLED : TIME_TRAINING;
    timeline->since = end;
    timeline->ranks_run = false;
}

void timeline_restart(struct timeline *timeline)
{
    if (timeline->has_run)
        timeline->use = TIME_RESTARTING;
}

struct times timeline_read(struct timeline timeline, const struct progress *progress,
                           double trains_since)
{
    if (timeline.ranks_run)
        timeline_end_attempt(&timeline, progress, trains_since);
    timeline_enter(&timeline, timeline.use);
    double *spent = timeline.times.spent;
    for (int use = TIME_QUEUED; use < TIME_USE_COUNT; use++) {
        spent[use] = round(1000 * fmax(0, spent[use])) / 1000;
        spent[TIME_TOTAL] += spent[use];
    }
    return timeline.times;
}
