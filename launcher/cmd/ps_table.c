/* The screen of launcher/cmd/ps_data.h. It reads only the document, so the two cannot differ. */
#include "base/clock.h"
#include "base/file.h"
#include "launcher/cmd/ps_data.h"
#include "launcher/console/table.h"

#include <string.h>

#define PROCESSES_SHOWN 3 /* for each GPU, beside those that are marked */

static void add_cells(struct table *table, const char *words)
{
    AUTO_STRV struct strv cells = strv_split(words, " ");
    for (size_t i = 0; i < cells.count; i++)
        table_add(table, "%s", cells.items[i]);
}

static struct label gibibytes(const json_t *object, const char *key)
{
    struct label label = {"?"};
    if (field_int(object, key) >= 0)
        snprintf(label.text, sizeof label.text, "%.1f",
                 (double)field_int(object, key) / (double)(1 << 30));
    return label;
}

static struct label span(double seconds)
{
    struct label label = show_duration(fmax(1, fmin(seconds, 1e9)));
    if (seconds >= 2 * 86400)
        snprintf(label.text, sizeof label.text, "%.0f days", seconds / 86400);
    return label;
}

/* Only a GPU's first line has its own cells. */
static void begin_line(struct table *table, const json_t *gpu, size_t line)
{
    if (line) {
        for (int i = 0; i < 4; i++)
            table_add(table, "%s", "");
        return;
    }
    const char *uuid = field_text(gpu, "uuid");
    table_add(table, "%lld%s%.*s", field_int(gpu, "index"), starts_with(uuid, "MIG-") ? " " : "",
              starts_with(uuid, "MIG-") ? 12 : 0, uuid);
    table_add(table, "%s", field_text(gpu, "state"));
    table_add(table, "%s/%s", gibibytes(gpu, "memory_used").text,
              gibibytes(gpu, "memory_total").text);
    if (field_int(gpu, "load") < 0)
        table_add(table, "?");
    else
        table_add(table, "%lld%%", field_int(gpu, "load"));
}

static const char *mark_of(const json_t *process)
{
    if (field_bool(process, "leftover"))
        return "LEFTOVER ";
    return field_bool(process, "orphan") ? "ORPHAN " : "";
}

static void add_process(struct table *table, const json_t *process)
{
    const char *command = field_text(process, "command");
    AUTO_FREE char *program = xstrndup(command, *command == '/' ? strcspn(command, " ") : 0);
    bool is_here = field_int(process, "seconds") >= 0;
    table_add(table, "%s", is_here ? field_text(process, "user") : "?");
    table_add(table, "%lld", field_int(process, "pid"));
    table_add(table, "%s", is_here ? span(field_number(process, "seconds")).text : "?");
    table_add(table, "%s%s", mark_of(process),
              is_here ? command + (path_name(program) - program)
                      : "(gone, or outside this container)");
}

static void add_remark(struct table *table, const char *remark)
{
    for (int i = 0; i < 3; i++)
        table_add(table, "%s", "");
    table_add(table, "%s", remark);
}

static bool shows_job(const json_t *processes, const char *job)
{
    for (size_t i = 0; i < json_array_size(processes); i++)
        if (strcmp(field_text(json_array_get(processes, i), "job"), job) == 0)
            return true;
    return false;
}

/* Returns whether there is anything for `clean` to look at. */
static bool add_gpu(struct table *table, const json_t *gpu)
{
    const json_t *processes = json_object_get(gpu, "processes");
    bool marked = false;
    size_t lines = 0;
    size_t i;
    const json_t *entry;
    json_array_foreach (processes, i, entry) {
        marked |= *mark_of(entry) != '\0';
        if (i < PROCESSES_SHOWN || (*mark_of(entry) && lines < 2UL * PROCESSES_SHOWN)) {
            begin_line(table, gpu, lines++);
            add_process(table, entry);
        }
    }
    if (lines < json_array_size(processes)) {
        AUTO_FREE char *more = xformat("and %zu more", json_array_size(processes) - lines);
        begin_line(table, gpu, lines++);
        add_remark(table, more);
    }
    json_array_foreach (json_object_get(gpu, "reservations"), i, entry) {
        if (shows_job(processes, field_text(entry, "job")))
            continue;
        begin_line(table, gpu, lines++);
        table_add(table, "%s", field_text(entry, "user"));
        table_add(table, "%s", "");
        table_add(table, "%s", span(field_number(entry, "seconds")).text);
        table_add(table, "(reserved for job %s)", field_text(entry, "job"));
    }
    bool unlisted = !lines && strcmp(field_text(gpu, "state"), "busy") == 0;
    if (!lines) {
        begin_line(table, gpu, 0);
        add_remark(table, unlisted ? "(no process can be seen)" : field_text(gpu, "fault"));
    }
    return marked || unlisted;
}

