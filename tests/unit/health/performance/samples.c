#include "health/performance/samples.h"

#include "tests/unit/unit.h"

/* One second of a rank. */
struct second {
    double data, throttle, growth;
    double load; /* of its GPU, from 0 to 1; -1 if unknown */
    bool stands;
};

struct run {
    struct samples samples;
    struct sample sample;
};

static void pass(struct run *run, int seconds, struct second each)
{
    for (struct sample *sample = &run->sample; seconds-- > 0;) {
        sample->time += 1;
        sample->progress += !each.stands;
        sample->memory += each.growth;
        sample->seconds[COUNTER_DATA] += each.data;
        sample->seconds[COUNTER_THROTTLE] += each.throttle;
        sample->seconds[COUNTER_GPU_READ] += each.load >= 0;
        sample->seconds[COUNTER_GPU_BUSY] += fmax(0, each.load);
        samples_add(&run->samples, sample);
    }
}

static bool waits_for_data(const struct run *run, bool is_live)
{
    return samples_judge(&run->samples, is_live).holds_back[COUNTER_DATA];
}

static const struct {
    int seconds;
    struct second each;
    bool named;
} steady[] = {
    {11, {.data = 0.44}, true},
    {9, {.data = 0.9}, false},
    {600000, {.data = 0.11}, true},
    {600000, {.data = 0.09}, false},
    {100, {.data = 0.5, .load = 0.9}, false},
    {100, {.data = 0.5, .load = 0.85}, true},
    {100, {.data = 0.5, .load = -1}, true},
    {100, {.data = 1, .stands = true}, false},
};

TABLE_TEST(a_bottleneck_lasts_takes_a_tenth_and_leaves_its_gpu_idle, steady)
{
    struct run run = {0};
    pass(&run, steady[_i].seconds, steady[_i].each);
    ck_assert_int_eq(waits_for_data(&run, true), steady[_i].named);
    ck_assert_int_eq(waits_for_data(&run, false), steady[_i].named);
    if (steady[_i].named)
        ck_assert_double_eq_tol(samples_judge(&run.samples, false).spent[COUNTER_DATA],
                                steady[_i].each.data, 1e-6);
}

TEST(a_throttled_gpu_counts_although_it_is_busy)
{
    struct run run = {0};
    pass(&run, 20, (struct second){.throttle = 1, .load = 1});
    ck_assert(samples_judge(&run.samples, true).holds_back[COUNTER_THROTTLE]);
}

TEST(one_pause_is_no_bottleneck_at_any_time)
{
    FOR_SEEDS (300) {
        struct run run = {0};
        int scale = 1 << random_below(11);
        pass(&run, 1 + (int)random_below((unsigned)scale), (struct second){0});
        pass(&run, 1 + (int)random_below((unsigned)scale),
             (struct second){.data = 1, .stands = true});
        for (int after = 0; after < 200; after++) {
            ck_assert_msg(!waits_for_data(&run, true) && !waits_for_data(&run, false), "seed %u",
                          seed);
            pass(&run, 1, (struct second){0});
        }
    }
}

TEST(a_pause_at_every_epoch_is_one)
{
    struct run run = {0};
    for (int epoch = 0; epoch < 12; epoch++) {
        pass(&run, 240, (struct second){0});
        pass(&run, 60, (struct second){.data = 1, .stands = true});
    }
    pass(&run, 200, (struct second){0});
    ck_assert(waits_for_data(&run, true));
}

TEST(a_slowdown_after_a_week_shows_within_two_minutes)
{
    struct run run = {0};
    pass(&run, 7 * 86400, (struct second){0});
    pass(&run, 120, (struct second){.data = 0.5});
    ck_assert(waits_for_data(&run, true));
    pass(&run, 120, (struct second){0});
    ck_assert(!waits_for_data(&run, true));
}

TEST(only_steady_growth_is_continued)
{
    double seen_for;
    struct run leak = {0};
    pass(&leak, 5000, (struct second){.growth = 1000});
    ck_assert_double_eq_tol(samples_memory_growth(&leak.samples, &seen_for), 1000, 1e-6);
    ck_assert_double_eq(seen_for, 4999);
    struct run cache = {0};
    pass(&cache, 300, (struct second){.growth = 1e6});
    pass(&cache, 150, (struct second){0});
    ck_assert_double_eq(samples_memory_growth(&cache.samples, &seen_for), 0);
    pass(&cache, 1, (struct second){.growth = 1e9});
    ck_assert_double_eq(samples_memory_growth(&cache.samples, &seen_for), 0);
}
