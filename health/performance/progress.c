#include "health/performance/progress.h"

#define SHORTEST_STALL 10
#define STEPS_IN_A_STALL 5
#define POINT_INTERVAL 0.9

void progress_next_attempt(struct progress *progress)
{
    progress->earlier_steps += progress->last.steps;
    progress->earlier_intervals += progress->last.steps ? progress->last.steps - 1 : 0;
    progress->earlier_stepping += progress->stepping;
    progress->last = (struct progress_reading){0};
    progress->stalled = progress->stepping = 0;
    progress->point_count = 0;
}

/* The shortest pause that is a stall. Until its rhythm is known, a job may just have long steps. */
static double stall_limit(const struct progress *progress)
{
    const struct progress_reading *last = &progress->last;
    double usual = INFINITY;
    if (last->steps > 1)
        usual = progress->stepping / (double)(last->steps - 1);
    else if (last->kind != BY_STEPS && progress->moves > STEPS_IN_A_STALL)
        usual = (progress->moved_at - last->began - progress->stalled) / (double)progress->moves;
    return fmin(fmax(SHORTEST_STALL, STEPS_IN_A_STALL * usual),
                progress->longest_wait > 0 ? progress->longest_wait : INFINITY);
}

double progress_stalled_for(const struct progress *progress, double now)
{
    double pause = now - progress->moved_at;
    return progress->last.kind && pause >= stall_limit(progress) ? pause : 0;
}

static void widen_plot(struct progress *progress, double until)
{
    while (until >= progress->plot_began + (PLOT_COLUMNS * progress->plot_interval)) {
        double *plot = progress->plot;
        for (size_t i = 0; i < PLOT_COLUMNS; i++)
            plot[i] = 2 * i < PLOT_COLUMNS ? plot[2 * i] + plot[(2 * i) + 1] : 0;
        progress->plot_interval *= 2;
    }
    progress->plot_ended = fmax(progress->plot_ended, until);
}

/* They are spread over their time, or steps that are longer than a column would look uneven. */
static void plot_steps(struct progress *progress, double from, double to, int64_t steps)
{
    if (progress->plot_interval == 0) {
        progress->plot_began = from;
        progress->plot_interval = 1;
    }
    widen_plot(progress, to);
    for (size_t i = 0; i < PLOT_COLUMNS && to > from; i++) {
        double left = progress->plot_began + ((double)i * progress->plot_interval);
        double overlap = fmin(to, left + progress->plot_interval) - fmax(from, left);
        progress->plot[i] += (double)steps * fmax(0, overlap) / (to - from);
    }
}

static void note_steps(struct progress *progress, const struct progress_reading *reading)
{
    const struct progress_reading *last = &progress->last;
    struct speed_point from = last->steps ? (struct speed_point){last->last_step, last->steps}
                                          : (struct speed_point){reading->began, 1};
    plot_steps(progress, from.time, reading->last_step, reading->steps - from.steps);
    progress->stepping =
        fmax(progress->stepping, reading->last_step - reading->began - progress->stalled);
    struct speed_point *points = progress->points;
    if (!last->steps)
        points[progress->point_count++] = from;
    if (progress->point_count &&
        reading->last_step < points[progress->point_count - 1].time + POINT_INTERVAL)
        return;
    if (progress->point_count == SPEED_POINTS)
        memmove(points, points + 1, --progress->point_count * sizeof *points);
    points[progress->point_count++] = (struct speed_point){reading->last_step, reading->steps};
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
    double stall = progress_stalled_for(progress, now);
    progress->stalled += stall;
    progress->point_count = stall > 0 ? 0 : progress->point_count;
    progress->moved_at = now;
    if (now >= progress->counted_at + POINT_INTERVAL) {
        progress->counted_at = now;
        progress->moves++;
    }
    last->events = reading->events;
    if (reading->steps <= last->steps)
        return;
    struct progress_reading new = *reading;
    new.began = last->began;
    new.last_step = fmax(reading->last_step, fmax(last->last_step, last->began));
    note_steps(progress, &new);
    *last = new;
}

int64_t progress_steps(const struct progress *progress)
{
    return progress->earlier_steps + progress->last.steps;
}

double progress_mean_speed(const struct progress *progress)
{
    int64_t steps = progress->last.steps;
    double seconds = progress->earlier_stepping + progress->stepping;
    return seconds > 0 ? (double)(progress->earlier_intervals + (steps ? steps - 1 : 0)) / seconds
                       : -1;
}

static bool has_stopped_stepping(const struct progress *progress, double now)
{
    return progress->last.steps ? now - progress->last.last_step >= stall_limit(progress)
                                : progress->earlier_steps > 0;
}

double progress_speed_now(const struct progress *progress, double now)
{
    const struct progress_reading *last = &progress->last;
    const struct speed_point *oldest = &progress->points[0];
    if (has_stopped_stepping(progress, now))
        return 0;
    return progress->point_count && last->last_step > oldest->time
               ? (double)(last->steps - oldest->steps) / (last->last_step - oldest->time)
               : progress_mean_speed(progress);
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
