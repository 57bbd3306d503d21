#include "health/performance/bottleneck.h"

#define LONGEST_LIST 40 /* characters of the list of ranks, in the sentence */
/* Ranks that are less late than this part of the latest one mostly wait themselves. */
#define AS_LATE 0.7

const char *const bottleneck_causes[] = {[COUNTER_DATA] = "data",
                                         [COUNTER_CPU] = "cpu",
                                         [COUNTER_GC] = "gc",
                                         [COUNTER_THROTTLE] = "throttle",
                                         [CAUSE_STRAGGLER] = "straggler"};

/* clang-format off */
#define SHARE(key, counter) {FIELD_AT(key, shares, spent[counter]), FIELD_IS_ROUNDED, .decimals = 3}
static const struct field share_fields[] = {
    SHARE("data", COUNTER_DATA), SHARE("cpu", COUNTER_CPU), SHARE("gc", COUNTER_GC),
    SHARE("throttle", COUNTER_THROTTLE), SHARE("epoch_starts", COUNTER_EPOCH_STARTS), {0}};

#define RANK(member) FIELD(rank_row, member)
static const struct field rank_fields[] = {
    RANK(rank), FIELD_AS(rank_row, host, FIELD_OR_EMPTY), RANK(gpu), RANK(memory),
    RANK(memory_peak), RANK(children_memory), RANK(workers), RANK(measured),
    FIELD_POINTER(rank_row, shares, share_fields), RANK(bottlenecks), RANK(memory_growth),
    FIELD_ROUNDED(rank_row, awaited, 3), RANK(awaited_at),
    RANK(memory_limit), FIELD_ROUNDED(rank_row, memory_seconds_left, 0), {0}};

#define GPU(member) FIELD(gpu_row, member)
static const struct field gpu_fields[] = {
    FIELD_AS(gpu_row, host, FIELD_OR_EMPTY), GPU(index), GPU(load), GPU(load_peak),
    GPU(memory_used), GPU(memory_peak), GPU(memory_total), {0}};

const struct field job_usage_fields[] = {
    FIELD_LIST("ranks", usage_rows, ranks, rank_count, rank_fields),
    FIELD_LIST("gpus", usage_rows, gpus, gpu_count, gpu_fields), FIELD(usage_rows, nodes), {0}};

const struct field node_usage_fields[] = {
    FIELDS_OF(job_usage_fields), FIELD(usage_rows, cpus), FIELD(usage_rows, local_ranks),
    FIELD(usage_rows, world_size), {0}};
/* clang-format on */

bool usage_measures(const struct usage_rows *usage, int cause)
{
    FOR_ARRAY (rank, usage->ranks, usage->rank_count)
        if (strv_has(&rank->measured, bottleneck_causes[cause]))
            return true;
    return false;
}

/* The ranks that one cause holds back. */
struct affected {
    struct numbers ranks;
    double mean, largest; /* of their shares */
    /* The rank with the largest share, and its node. */
    const struct rank_row *row;
    const struct usage_rows *node;
};

static struct affected find_affected(int cause, const struct usage_rows *nodes, size_t count,
                                     double least)
{
    struct affected affected = {0};
    FOR_ARRAY (node, nodes, count) {
        FOR_ARRAY (row, node->ranks, node->rank_count) {
            if (!row->shares || !strv_has(&row->bottlenecks, bottleneck_causes[cause]))
                continue;
            double share =
                fmin(1, cause == CAUSE_STRAGGLER ? row->awaited : row->shares->spent[cause]);
            if (share <= least)
                continue;
            numbers_add(&affected.ranks, row->rank & 0xffffff);
            affected.mean += (share - affected.mean) / (double)affected.ranks.count;
            if (share > affected.largest) {
                affected.largest = share;
                affected.row = row;
                affected.node = node;
            }
        }
    }
    return affected;
}

/* "Ranks 0,2", or "120 ranks" if the list is long. */
static struct label name_ranks(const char *noun, const struct numbers *ranks)
{
    AUTO_TEXT struct text list = {0};
    text_add_list(&list, noun, ranks);
    if (list.length > LONGEST_LIST)
        return make_label("%zu ranks", ranks->count);
    return make_label("%s", text_get(&list));
}

static void add_cause(struct text *text, int cause, const struct affected *affected)
{
    size_t count = affected->ranks.count;
    struct label who = name_ranks("Rank", &affected->ranks);
    if (count > 1 && count == (size_t)affected->node->world_size)
        who = make_label("All ranks");
    text_item(text, ". ",
              count == 1 ? "%s spends %.0f %% of its time " : "%s spend %.0f %% of their time ",
              who.text, 100 * affected->mean);

    int cpus = affected->node->cpus;
    double workers = fmax(0, affected->row->workers) * affected->node->local_ranks;
    if (cause == COUNTER_CPU)
        text_printf(text,
                    "waiting for a free CPU. Run fewer workers, threads or other programs, or ask "
                    "for more CPUs; this job may use %d",
                    cpus);
    else if (cause == COUNTER_GC)
        text_printf(text, "in Python's garbage collector. Call gc.freeze() once the model and the "
                          "data are loaded, and gc.collect() less often");
    else if (cause == COUNTER_THROTTLE)
        text_printf(text, "on a throttled GPU. Ask the administrator to check the cooling and the "
                          "power supply; see nvidia-smi -q -d PERFORMANCE");
    else if (affected->row->shares->spent[COUNTER_EPOCH_STARTS] > affected->largest / 2)
        text_printf(text, "waiting for data. Most of that is at the start of each epoch; try "
                          "persistent_workers=True");
    else if (workers < cpus)
        text_printf(text,
                    "waiting for data. Try more DataLoader workers; this job may use %d CPU%s",
                    cpus, plural((size_t)cpus));
    else
        text_printf(text,
                    "waiting for data. It has %.0f DataLoader worker%s for %d CPU%s; try more "
                    "CPUs, a faster disk or less work for each sample",
                    workers, plural((size_t)workers), cpus, plural((size_t)cpus));
}

