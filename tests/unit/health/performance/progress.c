#include "health/performance/progress.h"

#include "tests/unit/unit.h"

struct run {
    struct progress progress;
    struct progress_reading reading;
    double now, next_step;
};

/* A heartbeat each second. With a `step` of 0, it makes none. */
static void pass(struct run *run, int seconds, double step)
{
    struct progress_reading *reading = &run->reading;
    while (seconds-- > 0) {
        run->now += 1;
        while (step > 0 && run->next_step <= run->now) {
            reading->began = reading->steps ? reading->began : run->next_step;
            reading->kind = BY_STEPS;
            reading->events = ++reading->steps;
            reading->last_step = run->next_step;
            run->next_step += step;
        }
        run->next_step = step > 0 ? run->next_step : run->now;
        progress_note(&run->progress, reading, run->now);
    }
}

static const double steps[] = {0.001, 0.1, 0.7, 3, 45, 200};

TABLE_TEST(a_steady_job_has_a_flat_plot_and_no_stall, steps)
{
    struct run run = {.progress.longest_wait = 300, .now = 100, .next_step = 100};
    pass(&run, 2000, steps[_i]);
    double speed = 1 / steps[_i];
    ck_assert_int_eq(progress_steps(&run.progress), run.reading.steps);
    ck_assert_double_eq_tol(progress_mean_speed(&run.progress), speed, speed / 1000);
    ck_assert_double_eq_tol(progress_speed_now(&run.progress, run.now), speed, speed / 1000);
    ck_assert_double_eq(run.progress.stalled + progress_stalled_for(&run.progress, run.now), 0);
    double speeds[PLOT_COLUMNS], interval;
    size_t count = progress_plot(&run.progress, run.now, speeds, &interval);
    ck_assert_uint_ge(count, PLOT_COLUMNS / 2 - 3);
    for (size_t i = 0; i < count; i++)
        ck_assert_double_eq_tol(speeds[i], speed, speed / 1000);
}

TEST(a_stall_shows_at_once_and_lowers_only_the_mean_afterwards)
{
    struct run run = {.now = 100, .next_step = 100};
    pass(&run, 100, 0.1);
    pass(&run, 9, 0);
    ck_assert_double_eq(progress_stalled_for(&run.progress, run.now), 0);
    pass(&run, 91, 0);
    ck_assert_double_eq(progress_stalled_for(&run.progress, run.now), 100);
    ck_assert_double_eq(progress_speed_now(&run.progress, run.now), 0);
    double speeds[PLOT_COLUMNS], interval;
    ck_assert_uint_eq(progress_plot(&run.progress, run.now, speeds, &interval), 50);
    ck_assert(speeds[20] > 9.9 && speeds[30] == 0);
    pass(&run, 5, 0.1);
    ck_assert_double_eq_tol(run.progress.stalled, 100, 1.5);
    ck_assert_double_eq_tol(progress_speed_now(&run.progress, run.now), 10, 0.1);
    ck_assert_double_eq_tol(progress_mean_speed(&run.progress), 5.1, 0.1);
}

TEST(the_speed_follows_a_slowdown)
{
    struct run run = {.now = 100, .next_step = 100};
    pass(&run, 3600, 0.1);
    pass(&run, 40, 0.25);
    ck_assert_double_eq_tol(progress_speed_now(&run.progress, run.now), 4, 0.01);
    pass(&run, 200, 12);
    ck_assert_double_eq_tol(progress_speed_now(&run.progress, run.now), 1.0 / 12, 0.001);
    ck_assert_double_le(run.progress.stalled, 2 * 12);
}

TEST(attempts_add_up_and_the_time_between_them_is_a_gap)
{
    struct run run = {.now = 100, .next_step = 100};
    pass(&run, 20, 0.5);
    progress_next_attempt(&run.progress);
    run.reading = (struct progress_reading){0};
    pass(&run, 15, 0);
    ck_assert_double_eq(progress_speed_now(&run.progress, run.now), 0);
    pass(&run, 20, 0.5);
    ck_assert_int_eq(progress_steps(&run.progress), 82);
    ck_assert_double_eq_tol(progress_mean_speed(&run.progress), 2, 1e-6);
    double speeds[PLOT_COLUMNS], interval;
    ck_assert_uint_eq(progress_plot(&run.progress, 0, speeds, &interval), 55);
    ck_assert(speeds[10] == 2 && speeds[27] == 0 && speeds[45] == 2);
}
