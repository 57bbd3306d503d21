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
    enum fate fate = process ? process->fate : FATE_SPARED;
    return json_pack(
        "{si so sb sb so so so so so}", "pid", pid, "user",
        json_text(process ? inquiry_user(process_user(process)).text : NULL), "leftover",
        fate == FATE_LEFTOVER, "orphan", fate == FATE_ORPHAN, "why",
        json_text(fate == FATE_SPARED ? NULL : process->why), "job",
        json_text(process && process->origin == ORIGIN_GPULAUNCH ? process->job : NULL), "command",
        json_text(command), "memory", json_known(bytes), "seconds",
        json_known(process ? (json_int_t)proc_age(&process->proc) : -1));
}

static json_t *processes_on(const struct inquiry *inquiry, const struct gpu *gpu)
{
    json_t *entries = json_array();
    size_t i;
    const json_t *listed;
    json_array_foreach (gpu->processes, i, listed) {
        pid_t pid = (pid_t)json_get_int(listed, "pid");
        const struct process *process = roster_find(&inquiry->roster, pid);
        json_array_append_new(entries,
                              process_entry(process_may_be_listed(process) ? process : NULL, pid,
                                            json_get_int(listed, "bytes")));
    }
    /* Every data loader holds its rank's device files, so not all who do are worth a line. */
    const struct roster *roster = &inquiry->roster;
    bool unexplained = inquiry_unexplained(inquiry, gpu) > 0;
    for (i = 0; !gpu->is_slice && i < roster->count; i++) {
        const struct process *process = &roster->items[i];
        if (!(process_gpus(process) & ~process->listed & gpu_bit(gpu)))
            continue;
        const struct process *parent = roster_find(roster, process->proc.parent);
        bool heads_family = !parent || !(process_gpus(parent) & gpu_bit(gpu));
        if (process->fate != FATE_SPARED || (heads_family && unexplained))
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
                entries, json_pack("{so so sI}", "user", json_text(inquiry_user(r->user).text),
                                   "job", json_text(r->job), "seconds", (json_int_t)r->age));
    return entries;
}

static json_t *gpu_entry(const struct inquiry *inquiry, const struct reservations *reserved,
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
                     json_text(*gpu->uuid ? gpu->uuid : NULL), "name", json_text(gpu->name), "idle",
                     strcmp(state, "idle") == 0, "state", state, "fault",
                     json_text(*gpu->fault ? gpu->fault : NULL), "memory_used",
                     json_known(gpu->memory_used), "memory_total", json_known(gpu->memory_total),
                     "load", json_known(json_get_int(gpu->readings, "load")), "reservations",
                     reservations, "processes", processes_on(inquiry, gpu));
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
        json_array_set_new(command, i, json_text(safe.items[i]));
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
            is_time ? json_integer((json_int_t)earlier(later(0, json_real_value(value)), 1e15))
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

json_t *overview_make(const struct inquiry *inquiry, const struct config *config)
{
    const struct inventory *inventory = &inquiry->inventory;
    AUTO_RESERVATIONS struct reservations reserved = reservations_read(config->env);
    json_t *gpus = json_array();
    for (size_t i = 0; i < inventory->count; i++)
        json_array_append_new(gpus, gpu_entry(inquiry, &reserved, &inventory->gpus[i]));
    return json_pack("{si so so so so}", "schema", 1, "host", json_text(host_name()), "problem",
                     json_text(*inventory->problem ? inventory->problem : NULL), "gpus", gpus,
                     "jobs", job_entries(config));
}