static void add_state(struct table *table, const json_t *job)
{
    const json_t *cause = json_object_get(job, "cause");
    const char *state = field_text(job, "state");
    if (strcmp(state, "failed") != 0)
        table_add(table, "%.20s", state);
    else if (field_int(cause, "rank") >= 0)
        table_add(table, "exit %lld (rank %lld, %.12s)", field_int(job, "exit_code"),
                  field_int(cause, "rank"), field_text(cause, "kind"));
    else
        table_add(table, "exit %lld (%.12s)", field_int(job, "exit_code"),
                  strcmp(field_text(cause, "kind"), "check") ? field_text(cause, "kind")
                                                             : "not started");
}

static void add_job(struct table *table, const json_t *job, const char *host)
{
    double now = clock_read(CLOCK_REALTIME);
    double end = fmax(field_number(job, "ended"), field_number(job, "last_seen"));
    double start = fmax(field_number(job, "created"), field_number(job, "started"));
    const json_t *gpus = json_object_get(job, "gpus");
    AUTO_FREE int *numbers = xcalloc(json_array_size(gpus), sizeof *numbers);
    AUTO_TEXT struct text place = {0};
    AUTO_STRV struct strv words = {0};
    size_t i;
    const json_t *item;
    json_array_foreach (gpus, i, item)
        numbers[i] = (int)(json_integer_value(item) & 0xffff);
    text_add_numbers(&place, numbers, json_array_size(gpus));
    if (strcmp(field_text(job, "host"), host) != 0)
        text_item(&place, " ", "on %.40s", field_text(job, "host"));
    json_array_foreach (json_object_get(job, "command"), i, item)
        if (json_is_string(item))
            strv_add(&words, json_string_value(item));
    AUTO_FREE char *command = strv_command(&words);
    const char *need = end > 0 ? "" : field_text(job, "waits_for");
    table_add(table, "%s", field_text(job, "id"));
    table_add(table, "%s", *field_text(job, "name") ? field_text(job, "name") : "-");
    add_state(table, job);
    table_add(table, "%s", place.length ? place.data : "-");
    table_add(table, "%s", span((end > 0 ? end : now) - start).text);
    table_add(table, "%s%s", end > 0 ? span(now - end).text : "-", end > 0 ? " ago" : "");
    const json_t *cut_off = json_object_get(job, "cut_off");
    AUTO_TEXT struct text remark = {0};
    if (*need)
        text_printf(&remark, "(waits for %s) ", need);
    if (json_array_size(cut_off))
        text_printf(&remark, "(cut off: %.40s", field_text(json_array_get(cut_off, 0), "command"));
    if (json_array_size(cut_off) > 1)
        text_printf(&remark, ", and %zu more", json_array_size(cut_off) - 1);
    table_add(table, "%s%s%s", text_get(&remark), json_array_size(cut_off) ? ") " : "", command);
}

char *overview_screen(const json_t *overview, size_t width)
{
    struct text text = {0};
    AUTO_TABLE struct table gpus = {.columns = 8};
    AUTO_TABLE struct table jobs = {.columns = 7};
    add_cells(&gpus, "GPU STATE GiB LOAD USER PID FOR COMMAND");
    add_cells(&jobs, "JOB NAME STATE GPUS TIME ENDED COMMAND");
    bool needs_cleaning = false;
    size_t i;
    const json_t *entry;
    json_array_foreach (json_object_get(overview, "gpus"), i, entry)
        needs_cleaning |= add_gpu(&gpus, entry);
    json_array_foreach (json_object_get(overview, "jobs"), i, entry)
        add_job(&jobs, entry, field_text(overview, "host"));
    const char *problem = field_text(overview, "problem");
    if (gpus.cells.count > gpus.columns)
        table_print(&text, &gpus, width);
    else
        text_printf(&text, "No GPUs%s%s\n", *problem ? ": " : ".", problem);
    if (needs_cleaning)
        text_printf(&text, "gpulaunch clean says what is left on the GPUs, and why.\n");
    text_printf(&text, "\n");
    if (jobs.cells.count > jobs.columns)
        table_print(&text, &jobs, width);
    else
        text_printf(&text, "You have no recorded jobs.\n");
    return text_take(&text);
}
