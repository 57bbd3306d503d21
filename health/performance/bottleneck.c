#include "health/performance/bottleneck.h"

#include "base/text.h"

#define LONGEST_LIST 40 /* of ranks, in the sentence */

const char *const bottleneck_causes[CAUSE_COUNT] = {[COUNTER_DATA] = "data",
                                                    [COUNTER_CPU] = "cpu",
                                                    [COUNTER_GC] = "gc",
                                                    [COUNTER_THROTTLE] = "throttle"};

/* The ranks that one cause holds back. */
struct affected {
    int *ranks;
    size_t count;
    double sum, largest;       /* of their shares */
    const json_t *rank, *node; /* that have the largest */
    size_t world;
};

static struct affected find_affected(const json_t *usages, const char *cause)
{
    struct affected found = {0};
    size_t i, j;
    const json_t *node, *rank;
    json_array_foreach (usages, i, node) {
        json_array_foreach (json_object_get(node, "ranks"), j, rank) {
            AUTO_STRV struct strv causes = decode_texts(json_object_get(rank, "bottlenecks"));
            double share = fmin(1, field_number(json_object_get(rank, "shares"), cause));
            if (share <= 0 || !strv_has(&causes, cause))
                continue;
            *APPEND(found.ranks, found.count) = (int)(field_int(rank, "rank") & 0xffffff);
            found.sum += share;
            if (share > found.largest)
                found = (struct affected){found.ranks,
                                          found.count,
                                          found.sum,
                                          share,
                                          rank,
                                          node,
                                          (size_t)field_int(node, "world_size")};
        }
    }
    return found;
}

static void add_ranks(struct text *text, const struct affected *affected)
{
    AUTO_TEXT struct text list = {0};
    text_add_numbers(&list, affected->ranks, affected->count);
    if (affected->count > 1 && affected->count == affected->world)
        text_printf(text, "all ranks");
    else if (list.length > LONGEST_LIST)
        text_printf(text, "%zu ranks", affected->count);
    else
        text_printf(text, "rank%s %s", plural(affected->count), list.data);
}

static void advise_on_data(struct text *text, const struct affected *affected, json_int_t cpus)
{
    const json_t *shares = json_object_get(affected->rank, "shares");
    double workers =
        field_number(affected->rank, "workers") * field_number(affected->node, "local_ranks");
    if (field_number(shares, "epoch_starts") > affected->largest / 2)
        text_printf(text,
                    "Most of that is at the start of each epoch; try persistent_workers=True");
    else if (workers < (double)cpus)
        text_printf(text, "Try more DataLoader workers; this job may use %lld CPU%s", cpus,
                    plural((size_t)cpus));
    else
        text_printf(text,
                    "It has %.0f DataLoader worker%s for %lld CPU%s; try more CPUs, a faster disk "
                    "or less work for each sample",
                    workers, plural(workers != 1 ? 2 : 1), cpus, plural((size_t)cpus));
}

static char *describe(int cause, const struct affected *affected)
{
    static const char *const doing[] = {[COUNTER_DATA] = "waiting for data",
                                        [COUNTER_CPU] = "waiting for a free CPU",
                                        [COUNTER_GC] = "in Python's garbage collector",
                                        [COUNTER_THROTTLE] = "on a throttled GPU"};
    json_int_t cpus = field_int(affected->node, "cpus");
    bool one = affected->count == 1;
    struct text text = {0};
    add_ranks(&text, affected);
    text.data[0] = (char)toupper((unsigned char)text.data[0]);
    text_printf(&text, " spend%s %.0f %% of %s time %s. ", one ? "s" : "",
                100 * affected->sum / (double)affected->count, one ? "its" : "their", doing[cause]);
    if (cause == COUNTER_DATA)
        advise_on_data(&text, affected, cpus);
    else if (cause == COUNTER_CPU)
        text_printf(&text,
                    "Run fewer workers, threads or other programs, or ask for more CPUs; this job "
                    "may use %lld",
                    cpus);
    else if (cause == COUNTER_GC)
        text_printf(
            &text,
            "Call gc.freeze() once the model and the data are loaded, and gc.collect() less often");
    else
        text_printf(&text, "Ask the administrator to check the cooling and the power supply; see "
                           "nvidia-smi -q -d PERFORMANCE");
    return text_take(&text);
}

/* A throttled GPU that waits for its host is not what holds the job back. */
static json_t *find(const json_t *usages)
{
    struct affected worst = {0};
    int found = -1;
    for (int cause = 0; cause < CAUSE_COUNT && (cause != COUNTER_THROTTLE || found < 0); cause++) {
        struct affected affected = find_affected(usages, bottleneck_causes[cause]);
        bool is_worse = affected.largest > worst.largest;
        free(is_worse ? worst.ranks : affected.ranks);
        worst = is_worse ? affected : worst;
        found = is_worse ? cause : found;
    }
    if (found < 0)
        return json_null();
    AUTO_FREE int *numbers = worst.ranks;
    AUTO_FREE char *message = describe(found, &worst);
    json_t *ranks = json_array();
    for (size_t i = 0; i < worst.count; i++)
        json_array_append_new(ranks, json_integer(numbers[i]));
    return json_pack("{ss so so ss}", "cause", bottleneck_causes[found], "ranks", ranks, "share",
                     encode_rounded(worst.sum / (double)worst.count, 3), "message", message);
}

json_t *bottleneck_find(const json_t *usages)
{
    json_auto_t *ranks = json_array();
    json_auto_t *gpus = json_array();
    size_t i;
    const json_t *node;
    double world_size = 0;
    json_array_foreach (usages, i, node) {
        world_size = fmax(world_size, field_number(node, "world_size"));
        json_array_extend(ranks, json_object_get(node, "ranks"));
        json_array_extend(gpus, json_object_get(node, "gpus"));
    }
    bool is_small = fmax(world_size, (double)json_array_size(ranks)) <= MOST_RANKS_SHARED &&
                    json_array_size(gpus) <= 2UL * MOST_RANKS_SHARED;
    return json_pack("{so sO* sO*}", "bottleneck", find(usages), "ranks", is_small ? ranks : NULL,
                     "gpus", is_small ? gpus : NULL);
}
