#include "launcher/watch/gpu_monitor.h"

#include "health/known_errors.h"
#include "health/leftovers/process_table.h"
#include "launcher/console/messages.h"
#include "launcher/process/children.h"

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_XIDS 8

static void start_helper(struct gpu_monitor *monitor)
{
    const struct gpu_set *used = &monitor->allocation->used;
    struct helper_spec spec = {.name = "monitor", .env = monitor->env};
    monitor->started_at = loop_now();
    if (helper_start(&monitor->helper, &spec, &(struct error){0}) == 0)
        channel_send(monitor->helper.channel.fd,
                     json_pack("{so so}", "uuids", gpu_set_uuids(used), "others",
                               gpu_set_uuids(&monitor->others)));
}

void gpu_monitor_start(struct gpu_monitor *monitor, const struct allocation *allocation,
                       const struct inventory *inventory, char *const *env)
{
    monitor->allocation = allocation;
    monitor->env = env;
    monitor->jobs = json_array();
    for (size_t i = 0; i < allocation->used.count; i++)
        json_array_append_new(monitor->jobs, json_null());
    for (const struct gpu *gpu = inventory->gpus; gpu < inventory->gpus + inventory->count; gpu++) {
        bool own = gpu->is_slice || *gpu->fault || !env_get(env, "CUDA_VISIBLE_DEVICES");
        for (size_t i = 0; i < allocation->visible.count; i++)
            own |= allocation->visible.gpus[i]->index == gpu->index;
        if (!own)
            gpu_set_add(&monitor->others, gpu);
    }
    if (allocation->used.count)
        start_helper(monitor);
}

/* NULL if it still has the job's value, as far as /proc shows. */
static char *describe_changed_variable(const struct gpu_monitor *monitor, const struct proc *proc)
{
    AUTO_STRV struct strv env = proc_environment(proc);
    const char *given = env_get(monitor->env, "CUDA_VISIBLE_DEVICES");
    const char *own = env_get(env.items, "CUDA_VISIBLE_DEVICES");
    if (!env_get(env.items, "GPULAUNCH_JOB_ID") || (own && strcmp(own, given) == 0))
        return NULL;
    return xformat(
        "what started it has %s CUDA_VISIBLE_DEVICES='%s'%s%.100s%s; DeepSpeed does that "
        "if it is given --num_gpus, --num_nodes or --include, so leave those out",
        own ? "changed" : "removed", given, own ? " to '" : "", own ? own : "", own ? "'" : "");
}

static void warn_of_other_gpu(struct gpu_monitor *monitor, const struct gpu *gpu,
                              const struct proc *proc)
{
    AUTO_TEXT struct text text = {0};
    AUTO_FREE char *reason = describe_changed_variable(monitor, proc);
    gpu_set_add(&monitor->others_taken, gpu);
    proc_describe(&text, proc->pid, false);
    text_printf(&text, " has taken %s, but the job has only ", gpu_label(gpu).text);
    gpu_set_describe(&text, &monitor->allocation->visible);
    say_warning("%s\n%s", text.data,
                reason ? reason
                       : "its script probably sets CUDA_VISIBLE_DEVICES; remove that line");
}

static void note_other_gpu(struct gpu_monitor *monitor, const struct gpu *gpu,
                           const json_t *processes)
{
    size_t count = 0;
    bool news = json_array_size(processes) && gpu_set_position(&monitor->others_taken, gpu) < 0;
    AUTO_FREE struct proc *job = news ? children_list(true, &count) : NULL;
    for (size_t i = 0; i < json_array_size(processes); i++) {
        const json_t *listed = json_array_get(processes, i);
        json_int_t bytes = field_int(listed, "bytes");
        for (size_t j = 0; j < count && (bytes < 0 || bytes >= LEAST_CONTEXT); j++) {
            if (job[j].pid == field_int(listed, "pid")) {
                warn_of_other_gpu(monitor, gpu, &job[j]);
                return;
            }
        }
    }
}

void gpu_monitor_review_mappings(struct gpu_monitor *monitor, const struct proc *holder)
{
    bool open = monitor->others_taken.count < monitor->others.count;
    AUTO_FREE char *reason = open ? describe_changed_variable(monitor, holder) : NULL;
    AUTO_STRV struct strv devices = reason ? proc_mapped_devices(holder) : (struct strv){0};
    for (size_t i = 0; i < monitor->others.count; i++) {
        const struct gpu *gpu = monitor->others.gpus[i];
        AUTO_FREE char *device = xformat("/dev/nvidia%d", gpu_minor(gpu));
        if (strv_has(&devices, device) && gpu_set_position(&monitor->others_taken, gpu) < 0)
            warn_of_other_gpu(monitor, gpu, holder);
    }
}

