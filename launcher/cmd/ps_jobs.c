#include "launcher/cmd/ps_jobs.h"

#include "base/host.h"

#define BEHIND "behind earlier jobs"
/* Columns. */
#define WIDE 100 /* from there on, ENDED, a failure's rank and every remark are shown */
#define LEAST_COMMAND 12
#define LEAST_JOBS 3 /* rows, however low the screen is */

static char *describe_need(const struct ticket *ticket, const struct inventory *inventory)
{
    AUTO_GPU_SET struct gpu_set usable = {0};
    for (size_t i = 0; i < inventory->count && i < QUEUE_GPUS; i++)
        if (ticket->usable >> i & 1)
            gpu_set_add(&usable, &inventory->items[i]);
    bool is_list = usable.count && usable.count == ticket->count;
    return gpu_describe_need(is_list ? &usable : NULL, ticket->count,
                             (int64_t)ticket->min_free_mib << 20);
}

/* What holds it back besides its need. */
static json_t *describe_reason(const struct ticket *ticket, const struct queue_standing *standing)
{
    if (ticket->flags & TICKET_SUSPENDED)
        return json_string("suspended");
    if (ticket->flags & TICKET_ABSENT)
        return json_string("held by its other nodes or the driver");
    if (standing->turn == TURN_AT_MOST)
        return json_string(make_label("held by --max-gpus %u", ticket->max_gpus).text);
    if (standing->turn == TURN_SLOW)
        return json_string("behind a long job, so others may pass");
    if (standing->is_behind)
        return json_string(BEHIND);
    if (standing->keeps)
        return json_string("free GPUs are kept for it");
    return json_null();
}

json_t *ps_queue_make(const struct snapshot *snapshot, const struct inventory *inventory)
{
    AUTO_FREE struct queue_standing *standings = queue_decide(&snapshot->tickets, &snapshot->facts);
    json_t *queue = json_array();
    for (size_t i = 0; i < snapshot->tickets.count; i++) {
        const struct ticket *ticket = &snapshot->tickets.items[i];
        AUTO_FREE char *need = describe_need(ticket, inventory);
        double seconds = fmax(0, snapshot->facts.now - ((double)ticket->arrived / 1000));
        json_array_append_new(queue, json_pack("{si ss so sI so so}", "place", (int)i + 1, "job",
                                               make_label("%08x", ticket->job).text, "user",
                                               encode_text(user_name(ticket->user).text), "seconds",
                                               (json_int_t)seconds, "waits_for", encode_text(need),
                                               "reason", describe_reason(ticket, &standings[i])));
    }
    return queue;
}

size_t ps_queue_place(const json_t *queue, const char *job)
{
    for (size_t i = 0; i < json_array_size(queue); i++)
        if (same_text(field_text(json_array_get(queue, i), "job"), job))
            return i + 1;
    return 0;
}

struct selection ps_jobs_order(const struct selection *jobs, const json_t *queue,
                               struct records *records)
{
    struct selection ordered = {0};
    FOR_EACH (job, *jobs)
        if (record_is_live(*job) && !ps_queue_place(queue, (*job)->id))
            selection_add(&ordered, *job);
    size_t i;
    json_t *waiter;
    json_array_foreach (queue, i, waiter) {
        struct record *job = selection_get(jobs, field_text(waiter, "job"));
        if (job && record_is_live(job))
            selection_add(&ordered, job);
    }
    json_array_foreach (queue, i, waiter) {
        const char *id = field_text(waiter, "job");
        if (!records || selection_get(&records->all, id))
            continue;
        struct record other = {.id = xstrdup(id),
                               .name = xformat("(%s)", field_text(waiter, "user")),
                               .waits_for = xstrdup(field_text(waiter, "waits_for")),
                               .host = xstrdup(host_name()),
                               .created =
                                   clock_read(CLOCK_REALTIME) - field_number(waiter, "seconds"),
                               .state = JOB_QUEUED,
                               .steps_per_second = -1};
        selection_add(&ordered, records_keep(records, &other));
    }
    FOR_EACH (job, *jobs)
        if (!record_is_live(*job))
            selection_add(&ordered, *job);
    return ordered;
}

