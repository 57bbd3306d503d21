#include "launcher/gpu_monitor.h"

#include "health/signature.h"
#include "launcher/console.h"

#include <unistd.h>

#define MOST_XIDS 8

void gpu_monitor_start(struct gpu_monitor *monitor, const struct allocation *allocation,
                       char *const *env)
{
    struct error ignored;
    monitor->allocation = allocation;
    monitor->jobs = json_array();
    for (size_t i = 0; i < allocation->used.count; i++)
        json_array_append_new(monitor->jobs, json_null());
    if (!allocation->used.count ||
        helper_start(&monitor->helper, &(struct helper_spec){.name = "monitor", .env = env},
                     &ignored) < 0)
        return;
    channel_send(monitor->helper.channel.fd,
                 json_pack("{so}", "uuids", gpu_set_uuids(&allocation->used)));
}

static void note_xid(struct gpu_monitor *monitor, const struct gpu *gpu, json_int_t xid)
{
    AUTO_FREE char *line =
        xformat("%s reported Xid %lld: %s", gpu_label(gpu).text, xid, signature_xid(xid));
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
        if (json_get_int(process, "pid") > 0 &&
            getpgid((pid_t)json_get_int(process, "pid")) == rank->child.pid &&
            json_get_int(process, "bytes") >= json_get_int(largest, "bytes"))
            largest = process;
    return largest;
}

static void note_processes(struct gpu_monitor *monitor, struct watch_state *watch, size_t position,
                           const json_t *processes)
{
    AUTO_FREE int *guests = xcalloc(watch->count, sizeof *guests);
    size_t present = 0;
    size_t count = 0;
    for (size_t i = 0; i < watch->count; i++) {
        const json_t *listed = find_rank(processes, &watch->ranks->items[i]);
        watch->witnesses[i].uses_gpu |= listed != NULL;
        /* Drivers of 2021 list every rank on each of its peers' GPUs, with no memory. */
        if (!listed || (i != position && json_get_int(listed, "bytes") < LEAST_CONTEXT))
            continue;
        present++;
        if (i != position)
            guests[count++] = watch->witnesses[i].rank;
    }
    /* With other numbers of ranks and GPUs, the script has its own idea of whose each is. */
    if (monitor->warned || present < 2 || watch->count != monitor->allocation->used.count)
        return;
    monitor->warned = true;
    AUTO_TEXT struct text who = {0};
    text_add_numbers(&who, guests, count);
    say_warning("%s is rank %d's, but rank%s %s also took memory there\ncall "
                "torch.cuda.set_device(LOCAL_RANK) first, and give torch.load a map_location",
                gpu_label(monitor->allocation->used.gpus[position]).text,
                watch->witnesses[position].rank, plural(count), text_get(&who));
}

void gpu_monitor_step(struct gpu_monitor *monitor, struct watch_state *watch)
{
    for (json_t *message; monitor->helper.inbox && (message = helper_next(&monitor->helper));
         json_decref(message)) {
        size_t position = (size_t)json_get_int(message, "gpu");
        if (position >= monitor->allocation->used.count)
            continue;
        if (json_object_get(message, "xid")) {
            note_xid(monitor, monitor->allocation->used.gpus[position],
                     json_get_int(message, "xid"));
        } else {
            json_array_set(monitor->jobs, position, json_object_get(message, "processes"));
            note_processes(monitor, watch, position, json_object_get(message, "processes"));
        }
    }
}

struct pids gpu_monitor_pids(const struct gpu_monitor *monitor)
{
    struct pids pids = {0};
    size_t i;
    const json_t *jobs;
    json_array_foreach (monitor->jobs, i, jobs)
        for (size_t j = 0; j < json_array_size(jobs); j++)
            pids_add(&pids, (pid_t)json_get_int(json_array_get(jobs, j), "pid"));
    return pids;
}

void gpu_monitor_close(struct gpu_monitor *monitor)
{
    helper_close(&monitor->helper);
    strv_free(&monitor->xids);
    json_decref(monitor->jobs);
}
