#include "launcher/cmd/ps_data.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/secret.h"
#include "launcher/gpus/reservation.h"
#include "launcher/records/record.h"

#include <stdlib.h>
#include <string.h>

#define RECENT_JOBS 10

/* `process` is NULL for a pid of NVML's that is no holder of a GPU here. */
static json_t *process_entry(const struct process *process, pid_t pid, json_int_t bytes)
{
    AUTO_FREE char *command = process ? process_command(process) : NULL;
    enum process_kind kind = process ? process->kind : PROCESS_NORMAL;
    return json_pack(
        "{si so sb sb so so so so so}", "pid", pid, "user",
        encode_text(process ? gpu_usage_user(process_user(process)).text : NULL), "leftover",
        kind == PROCESS_LEFTOVER, "orphan", kind == PROCESS_ORPHAN, "why",
        encode_text(kind == PROCESS_NORMAL ? NULL : process->why), "job",
        encode_text(process && process->origin == ORIGIN_GPULAUNCH ? process->job : NULL),
        "command", encode_text(command), "memory", encode_known(bytes), "seconds",
        encode_known(process ? (json_int_t)proc_age(&process->proc) : -1));
}

static json_t *processes_on(const struct gpu_usage *gpu_usage, const struct gpu *gpu)
{
    json_t *entries = json_array();
    size_t i;
    const json_t *listed;
    json_array_foreach (gpu->processes, i, listed) {
        pid_t pid = (pid_t)field_int(listed, "pid");
        const struct process *process = process_table_find(&gpu_usage->table, pid);
        json_array_append_new(entries,
                              process_entry(process_may_be_listed(process) ? process : NULL, pid,
                                            field_int(listed, "bytes")));
    }
    /* Every data loader holds its rank's device files, so not all who do are worth a line. */
    const struct process_table *table = &gpu_usage->table;
    bool unexplained = gpu_usage_unexplained(gpu_usage, gpu) > 0;
    for (i = 0; !gpu->is_slice && i < table->count; i++) {
        const struct process *process = &table->items[i];
        if (!(process_gpus(process) & ~process->listed & gpu_bit(gpu)))
            continue;
        const struct process *parent = process_table_find(table, process->proc.parent);
        bool heads_family = !parent || !(process_gpus(parent) & gpu_bit(gpu));
        if (process->kind != PROCESS_NORMAL || (heads_family && unexplained))
            json_array_append_new(entries, process_entry(process, process->proc.pid, -1));
    }
    return entries;
}

static json_t *reservations_on(const struct reservations *reserved, const struct gpu *gpu)
{
    json_t *entries = json_array();
    for (const struct reservation *r = reserved->items; r < reserved->items + reserved->count; r++)
        if (*r->job && strcmp(r->uuid, gpu->uuid) == 0)
            json_array_append_new(
                entries, json_pack("{so so sI}", "user", encode_text(gpu_usage_user(r->user).text),
                                   "job", encode_text(r->job), "seconds", (json_int_t)r->age));
    return entries;
}

static json_t *gpu_entry(const struct gpu_usage *gpu_usage, const struct reservations *reserved,
                         const struct gpu *gpu)
{
    json_t *reservations = reservations_on(reserved, gpu);
    const char *state = "idle";
    if (*gpu->fault || (!gpu->processes && gpu->memory_used < 0))
        state = "unknown";
    else if (gpu_is_busy(gpu))
        state = "busy";
    else if (json_array_size(reservations))
        state = "reserved";
    return json_pack("{si so so sb ss so so so so so so}", "index", gpu->index, "uuid",
                     encode_text(*gpu->uuid ? gpu->uuid : NULL), "name", encode_text(gpu->name),
                     "idle", strcmp(state, "idle") == 0, "state", state, "fault",
                     encode_text(*gpu->fault ? gpu->fault : NULL), "memory_used",
                     encode_known(gpu->memory_used), "memory_total",
                     encode_known(gpu->memory_total), "load",
                     encode_known(field_int(gpu->readings, "load")), "reservations", reservations,
                     "processes", processes_on(gpu_usage, gpu));
}

/* For the records of earlier releases, which hid fewer. */
static void hide_secrets(json_t *entry)
{
    json_t *command = json_object_get(entry, "command");
    AUTO_STRV struct strv words = {0};
    for (size_t i = 0; i < json_array_size(command); i++)
        strv_add(&words, json_is_string(json_array_get(command, i))
                             ? json_string_value(json_array_get(command, i))
                             : "");
    AUTO_STRV struct strv safe = secret_hide_in_words(words.items);
    for (size_t i = 0; i < safe.count; i++)
        json_array_set_new(command, i, encode_text(safe.items[i]));
}

static json_t *job_entry(const json_t *record)
{
    static const char *const fields[] = {
        "id",        "name",      "state",  "gpus",       "exit_code", "cause",
        "command",   "folder",    "host",   "created",    "started",   "ended",
        "last_seen", "waits_for", "output", "log_folder", "cut_off"};
    json_t *entry = json_object();
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        json_t *value = json_object_get(record, fields[i]);
        bool is_time = json_is_real(value);
        json_object_set_new(
            entry, fields[i],
            is_time ? json_integer((json_int_t)fmin(fmax(0, json_real_value(value)), 1e15))
                    : (value ? json_incref(value) : json_null()));
    }
    hide_secrets(entry);
    return entry;
}

static json_t *job_entries(const struct config *config)
{
    json_auto_t *records = records_read(config->env, config->sharing.all ? SIZE_MAX : RECENT_JOBS);
    json_t *entries = json_array();
    for (int live = 1; live >= 0; live--)
        for (size_t i = 0; i < json_array_size(records); i++)
            if (record_is_live(json_array_get(records, i)) == live)
                json_array_append_new(entries, job_entry(json_array_get(records, i)));
    return entries;
}

json_t *overview_make(const struct gpu_usage *gpu_usage, const struct config *config)
{
    const struct inventory *inventory = &gpu_usage->inventory;
    AUTO_RESERVATIONS struct reservations reserved = reservations_read(config->env);
    json_t *gpus = json_array();
    for (size_t i = 0; i < inventory->count; i++)
        json_array_append_new(gpus, gpu_entry(gpu_usage, &reserved, &inventory->gpus[i]));
    return json_pack("{si so so so so}", "schema", 1, "host", encode_text(host_name()), "problem",
                     encode_text(*inventory->problem ? inventory->problem : NULL), "gpus", gpus,
                     "jobs", job_entries(config));
}
