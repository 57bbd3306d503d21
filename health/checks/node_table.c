#include "health/checks/node_table.h"

#include "base/host.h"
#include "health/checks/siblings.h"

#define ROWS_SHOWN 32 /* the first nodes, and as many again of those that are behind */

enum { GPUS, BUSBW, PORTS, RATE, TFLOPS, COLUMNS };

static const struct {
    const char *title;
    int decimals;
    double least; /* of the median of the nodes of its model */
} columns[COLUMNS] = {
    [GPUS] = {"GPUs", 0, 1},        [BUSBW] = {"own busbw GB/s", 1, 0.8},
    [PORTS] = {"RDMA ports", 0, 1}, [RATE] = {"their Gb/s", 0, 1},
    [TFLOPS] = {"TFLOPS", 0, 0.8},
};

json_t *node_table_row(const struct node_readings *node)
{
    const char *model = "";
    size_t cards = 0;
    FOR_EACH (gpu, *node->inventory) {
        if (!*gpu->fault && !gpu->is_slice) {
            model = gpu->name;
            cards++;
        }
    }
    uint64_t tested = 0;
    FOR_EACH (gpu, *node->tested)
        tested |= gpu_device_bit(*gpu);
    size_t gpus = node->is_whole ? cards : node->tested->count;
    double tflops = field_number(node->summary, "tflops");
    const double values[COLUMNS] = {(double)gpus, node->busbw, node->ports.count, node->ports.rate,
                                    tflops > 0 ? tflops : -1};
    /* What else must be the same. A user may choose any number of GPUs, other GPUs have other links
     * between them, and a container with a part of the GPUs has a part of the ports. */
    const struct label also[COLUMNS] = {
        [GPUS] = make_label("%zu", node->is_whole ? 0 : gpus + 1),
        [BUSBW] = make_label("%jx %lld", (uintmax_t)tested, field_int(node->summary, "bytes")),
        [PORTS] = make_label("%zu", cards),
        [RATE] = make_label("%zu", cards)};
    json_t *figures = json_array();
    for (int i = 0; i < COLUMNS; i++) {
        AUTO_FREE char *kind = xformat("%s/%s/%s", node->machine, model, also[i].text);
        json_array_append_new(figures,
                              json_pack("{so sf}", "kind", encode_text(kind), "value", values[i]));
    }
    return json_pack("{so so so}", "host", encode_text(host_name()), "model", encode_text(model),
                     "figures", figures);
}

static struct label show_cell(const struct sibling *cell, int decimals)
{
    if (cell->is_behind)
        return make_label("%.*f < %.*f", decimals, cell->value, decimals, cell->usual);
    return cell->value < 0 ? (struct label){"-"} : make_label("%.*f", decimals, cell->value);
}

struct node_table node_table_make(const json_t *rows)
{
    size_t count = json_array_size(rows);
    struct node_table table = {0};
    AUTO_FREE struct text *lines = xcalloc(count + 1, sizeof *lines);
    AUTO_FREE struct sibling *cells = xcalloc(count + 1, sizeof *cells);
    AUTO_FREE bool *is_behind = xcalloc(count + 1, sizeof *is_behind);
    int width = sizeof "host" - 1;
    for (size_t node = 0; node < count; node++)
        width = MAX(width, (int)strnlen(field_text(json_array_get(rows, node), "host"), 64));
    text_printf(&lines[count], "node  %-*s", width, "host");
    for (size_t node = 0; node < count; node++)
        text_printf(&lines[node], "%4zu  %-*.64s", node, width,
                    field_text(json_array_get(rows, node), "host"));
    for (size_t i = 0; i < COLUMNS; i++) {
        bool is_shown = false;
        for (size_t node = 0; node < count; node++) {
            const json_t *figure =
                json_array_get(json_object_get(json_array_get(rows, node), "figures"), i);
            cells[node] = (struct sibling){
                .kind = make_label("%x", text_checksum(field_text(figure, "kind"))),
                .value = figure ? field_number(figure, "value") : -1};
            is_shown |= cells[node].value > 0;
        }
        table.any_slow |= siblings_judge(cells, count, columns[i].least) && i == BUSBW;
        if (!is_shown)
            continue;
        width = (int)strlen(columns[i].title);
        FOR_ARRAY (cell, cells, count)
            width = MAX(width, (int)strlen(show_cell(cell, columns[i].decimals).text));
        text_printf(&lines[count], "  %*s", width, columns[i].title);
        for (size_t node = 0; node < count; node++) {
            is_behind[node] |= cells[node].is_behind;
            text_printf(&lines[node], "  %*s", width,
                        show_cell(&cells[node], columns[i].decimals).text);
        }
    }
    strv_take(&table.lines, text_take(&lines[count]));
    for (size_t node = 0; node < count; node++) {
        text_printf(&lines[node], "  %.64s", field_text(json_array_get(rows, node), "model"));
        strv_take(&table.lines, text_take(&lines[node]));
        if (is_behind[node])
            numbers_add(&table.behind, (int)node);
    }
    return table;
}

void node_table_free(struct node_table *table)
{
    strv_free(&table->lines);
    numbers_free(&table->behind);
}

json_t *node_table_reduce(const json_t *rows)
{
    AUTO_NODE_TABLE struct node_table table = node_table_make(rows);
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "%sweaker than other nodes of the same model",
                table.behind.count ? "" : "no node is ");
    if (table.behind.count) {
        text_printf(&text, ": ");
        text_add_list(&text, "node", &table.behind);
    }
    size_t left_out = 0;
    size_t behind = 0;
    for (size_t i = 0; i < table.lines.count; i++) {
        bool is_behind = numbers_has(&table.behind, (int)i - 1);
        behind += is_behind;
        if (i <= ROWS_SHOWN || (is_behind && behind <= ROWS_SHOWN))
            text_printf(&text, "\n%s", table.lines.items[i]);
        else
            left_out++;
    }
    if (left_out)
        text_printf(&text, "\nand %zu more", left_out);
    if (behind)
        text_printf(&text, "\n" NODE_TABLE_LEGEND);
    return json_pack("{so sb sb}", "text", encode_text(text.data), "any_behind", behind > 0,
                     "any_slow", table.any_slow);
}
