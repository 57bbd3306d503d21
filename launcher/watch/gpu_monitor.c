#include "launcher/watch/gpu_monitor.h"

#include "base/host.h"
#include "health/gpus/device_files.h"

#define LONGEST_XIDS 2000   /* bytes */
#define MOST_LINK_ERRORS 32 /* so that noisy counters of every port and GPU leave room */
/* Seconds from the helper's start to its next, if someone killed it, and if it crashed. */
#define RESTART_AFTER_KILL 1
#define RESTART_AFTER_CRASH 60

#define USE(member) FIELD(watched_gpu, member)
static const struct field use_fields[] = {
    USE(load), USE(memory_used), USE(memory_total), USE(slowdown), {0}};

static void start_helper(struct gpu_monitor *monitor)
{
    struct helper_spec spec = {.name = "monitor", .scope = SCOPE_ATTEMPT, .env = monitor->env};
    const struct gpu_set *used = &monitor->plan->allocation->used;
    monitor->started_at = loop_now();
    helper_start(&monitor->helper, &spec, &(struct error){0});
    helper_send(&monitor->helper,
                json_pack("{so so so}", "uuids", gpu_set_uuids(used), "indices",
                          gpu_set_indices(used), "others", gpu_set_uuids(&monitor->others)));
}

void gpu_monitor_start(struct gpu_monitor *monitor, const struct inventory *inventory)
{
    const struct allocation *allocation = monitor->plan->allocation;
    FOR_EACH (gpu, allocation->used)
        APPEND(monitor->items, monitor->count)->gpu = *gpu;
    monitor->link_errors = json_object();
    FOR_EACH (gpu, *inventory) {
        bool own = gpu->is_slice || *gpu->fault || !env_get(monitor->env, "CUDA_VISIBLE_DEVICES");
        FOR_EACH (visible, allocation->visible)
            own |= (*visible)->index == gpu->index;
        if (!own)
            gpu_set_add(&monitor->others, gpu);
    }
    if (monitor->count)
        start_helper(monitor);
}

/* NULL if it still has the job's value, as far as /proc shows. */
static char *describe_changed_variable(const struct gpu_monitor *monitor, const struct proc *proc)
{
    AUTO_STRV struct strv env = proc_environment(proc);
    const char *given = env_get(monitor->env, "CUDA_VISIBLE_DEVICES");
    const char *own = env_get(env.items, "CUDA_VISIBLE_DEVICES");
    if (!env_get(env.items, "GPULAUNCH_JOB_ID") || same_text(own, given))
        return NULL;
    return xformat("what started it has changed CUDA_VISIBLE_DEVICES='%s' to '%.100s'; DeepSpeed "
                   "does that if it is given --num_gpus, --num_nodes or --include, so leave those "
                   "out",
                   given, own ? own : "(unset)");
}

static void warn_of_other_gpu(struct gpu_monitor *monitor, const struct gpu *gpu,
                              const struct proc *proc)
{
    AUTO_TEXT struct text text = {0};
    AUTO_FREE char *reason = describe_changed_variable(monitor, proc);
    proc_describe(&text, proc->pid, false);
    text_printf(&text, " has taken %s, but the job has only ", gpu_label(gpu).text);
    gpu_set_describe(&text, &monitor->plan->allocation->visible);
    say_warning("%s\n%s", text.data,
                text_or(reason, "its script probably sets CUDA_VISIBLE_DEVICES; remove that line"));
    monitor->others.count = 0;
}

void gpu_monitor_review_mappings(struct gpu_monitor *monitor, const struct proc *holder)
{
    AUTO_FREE char *reason = NULL;
    if (!monitor->others.count || !(reason = describe_changed_variable(monitor, holder)))
        return;
    uint64_t mapped = gpu_files_read(holder, true).mapped;
    FOR_EACH (gpu, monitor->others)
        if (mapped & gpu_device_bit(*gpu))
            warn_of_other_gpu(monitor, *gpu, holder);
}

static void note_xid(struct gpu_monitor *monitor, struct watched_gpu *watched, json_int_t xid)
{
    const struct known_xid *known = known_xid_find(xid);
    watched->finding = text_or(watched->finding, known->finding);
    monitor->has_gpu_fault |= !known->spares_gpu;
    AUTO_STRV struct strv in_force = strv_copy(monitor->env);
    AUTO_FREE char *advice = advice_fill(known->advice, &in_force);
    AUTO_TEXT struct text line = {0};
    if (monitor->plan->membership.nodes > 1)
        text_printf(&line, "%s: ", host_name());
    text_printf(&line, "%s reported Xid %lld: %s", gpu_label(watched->gpu).text, xid, advice);
    if (monitor->xids.length < LONGEST_XIDS && !strstr(text_get(&monitor->xids), line.data)) {
        text_printf(&monitor->xids, "\n%s", line.data);
        say_warning("%s", line.data);
    }
}