/* Its last cell stays empty until the room for it is known. */
static void add_job(struct table *table, const struct record *job, size_t place, size_t width)
{
    double now = clock_read(CLOCK_REALTIME);
    double end = fmax(job->ended, job->last_seen);
    bool is_here = same_text(job->host, host_name());
    AUTO_TEXT struct text where = {0};
    text_add_list(&where, NULL, &job->gpus);
    if (job->hosts.count > 1)
        text_printf(&where, "%zu hosts", job->hosts.count);
    else if (job->hosts.count || !is_here)
        text_item(&where, " ", "on %s", job->hosts.count ? *job->hosts.items : job->host);
    AUTO_FREE char *gpus = line_cut(text_or(where.data, "-"), width / 7, is_here);
    AUTO_FREE char *name = line_cut(text_or(job->name, "-"), MAX(LEAST_COMMAND, width / 6), false);
    table_add(table, "%s", job->id);
    table_add(table, "%s", name);
    if (job->state == JOB_RUNNING && job->stalled_since > 0)
        table_add(table, "stalled %s", show_span(now - job->stalled_since).text);
    else
        table_add(table, place ? "%s #%zu" : "%s", job_state_names[job->state], place);
    table_add(table, "%s", gpus);
    table_add(table, "%s",
              show_span((end > 0 ? end : now) - fmax(job->created, job->started)).text);
    table_add_if(table, end > 0 && width >= WIDE, "%s ago", show_span(now - end).text);
    table_add_if(table, job->steps_per_second >= 0 && job->last_seen == 0, "%s",
                 show_speed(job->steps_per_second).text);
    table_add_same(table, 1, "");
}

/* What matters most comes first, since the end may be cut. */
static char *make_remark(const struct record *job, const json_t *queue, size_t width)
{
    struct text remark = {0};
    const char *reason =
        field_text(json_array_get(queue, ps_queue_place(queue, job->id) - 1), "reason");
    if (*reason && !same_text(reason, BEHIND)) /* its place shows that */
        text_printf(&remark, "%s", reason);
    if (record_is_live(job) && *job->waits_for)
        text_item(&remark, "; ", "waits for %s", job->waits_for);
    const struct cause *cause = job->cause;
    if (cause && job->state != JOB_STOPPED) {
        if (cause->rank >= 0 && width >= WIDE)
            text_printf(&remark, "rank %d: ", cause->rank);
        text_printf(&remark, "%s", cause->summary);
    }
    if (job->attempts > 1)
        text_item(&remark, "; ", "%d restart%s", job->attempts - 1,
                  plural((size_t)job->attempts - 1));
    FOR_EACH (process, job->cut_off)
        text_item(&remark, "; ", "cut off: %.40s", process->command);
    return text_take(&remark);
}

/* The remark gets up to two thirds of the room. */
static char *make_last_cell(const struct differences *commands, size_t row, const char *remark,
                            size_t room)
{
    if (!*remark)
        return differences_fit(commands, row, room);
    size_t wanted = strlen(remark) + strlen(" ()");
    AUTO_FREE char *command =
        differences_fit(commands, row, MAX(room / 3, room - MIN(room, wanted)));
    AUTO_FREE char *fitting = line_cut(remark, room - line_columns(command) - strlen(" ()"), true);
    return xformat("%s%s(%s)", command, *command ? " " : "", fitting);
}

void ps_jobs_print(struct text *text, struct selection jobs, const json_t *queue,
                   struct screen room)
{
    size_t all = jobs.count;
    if (all >= room.lines)
        jobs.count = MIN(all, MAX(room.lines, LEAST_JOBS + 2) - 2);
    AUTO_TABLE struct table table =
        table_with_titles("JOB|NAME|STATE|GPUS|TIME|ENDED|STEP/S|COMMAND");
    AUTO_DIFFERENCES struct differences commands = {0};
    FOR_EACH (job, jobs) {
        differences_add_command(&commands, &(*job)->command);
        add_job(&table, *job, ps_queue_place(queue, (*job)->id), room.columns);
    }
    size_t columns = table_room(&table, room.columns);
    AUTO_FREE char *above = NULL;
    for (size_t i = 0; i < jobs.count; i++) {
        const struct record *job = jobs.items[i];
        AUTO_FREE char *remark = make_remark(job, queue, room.columns);
        /* The jobs of a sweep wait for the same, which a narrow screen says once. */
        bool is_repeated = room.columns < WIDE && job->state == JOB_QUEUED && job->command.count &&
                           same_text(remark, above);
        set_text(&above, remark);
        if (is_repeated)
            *remark = '\0';
        char **cell = &table.cells.items[((i + 2) * table.columns) - 1];
        free(*cell);
        *cell = make_last_cell(&commands, i, remark, columns);
    }
    table_print(text, &table, room.columns);
    if (jobs.count < all)
        text_printf(text, "and %zu more, which --all lists\n", all - jobs.count);
}
