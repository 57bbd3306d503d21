/* What launcher/watch/performance.c has measured, in the forms of docs/reference.md. */
#include "base/host.h"
#include "base/host_limits.h"
#include "health/performance/bottleneck.h"
#include "launcher/gpus/numa.h"
#include "launcher/watch/performance.h"

#define FORECAST_FACTOR 100 /* how much further than it has been seen, a growth is continued */

static json_t *encode_bytes(double bytes)
{
    return encode_known((json_int_t)fmin(bytes, 1e18));
}

/* Four digits, for steps that take microseconds or hours. */
static json_t *encode_speed(double speed)
{
    return encode_rounded(speed, speed > 1e-9 ? (int)fmax(0, 3 - floor(log10(speed))) : 0);
}

static json_t *gpu_to_json(const struct gpu_performance *gpu, bool is_live)
{
    double load = is_live || gpu->load_count == 0 ? gpu->load : gpu->load_sum / gpu->load_count;
    return json_pack(
        "{so si so so so so so}", "host", encode_text(host_name()), "index", gpu->index, "load",
        encode_known(llround(load)), "load_peak", encode_known(gpu->load_peak), "memory_used",
        encode_known(gpu->use.memory_used), "memory_peak", encode_known(gpu->memory_peak),
        "memory_total", encode_known(gpu->use.memory_total));
}

static json_t *shares_to_json(const struct rank_performance *rank, bool is_live)
{
    struct shares judged = samples_judge(&rank->samples, is_live);
    json_t *measured = json_array();
    json_t *bottlenecks = json_array();
    json_t *shares = judged.seconds > 0 ? json_object() : NULL;
    for (int cause = 0; cause < CAUSE_COUNT; cause++) {
        const char *name = bottleneck_causes[cause];
        json_object_set_new(shares, name,
                            encode_rounded(rank->measures[cause] ? judged.spent[cause] : -1, 3));
        if (rank->measures[cause])
            json_array_append_new(measured, json_string(name));
        if (judged.holds_back[cause])
            json_array_append_new(bottlenecks, json_string(name));
    }
    json_object_set_new(
        shares, "epoch_starts",
        encode_rounded(rank->measures[COUNTER_DATA] ? judged.spent[COUNTER_EPOCH_STARTS] : -1, 3));
    return json_pack("{so so? so}", "measured", measured, "shares", shares, "bottlenecks",
                     bottlenecks);
}

/* All ranks of a node take from the same memory, so they have one forecast. */
static void add_forecast(json_t *rows, const struct performance *performance, bool is_live)
{
    AUTO_FREE double *rates = xcalloc(performance->count, sizeof *rates);
    double total = 0;
    double seen_for = 0;
    for (size_t i = 0; i < performance->count; i++) {
        double seconds = 0;
        total += rates[i] = samples_memory_growth(&performance->ranks[i].samples, &seconds);
        seen_for = rates[i] > 0 ? fmax(seen_for, seconds) : seen_for;
    }
    struct host_memory memory = total > 0 ? host_limits_memory() : (struct host_memory){.left = -1};
    double left = memory.left < 0 ? INFINITY : (double)memory.left / total;
    for (size_t i = 0; i < performance->count; i++) {
        bool grows = left < FORECAST_FACTOR * seen_for &&
                     rates[i] >= total / 10 / (double)performance->count;
        fields_add(json_array_get(rows, i),
                   json_pack("{so so so}", "memory_growth", encode_bytes(grows ? rates[i] : -1),
                             "memory_limit", encode_known(grows ? memory.left_under : -1),
                             "memory_seconds_left",
                             encode_rounded(grows && is_live ? left : -1, 0)));
    }
}

static int count_cpus(void)
{
    struct cpus allowed = cpus_allowed();
    return host_limits_cpus(cpus_count(&allowed));
}

json_t *performance_usage(const struct performance *performance, bool is_live)
{
    json_t *gpus = json_array();
    json_t *ranks = json_array();
    bool is_held_back = false;
    for (size_t i = 0; i < performance->gpu_count; i++)
        json_array_append_new(gpus, gpu_to_json(&performance->gpus[i], is_live));
    for (size_t i = 0; i < performance->count; i++) {
        const struct rank_performance *rank = &performance->ranks[i];
        json_t *row = json_pack(
            "{si so so so so so so}", "rank", rank->rank, "host", encode_text(host_name()), "gpu",
            encode_known(rank->gpu >= 0 ? performance->gpus[rank->gpu].index : -1), "memory",
            encode_bytes(rank->memory), "memory_peak", encode_bytes(rank->memory_peak),
            "children_memory", encode_bytes(rank->memory < 0 ? -1 : rank->children_memory),
            "workers", encode_known(rank->work.batches ? rank->work.workers : -1));
        fields_add(row, shares_to_json(rank, is_live));
        is_held_back |= json_array_size(json_object_get(row, "bottlenecks")) > 0;
        json_array_append_new(ranks, row);
    }
    add_forecast(ranks, performance, is_live);
    /* Under another launcher, we started one process, and know the ranks only as they report. */
    int world_size =
        performance->world_size > 1 ? performance->world_size : (int)performance->count;
    return json_pack("{so so si si si}", "ranks", ranks, "gpus", gpus, "cpus",
                     is_held_back ? count_cpus() : -1, "local_ranks", (int)performance->count,
                     "world_size", world_size);
}

static json_t *plot_to_json(const struct progress *progress, double now)
{
    double speeds[PLOT_COLUMNS];
    double interval;
    size_t count = progress_plot(progress, now, speeds, &interval);
    json_t *list = count ? json_array() : NULL;
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, encode_speed(speeds[i]));
    return list ? json_pack("{sf so}", "interval", interval, "steps_per_second", list) : NULL;
}

static json_t *list_not_measured(const json_t *ranks, bool has_steps)
{
    json_t *list = has_steps ? json_array() : json_pack("[s]", "steps");
    for (int cause = 0; cause < CAUSE_COUNT; cause++) {
        bool any = false;
        for (size_t i = 0; i < json_array_size(ranks) && !any; i++) {
            AUTO_STRV struct strv measured =
                decode_texts(json_object_get(json_array_get(ranks, i), "measured"));
            any = strv_has(&measured, bottleneck_causes[cause]);
        }
        if (!any)
            json_array_append_new(list, json_string(bottleneck_causes[cause]));
    }
    return list;
}

json_t *performance_to_json(const struct performance *performance, const json_t *found,
                            bool is_live)
{
    const struct progress *progress = &performance->progress;
    json_t *bottleneck = json_object_get(found, "bottleneck");
    bool has_steps = progress_steps(progress) > 0 || performance->has_optimizer;
    if (!has_steps && !performance->uses_torch && !json_is_object(bottleneck))
        return json_null();
    double now = is_live ? clock_now() : 0;
    double stalled = is_live && isfinite(performance_trains_since(performance, false))
                         ? progress_stalled_for(progress, now)
                         : 0;
    return json_pack(
        "{so so sO? so so? so}", "steps", encode_known(has_steps ? progress_steps(progress) : -1),
        "steps_per_second",
        encode_speed(is_live ? progress_speed_now(progress, now) : progress_mean_speed(progress)),
        "bottleneck", bottleneck, "stalled_for", encode_rounded(stalled > 0 ? stalled : -1, 0),
        "plot", plot_to_json(progress, now), "not_measured",
        list_not_measured(json_object_get(found, "ranks"), has_steps));
}