/* Notes which ranks use a GPU, and warns if several have memory on one. */
static void note_processes(struct gpu_monitor *monitor, const struct watched_gpu *watched)
{
    int position = (int)(watched - monitor->items);
    AUTO_NUMBERS struct numbers guests = {0};
    size_t present = 0;
    FOR_EACH (rank, *monitor->ranks) {
        bool is_present = false;
        FOR_EACH (process, watched->listed) {
            if (process->pid <= 0 || getpgid(process->pid) != rank->process.pid)
                continue;
            rank->uses_gpu = true;
            /* Drivers of 2021 list every rank on each of its peers' GPUs, with no memory. */
            is_present |= rank->local == position || process->bytes >= LEAST_CONTEXT;
        }
        present += is_present;
        if (is_present && rank->local != position)
            numbers_add(&guests, rank->number);
    }
    /* If the numbers of ranks and GPUs differ, the script assigns the GPUs in its own way. */
    if (present < 2 || (size_t)monitor->ranks->count != monitor->count)
        return;
    AUTO_TEXT struct text who = {0};
    text_add_list(&who, "rank", &guests);
    say_warning_once("%s belongs to rank %d, but %s also took memory there\ncall "
                     "torch.cuda.set_device(LOCAL_RANK) first, and give torch.load a map_location",
                     gpu_label(watched->gpu).text, monitor->ranks->items[position].number,
                     who.data);
}

char *gpu_monitor_link_errors(const struct gpu_monitor *monitor)
{
    struct text text = {0};
    const char *counter;
    const json_t *error;
    json_object_foreach (monitor->link_errors, counter, error)
        text_printf(&text, "\n%s, %s grew by %lld during the job, last seen %s ago", host_name(),
                    counter, field_int(error, "grown"),
                    show_span(ceil(clock_now() - field_number(error, "at"))).text);
    return text_take(&text);
}

static void note_message(struct gpu_monitor *monitor, const json_t *message)
{
    const char *counter = field_text(message, "counter");
    if (*counter) {
        /* Only the counters that grew last are kept, since those may explain how the job ends. */
        json_t *errors = monitor->link_errors;
        json_int_t before = field_int(json_object_get(errors, counter), "grown");
        json_int_t grown = field_int(message, "grown") + MAX(before, 0);
        json_object_del(errors, counter);
        json_object_set_new(errors, counter,
                            json_pack("{sI sf}", "grown", grown, "at", clock_now()));
        if (json_object_size(errors) > MOST_LINK_ERRORS)
            json_object_del(errors, json_object_iter_key(json_object_iter(errors)));
    }

    struct gpu_processes processes = gpu_processes_from_json(json_object_get(message, "processes"));
    AUTO_FREE struct gpu_process *unused = processes.items;
    size_t other = (size_t)field_int(message, "other");
    FOR_EACH (process, processes) {
        bool has_context = process->bytes < 0 || process->bytes >= LEAST_CONTEXT;
        if (other >= monitor->others.count || !has_context)
            continue;
        const struct job_process *own = snapshot_find(children_snapshot(), process->pid);
        if (own && own->of_attempt)
            warn_of_other_gpu(monitor, monitor->others.items[other], &own->proc);
    }

    size_t position = (size_t)field_int(message, "gpu");
    if (position >= monitor->count)
        return;
    struct watched_gpu *gpu = &monitor->items[position];
    json_int_t xid = field_int(message, "xid");
    if (xid >= 0)
        note_xid(monitor, gpu, xid);
    const json_t *use = json_object_get(message, "use");
    if (use) {
        fields_read(gpu, use_fields, use);
        gpu->read_at = clock_now();
    }
    if (processes.known) {
        unused = gpu->listed.items;
        gpu->listed = processes;
        note_processes(monitor, gpu);
    }
}

void gpu_monitor_step(struct gpu_monitor *monitor)
{
    for (json_t *message; (message = helper_next(&monitor->helper)); json_decref(message))
        note_message(monitor, message);
}

void gpu_monitor_restart_if_killed(struct gpu_monitor *monitor)
{
    const struct child *child = &monitor->helper.child;
    bool has_exited = child->pid && !WIFSIGNALED(child->status);
    if (!monitor->count || child->running || has_exited)
        return;
    double pause = helper_was_killed(&monitor->helper) ? RESTART_AFTER_KILL : RESTART_AFTER_CRASH;
    if (loop_now() >= monitor->started_at + pause) {
        helper_close(&monitor->helper);
        start_helper(monitor);
    }
}

const struct watched_gpu *gpu_monitor_find(const struct gpu_monitor *monitor, pid_t pid)
{
    const struct watched_gpu *found = NULL;
    int64_t most = INT64_MIN;
    FOR_EACH (gpu, *monitor) {
        FOR_EACH (process, gpu->listed) {
            if (process->pid == pid && process->bytes > most) {
                found = gpu;
                most = process->bytes;
            }
        }
    }
    return found;
}

void gpu_monitor_close(struct gpu_monitor *monitor)
{
    helper_close(&monitor->helper);
    text_free(&monitor->xids);
    gpu_set_free(&monitor->others);
    json_decref(monitor->link_errors);
    FOR_EACH (gpu, *monitor)
        free(gpu->listed.items);
    free(monitor->items);
}
