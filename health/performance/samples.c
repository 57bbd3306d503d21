#include "health/performance/samples.h"

/* Seconds between the samples that are kept. */
#define FIRST_INTERVAL 0.4
#define RECENT_INTERVAL 3.5 /* samples come a second apart, so this keeps every fourth */
/* A bottleneck takes half of LEAST_SHARE in all but one of this many parts of the time. */
#define PARTS 4
/* Limits on what the hook reports. */
#define MOST_COUNTED (1LL << 48) /* so that sums cannot overflow */
#define LARGEST_DELAY 60         /* seconds; a larger difference means another clock */

#define WORK(member) FIELD(work, member)
static const struct field fields[] = {WORK(has_optimizer), WORK(steps),     WORK(batches),
                                      WORK(first_step),    WORK(last_step), WORK(first_batch),
                                      WORK(native_thread), WORK(workers),   WORK(data),
                                      WORK(epoch_starts),  WORK(gc),        {0}};

static int64_t as_count(int64_t number)
{
    return number < 0 || number > MOST_COUNTED ? 0 : number;
}

void work_read(struct work *work, const json_t *message, pid_t sender)
{
    const json_t *object = json_object_get(message, "work");
    if (!object)
        return;
    *work = (struct work){.pid = sender, .heard_at = clock_now()};
    fields_read(work, fields, object);
    work->steps = as_count(work->steps);
    work->batches = as_count(work->batches);
    /* In a time namespace, the rank's clock is not ours. */
    double shift = work->heard_at - field_number(message, "time");
    if (fabs(shift) <= LARGEST_DELAY)
        shift = 0;
    double *times[] = {&work->first_step, &work->last_step, &work->first_batch};
    FOR_ARRAY (time, times, COUNT_OF(times))
        if (**time > 0)
            **time = fmin(**time + shift, work->heard_at);
}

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
    /* The host only queues kernels, so its waits cost nothing while the GPU is busy. */
    double read = shares.spent[COUNTER_GPU_READ];
    shares.gpu_idle = read > 0 ? 1 - (shares.spent[COUNTER_GPU_BUSY] / read) - 1e-6 : 1;
    for (int cause = 0; cause < CAUSE_COUNT; cause++) {
        /* A cause must persist. One long pause does not count: it can overlap only two parts that
         * also have progress. */
        int parts = 0;
        FOR_ARRAY (end, ends, PARTS)
            parts += end[1]->progress > end[0]->progress &&
                     share(end[0], end[1], cause) >= LEAST_SHARE / 2;
        bool costs_time = cause == COUNTER_THROTTLE || shares.gpu_idle > LEAST_SHARE;
        if (shares.spent[cause] >= LEAST_SHARE && parts >= PARTS - 1 && costs_time)
            shares.holds_back[cause] = shares.has_bottleneck = true;
    }
    return shares;
}

struct shares samples_judge(const struct samples *samples, bool is_live)
{
    struct shares whole = judge(&samples->whole);
    /* Until the recent window slides, the whole one covers the same time, more finely. */
    if (samples->recent.items[0].time <= samples->whole.items[0].time)
        return whole;
    struct shares recent = judge(&samples->recent);
    bool prefers_recent = is_live && recent.seconds > 0;
    if (recent.has_bottleneck != whole.has_bottleneck)
        prefers_recent = recent.has_bottleneck;
    return prefers_recent ? recent : whole;
}

/* Memory that grows in steps, or ever more slowly, is a cache or the start of a job. */
static double growth(const struct window *window, double *seen_for)
{
    const struct sample *ends[PARTS + 1];
    if (!split(window->items, window->count, ends))
        return 0;
    *seen_for = ends[PARTS]->time - ends[0]->time;
    double rate = (ends[PARTS]->memory - ends[0]->memory) / *seen_for;
    FOR_ARRAY (end, ends, PARTS)
        if (end[1]->memory - end[0]->memory < rate / 3 * (end[1]->time - end[0]->time))
            return 0;
    return fmax(0, rate);
}

double samples_memory_growth(const struct samples *samples, double *seen_for)
{
    double rate = growth(&samples->whole, seen_for);
    return rate > 0 ? rate : growth(&samples->recent, seen_for);
}
