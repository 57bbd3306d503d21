#include "launcher/cmd/ps_queue.h"

#include "launcher/cmd/gpu_usage.h"
#include "launcher/console/table.h"

#define ROWS_SHOWN 10

static char *describe_need(const struct ticket *ticket, const struct inventory *inventory)
{
    AUTO_GPU_SET struct gpu_set usable = {0};
    struct text text = {0};
    for (size_t i = 0; i < inventory->count && i < QUEUE_GPUS; i++)
        if (ticket->usable >> i & 1)
            gpu_set_add(&usable, &inventory->gpus[i]);
    if (usable.count && usable.count == ticket->count)
        gpu_set_describe(&text, &usable);
    else
        text_printf(&text, "%u %sGPU%s", ticket->count, ticket->min_free_mib ? "" : "idle ",
                    plural(ticket->count));
    if (ticket->min_free_mib)
        text_printf(&text, " with %s free", show_size((uint64_t)ticket->min_free_mib << 20).text);
    return text_take(&text);
}

static char *describe_reason(const struct ticket *ticket, const struct queue_standing *standing)
{
    if (ticket->flags & TICKET_SUSPENDED)
        return xstrdup("suspended");
    if (ticket->flags & TICKET_ABSENT)
        return xstrdup("held by its other nodes or the driver");
    if (standing->turn == TURN_AT_MOST)
        return xformat("held by --max-gpus %u", ticket->max_gpus);
    if (standing->turn == TURN_SLOW)
        return xstrdup("behind a long job, so others may pass");
    if (standing->is_behind)
        return xstrdup("behind earlier jobs");
    return xstrdup(standing->keeps ? "free GPUs are kept for it" : "");
}

struct ps_queue ps_queue_make(const struct snapshot *snapshot, const struct inventory *inventory)
{
    AUTO_FREE struct queue_standing *standings = queue_decide(&snapshot->tickets, &snapshot->facts);
    struct ps_queue queue = {0};
    for (size_t i = 0; i < snapshot->tickets.count; i++) {
        const struct ticket *ticket = &snapshot->tickets.items[i];
        struct ps_waiter *waiter = APPEND(queue.items, queue.count);
        *waiter = (struct ps_waiter){
            .user = ticket->user,
            .seconds = fmax(0, snapshot->facts.now - ((double)ticket->arrived / 1000)),
            .need = describe_need(ticket, inventory),
            .reason = describe_reason(ticket, &standings[i])};
        snprintf(waiter->job.text, sizeof waiter->job.text, "%08x", ticket->job);
    }
    return queue;
}

size_t ps_queue_place(const struct ps_queue *queue, const char *job)
{
    for (size_t i = 0; i < queue->count; i++)
        if (strcmp(queue->items[i].job.text, job) == 0)
            return i + 1;
    return 0;
}

void ps_queue_print(struct text *text, const struct ps_queue *queue, size_t width)
{
    static const char *const heads[] = {"PLACE", "JOB", "USER", "FOR", "WAITS FOR"};
    AUTO_TABLE struct table table = {.columns = COUNT_OF(heads)};
    bool others_wait = false;
    for (size_t i = 0; i < queue->count; i++)
        others_wait |= queue->items[i].user != geteuid();
    if (!others_wait)
        return;
    for (size_t i = 0; i < COUNT_OF(heads); i++)
        table_add(&table, "%s", heads[i]);
    for (size_t i = 0; i < queue->count && i < ROWS_SHOWN; i++) {
        const struct ps_waiter *waiter = &queue->items[i];
        table_add(&table, "%zu", i + 1);
        table_add(&table, "%s", waiter->job.text);
        table_add(&table, "%s", gpu_usage_user(waiter->user).text);
        table_add(&table, "%s", show_span(waiter->seconds).text);
        table_add(&table, "%s%s%s", waiter->need, *waiter->reason ? "; " : "", waiter->reason);
    }
    table_print(text, &table, width);
    if (queue->count > ROWS_SHOWN)
        text_printf(text, "and %zu more, which --json lists\n", queue->count - ROWS_SHOWN);
    text_printf(text, "\n");
}

json_t *ps_queue_to_json(const struct ps_queue *queue)
{
    json_t *list = json_array();
    for (size_t i = 0; i < queue->count; i++) {
        const struct ps_waiter *waiter = &queue->items[i];
        json_array_append_new(
            list, json_pack("{si ss so sI so so}", "place", (int)i + 1, "job", waiter->job.text,
                            "user", encode_text(gpu_usage_user(waiter->user).text), "seconds",
                            (json_int_t)waiter->seconds, "waits_for", encode_text(waiter->need),
                            "reason", encode_text(*waiter->reason ? waiter->reason : NULL)));
    }
    return list;
}

void ps_queue_free(struct ps_queue *queue)
{
    for (size_t i = 0; i < queue->count; i++) {
        free(queue->items[i].need);
        free(queue->items[i].reason);
    }
    free(queue->items);
}