static void add_stragglers(struct text *text, const struct affected *late)
{
    AUTO_NUMBERS struct numbers others = {0};
    int world_size = late->node->world_size;
    for (int rank = 0; rank < world_size && world_size <= MOST_RANKS_SHARED; rank++)
        if (!numbers_has(&late->ranks, rank))
            numbers_add(&others, rank);
    struct label who = others.count ? name_ranks("Rank", &others) : make_label("The other ranks");
    text_printf(text, "%s wait%s %.0f %% of the time for %s", who.text,
                others.count == 1 ? "s" : "", 100 * late->mean,
                name_ranks("rank", &late->ranks).text);
    if (!late->row->awaited_at)
        return;
    AUTO_FREE char *place = printable(late->row->awaited_at);
    text_printf(text, ", %s is mostly at %s",
                late->ranks.count == 1 ? "which" : "the slowest of which", place);
}

static json_t *describe(const struct affected *affected)
{
    int worst = 0;
    for (int cause = 1; cause < COUNTER_THROTTLE; cause++)
        if (affected[cause].largest > affected[worst].largest)
            worst = cause;
    const struct affected *late = &affected[CAUSE_STRAGGLER];
    /* A throttled GPU counts only if nothing else does, since it may just wait for its host. */
    if (!affected[worst].row)
        worst = COUNTER_THROTTLE;
    const struct affected *known = &affected[worst];
    AUTO_TEXT struct text text = {0};
    if (late->row)
        add_stragglers(&text, late);
    if (known->row)
        add_cause(&text, worst, known);
    if (!text.length)
        return json_null();

    /* A cause that explains most of the stragglers' delay says more than the delay. */
    bool explains = known->ranks.count == late->ranks.count;
    FOR_EACH (rank, late->ranks)
        explains &= numbers_has(&known->ranks, *rank);
    double rival = worst == COUNTER_THROTTLE ? 0 : known->largest;
    if (late->largest > (explains ? 2 * known->largest : rival))
        worst = CAUSE_STRAGGLER;
    return json_pack("{ss so so ss}", "cause", bottleneck_causes[worst], "ranks",
                     fields_write(&affected[worst].ranks, number_fields), "share",
                     encode_rounded(affected[worst].mean, 3), "message", text.data);
}

json_t *bottleneck_find(const json_t *usages)
{
    size_t count = json_array_size(usages);
    AUTO_FREE struct usage_rows *nodes = xcalloc(count, sizeof *nodes);
    AUTO_FREE struct looks *offers = xcalloc(count, sizeof *offers);
    json_auto_t *ranks = json_array();
    json_auto_t *gpus = json_array();
    bool is_small = true;
    for (size_t i = 0; i < count; i++) {
        const json_t *usage = json_array_get(usages, i);
        fields_read(&nodes[i], node_usage_fields, usage);
        looks_add(&offers[i], json_object_get(usage, "reference"));
        json_array_extend(ranks, json_object_get(usage, "ranks"));
        json_array_extend(gpus, json_object_get(usage, "gpus"));
        is_small &= nodes[i].world_size <= MOST_RANKS_SHARED;
    }
    struct affected affected[CAUSE_STRAGGLER + 1];
    for (int cause = 0; cause <= CAUSE_STRAGGLER; cause++)
        affected[cause] = find_affected(cause, nodes, count, 0);
    struct affected *late = &affected[CAUSE_STRAGGLER];
    numbers_free(&late->ranks);
    *late = find_affected(CAUSE_STRAGGLER, nodes, count, AS_LATE * late->largest);
    struct looks reference = looks_median(offers, count);
    json_t *found = json_pack("{so so}", "bottleneck", describe(affected), "reference",
                              looks_to_json(&reference));
    FOR_ARRAY (of_cause, affected, COUNT_OF(affected))
        numbers_free(&of_cause->ranks);
    for (size_t i = 0; i < count; i++) {
        fields_free(&nodes[i], node_usage_fields);
        looks_free(&offers[i]);
    }

    if (is_small && json_array_size(ranks) <= MOST_RANKS_SHARED &&
        json_array_size(gpus) <= 2UL * MOST_RANKS_SHARED)
        fields_add(found, json_pack("{sO sO}", "ranks", ranks, "gpus", gpus));
    return found;
}
