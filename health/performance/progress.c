#include "health/performance/progress.h"

#define SHORTEST_STALL 10
#define STEPS_IN_A_STALL 5
#define POINT_INTERVAL 0.9
#define SECONDS_FOR_THE_SPEED 30

static double seconds_of_steps(const struct progress *progress)
{
    return progress->last.steps ? progress->last.last_step - progress->last.began : 0;
}

void progress_next_attempt(struct progress *progress)
{
    progress->earlier_steps += progress->last.steps;
    progress->earlier_intervals += progress->last.steps ? progress->last.steps - 1 : 0;
    progress->earlier_seconds += seconds_of_steps(progress);
    progress->last = (struct progress_reading){0};
    progress->stalled = progress->stepping = 0;
    progress->point_count = 0;
}

/* The shorter of the last two, so that a job which has slowed down is not stalled at every step. */
static double latest_step(const struct progress *progress)
{
    double shortest = progress->point_count >= 3 ? INFINITY : 0;
    for (size_t back = 1; back <= 2 && shortest > 0; back++) {
        const struct speed_point *to = &progress->points[progress->point_count - back];
        shortest = fmin(shortest, (to->time - to[-1].time) / (double)(to->steps - to[-1].steps));
    }
    return shortest;
}

/* The shortest pause that is a stall. Until its rhythm is known, a job may just have long steps. */
static double stall_limit(const struct progress *progress)
{
    const struct progress_reading *last = &progress->last;
    double usual = INFINITY;
    if (last->steps > 1)
        usual = fmax(progress->stepping / (double)(last->steps - 1), latest_step(progress));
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
    if (reading->last_step < points[progress->point_count - 1].time + POINT_INTERVAL)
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
    progress->stalled += progress_stalled_for(progress, now);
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
    double seconds = progress->earlier_seconds + seconds_of_steps(progress);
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
    if (has_stopped_stepping(progress, now))
        return 0;
    double speed = -1;
    for (size_t i = progress->point_count; i-- > 0;) {
        double seconds = last->last_step - progress->points[i].time;
        if (seconds > 0 && (speed < 0 || seconds <= SECONDS_FOR_THE_SPEED))
            speed = (double)(last->steps - progress->points[i].steps) / seconds;
    }
    return speed;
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