static void note_xid(struct gpu_monitor *monitor, const struct gpu *gpu, json_int_t xid)
{
    AUTO_FREE char *line =
        xformat("%s reported Xid %lld: %s", gpu_label(gpu).text, xid, known_error_xid(xid));
    if (monitor->xids.count < MOST_XIDS && !strv_has(&monitor->xids, line)) {
        strv_add(&monitor->xids, line);
        say_warning("%s", line);
    }
}

/* The largest of the rank's processes that NVML lists, or NULL. */
static const json_t *find_rank(const json_t *processes, const struct rank *rank)
{
    const json_t *largest = NULL;
    size_t i;
    const json_t *process;
    json_array_foreach (processes, i, process)
        if (field_int(process, "pid") > 0 &&
            getpgid((pid_t)field_int(process, "pid")) == rank->child.pid &&
            field_int(process, "bytes") >= field_int(largest, "bytes"))
            largest = process;
    return largest;
}

static void note_processes(struct gpu_monitor *monitor, struct rank_watch *watch, size_t position,
                           const json_t *processes)
{
    AUTO_FREE int *others = xcalloc(watch->count, sizeof *others);
    size_t present = 0;
    size_t count = 0;
    for (size_t i = 0; i < watch->count; i++) {
        const json_t *listed = find_rank(processes, &watch->ranks->items[i]);
        watch->states[i].uses_gpu |= listed != NULL;
        /* Drivers of 2021 list every rank on each of its peers' GPUs, with no memory. */
        if (!listed || (i != position && field_int(listed, "bytes") < LEAST_CONTEXT))
            continue;
        present++;
        if (i != position)
            others[count++] = watch->states[i].rank;
    }
    /* With other numbers of ranks and GPUs, the script has its own idea of whose each is. */
    if (monitor->warned || present < 2 || watch->count != monitor->allocation->used.count)
        return;
    monitor->warned = true;
    AUTO_TEXT struct text who = {0};
    text_add_numbers(&who, others, count);
    say_warning("%s is rank %d's, but rank%s %s also took memory there\ncall "
                "torch.cuda.set_device(LOCAL_RANK) first, and give torch.load a map_location",
                gpu_label(monitor->allocation->used.gpus[position]).text,
                watch->states[position].rank, plural(count), text_get(&who));
}

void gpu_monitor_step(struct gpu_monitor *monitor, struct rank_watch *watch)
{
    for (json_t *message; monitor->helper.inbox && (message = helper_next(&monitor->helper));
         json_decref(message)) {
        size_t position = (size_t)field_int(message, "gpu");
        size_t other = (size_t)field_int(message, "other");
        if (other < monitor->others.count)
            note_other_gpu(monitor, monitor->others.gpus[other],
                           json_object_get(message, "processes"));
        if (position >= monitor->allocation->used.count)
            continue;
        if (json_object_get(message, "xid")) {
            note_xid(monitor, monitor->allocation->used.gpus[position], field_int(message, "xid"));
        } else {
            json_array_set(monitor->jobs, position, json_object_get(message, "processes"));
            note_processes(monitor, watch, position, json_object_get(message, "processes"));
        }
    }
}

void gpu_monitor_revive(struct gpu_monitor *monitor)
{
    const struct child *child = &monitor->helper.child;
    if (monitor->helper.inbox && !child->running && (!child->pid || WIFSIGNALED(child->status)) &&
        loop_now() >= monitor->started_at + (helper_was_killed(&monitor->helper) ? 1 : 60)) {
        helper_close(&monitor->helper);
        start_helper(monitor);
    }
}

struct pids gpu_monitor_pids(const struct gpu_monitor *monitor)
{
    struct pids pids = {0};
    size_t i;
    const json_t *jobs;
    json_array_foreach (monitor->jobs, i, jobs)
        for (size_t j = 0; j < json_array_size(jobs); j++)
            pids_add(&pids, (pid_t)field_int(json_array_get(jobs, j), "pid"));
    return pids;
}

void gpu_monitor_close(struct gpu_monitor *monitor)
{
    helper_close(&monitor->helper);
    strv_free(&monitor->xids);
    gpu_set_free(&monitor->others);
    gpu_set_free(&monitor->others_taken);
    json_decref(monitor->jobs);
}
