#include "health/performance/samples.h"

#define FIRST_INTERVAL 0.4
#define RECENT_INTERVAL 3.5 /* samples come a second apart, so this keeps every fourth */
#define LEAST_SHARE 0.1
#define PARTS 4

static void add(struct window *window, const struct sample *sample, bool slides)
{
    struct sample *items = window->items;
    if (!window->count)
        window->interval = slides ? RECENT_INTERVAL : FIRST_INTERVAL;
    size_t count = window->count;
    if (count >= 2 && items[count - 1].time < items[count - 2].time + window->interval)
        count--; /* that one was kept only as the latest */
    if (count > SAMPLES_KEPT && slides) {
        memmove(items, items + 1, --count * sizeof *items);
    } else if (count > SAMPLES_KEPT) {
        count = (SAMPLES_KEPT / 2) + 1;
        for (size_t i = 0; i < count; i++)
            items[i] = items[2 * i];
        window->interval = (items[count - 1].time - items[0].time) / (double)count;
    }
    items[count] = *sample;
    window->count = count + 1;
}

void samples_add(struct samples *samples, const struct sample *sample)
{
    add(&samples->whole, sample, false);
    add(&samples->recent, sample, true);
}

static double share(const struct sample *from, const struct sample *to, int counter)
{
    double seconds = to->seconds[counter] - from->seconds[counter];
    return fmax(0, fmin(1, seconds / (to->time - from->time)));
}

/* False if it is too short to judge. */
static bool split(const struct sample *items, size_t count, const struct sample **ends)
{
    if (count <= PARTS || items[count - 1].time - items[0].time < SECONDS_TO_JUDGE)
        return false;
    for (size_t i = 0; i <= PARTS; i++)
        ends[i] = &items[((i * (count - 1)) + (PARTS / 2)) / PARTS];
    return true;
}

/* One pause, however long, can be in only two parts that also have progress. */
static bool lasts(const struct sample *const *ends, int cause)
{
    int parts = 0;
    for (size_t i = 0; i < PARTS; i++)
        parts += ends[i + 1]->progress > ends[i]->progress &&
                 share(ends[i], ends[i + 1], cause) >= LEAST_SHARE / 2;
    return parts >= PARTS - 1;
}

static struct shares judge(const struct window *window)
{
    const struct sample *items = window->items;
    const struct sample *ends[PARTS + 1];
    size_t count = window->count;
    while (count >= 2 && items[count - 1].progress <= items[count - 2].progress)
        count--; /* what follows the last step is not training */
    struct shares shares = {0};
    if (!split(items, count, ends))
        return shares;
    shares.seconds = ends[PARTS]->time - ends[0]->time;
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        shares.spent[counter] = share(ends[0], ends[PARTS], counter);
    /* The host only queues work. Its waits cost nothing while the GPU has some. */
    double read = shares.spent[COUNTER_GPU_READ];
    bool gpu_is_busy = read > 0 && shares.spent[COUNTER_GPU_BUSY] / read >= 1 - LEAST_SHARE - 1e-6;
    for (int cause = 0; cause < CAUSE_COUNT; cause++)
        shares.holds_back[cause] = shares.spent[cause] >= LEAST_SHARE && lasts(ends, cause) &&
                                   (cause == COUNTER_THROTTLE || !gpu_is_busy);
    return shares;
}

static bool has_bottleneck(const struct shares *shares)
{
    return memchr(shares->holds_back, true, sizeof shares->holds_back) != NULL;
}

/* Until then the whole window covers the same time, more finely. */
static bool has_own_recent(const struct samples *samples)
{
    return samples->recent.items[0].time > samples->whole.items[0].time;
}

struct shares samples_judge(const struct samples *samples, bool is_live)
{
    struct shares whole = judge(&samples->whole);
    struct shares recent = has_own_recent(samples) ? judge(&samples->recent) : whole;
    const struct shares *first = is_live && recent.seconds > 0 ? &recent : &whole;
    const struct shares *second = first == &recent ? &whole : &recent;
    return has_bottleneck(second) && !has_bottleneck(first) ? *second : *first;
}

/* Memory that grows in steps, or ever more slowly, is a cache or the start of a job. */
static double growth(const struct window *window, double *seen_for)
{
    const struct sample *ends[PARTS + 1];
    if (!split(window->items, window->count, ends))
        return 0;
    *seen_for = ends[PARTS]->time - ends[0]->time;
    double rate = (ends[PARTS]->memory - ends[0]->memory) / *seen_for;
    for (size_t i = 0; i < PARTS; i++)
        if (ends[i + 1]->memory - ends[i]->memory < rate / 3 * (ends[i + 1]->time - ends[i]->time))
            return 0;
    return fmax(0, rate);
}

double samples_memory_growth(const struct samples *samples, double *seen_for)
{
    double rate = growth(&samples->whole, seen_for);
    return rate > 0 ? rate : growth(&samples->recent, seen_for);
}
