#include "launcher/cmd/show_usage.h"

#include "launcher/console/table.h"

#define HOST_COLUMNS 10

/* Either may be NULL. */
struct row {
    const json_t *rank, *gpu;
    size_t position;
};

struct rows {
    struct row *items;
    size_t count;
};

static bool is_on(const json_t *rank, const json_t *gpu)
{
    return field_int(rank, "gpu") == field_int(gpu, "index") &&
           strcmp(field_text(rank, "host"), field_text(gpu, "host")) == 0;
}

/* Each rank with its GPU, and then the GPUs that have no rank. */
static struct rows make_rows(const json_t *usage)
{
    struct rows rows = {0};
    size_t i, j;
    const json_t *rank, *gpu;
    json_array_foreach (json_object_get(usage, "ranks"), i, rank) {
        struct row *row = APPEND(rows.items, rows.count);
        *row = (struct row){.rank = rank, .position = i};
        json_array_foreach (json_object_get(usage, "gpus"), j, gpu)
            row->gpu = is_on(rank, gpu) ? gpu : row->gpu;
    }
    json_array_foreach (json_object_get(usage, "gpus"), j, gpu) {
        bool has_rank = false;
        json_array_foreach (json_object_get(usage, "ranks"), i, rank)
            has_rank |= is_on(rank, gpu);
        size_t position = rows.count;
        if (!has_rank)
            *APPEND(rows.items, rows.count) = (struct row){NULL, gpu, position};
    }
    return rows;
}

size_t show_usage_lines(const json_t *usage)
{
    struct rows rows = make_rows(usage);
    free(rows.items);
    return rows.count ? rows.count + 1 : 0;
}

static int in_order(const void *a, const void *b)
{
    return ((const struct row *)a)->position > ((const struct row *)b)->position ? 1 : -1;
}

static int weight(const struct row *row)
{
    return (2 * (json_array_size(json_object_get(row->rank, "bottlenecks")) > 0)) +
           (field_int(row->rank, "memory_growth") > 0);
}

static int most_notable_first(const void *a, const void *b)
{
    return weight(a) != weight(b) ? weight(b) - weight(a) : in_order(a, b);
}

static void add_memory(struct table *table, const json_t *object, const char *key)
{
    if (object)
        table_add(table, "%s (%s)", show_gibibytes(field_int(object, key)).text,
                  show_gibibytes(field_int(object, "memory_peak")).text);
    else
        table_add(table, "-");
}

static void add_number(struct table *table, json_int_t number)
{
    if (number >= 0)
        table_add(table, "%lld", number);
    else
        table_add(table, "-");
}

enum column { RANK, HOST, GPU, LOAD, GPU_MEMORY, HOST_MEMORY, CHILDREN, COLUMN_COUNT };

static void add_row(struct table *table, const struct row *row)
{
    AUTO_FREE char *host = line_make(field_text(row->rank ? row->rank : row->gpu, "host"));
    host[strcspn(host, ".")] = '\0';
    AUTO_FREE char *short_host = line_cut(host, HOST_COLUMNS, false);
    add_number(table, field_int(row->rank, "rank"));
    table_add(table, "%s", short_host);
    add_number(table, field_int(row->gpu, "index"));
    if (field_int(row->gpu, "load") >= 0)
        table_add(table, "%lld%% (%lld%%)", field_int(row->gpu, "load"),
                  field_int(row->gpu, "load_peak"));
    else
        table_add(table, row->gpu ? "?" : "-");
    add_memory(table, row->gpu, "memory_used");
    add_memory(table, row->rank, "memory");
    table_add(table, "%s",
              row->rank ? show_gibibytes(field_int(row->rank, "children_memory")).text : "-");
}

void show_usage_table(struct text *screen, const json_t *usage, size_t width, size_t lines)
{
    static const char *const heads[] = {
        "RANK", "HOST", "GPU", "LOAD (PEAK)", "GPU GiB (PEAK)", "RAM GiB (PEAK)", "CHILDREN"};
    struct rows rows = make_rows(usage);
    AUTO_FREE struct row *items = rows.items;
    if (!rows.count)
        return;
    size_t shown = rows.count < lines ? rows.count : lines - 2;
    qsort(items, rows.count, sizeof *items, most_notable_first);
    qsort(items, shown, sizeof *items, in_order);
    AUTO_TABLE struct table table = {.columns = COLUMN_COUNT};
    bool wanted[COLUMN_COUNT] = {
        [RANK] = true, [HOST] = field_int(usage, "nodes") > 1, [HOST_MEMORY] = true};
    for (size_t i = 0; i < COLUMN_COUNT; i++)
        table_add(&table, "%s", heads[i]);
    for (size_t i = 0; i < shown; i++) {
        add_row(&table, &items[i]);
        wanted[GPU] = wanted[LOAD] = wanted[GPU_MEMORY] = wanted[GPU] || items[i].gpu;
        wanted[CHILDREN] |= field_int(items[i].rank, "children_memory") > 0;
    }
    for (size_t i = 0; i < COLUMN_COUNT; i++)
        if (!wanted[i])
            table_clear_column(&table, i);
    table_print(screen, &table, width);
    if (shown < rows.count)
        text_printf(screen, "and %zu more, which --json lists\n", rows.count - shown);
}

char *show_usage_forecast(const json_t *usage, bool is_live)
{
    const json_t *first = NULL;
    AUTO_FREE int *numbers = NULL;
    size_t count = 0;
    size_t i;
    const json_t *rank;
    double growth = 0;
    json_array_foreach (json_object_get(usage, "ranks"), i, rank) {
        if (field_int(rank, "memory_growth") <= 0)
            continue;
        *APPEND(numbers, count) = (int)(field_int(rank, "rank") & 0xffffff);
        growth += field_number(rank, "memory_growth");
        if (!first ||
            field_number(rank, "memory_seconds_left") < field_number(first, "memory_seconds_left"))
            first = rank;
    }
    if (!first)
        return NULL;
    AUTO_TEXT struct text ranks = {0};
    text_add_numbers(&ranks, numbers, count);
    AUTO_FREE char *who = line_cut(ranks.data, 20, true);
    struct label rate = show_size((uint64_t)fmin(60 * growth, 1e18));
    struct label limit = show_size((uint64_t)field_int(first, "memory_limit"));
    double left = field_known(first, "memory_seconds_left");
    if (left < 0 || !is_live)
        return xformat("The RAM of rank%s %s was growing by %s a minute, towards the limit of %s.",
                       plural(count), who, rate.text, limit.text);
    return xformat(
        "The RAM of rank%s %s grows by %s a minute, which leaves about %s until the limit of %s.",
        plural(count), who, rate.text, show_span(left).text, limit.text);
}
