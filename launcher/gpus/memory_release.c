#include "launcher/gpus/memory_release.h"

#include "base/clock.h"
#include "launcher/console/messages.h"
#include "launcher/gpus/query.h"
#include "launcher/process/children.h"
#include "launcher/process/loop.h"
#include "launcher/process/supervisor.h"

#define SECONDS_TO_RETURN 5
#define SECONDS_TO_ANSWER 30

static bool was_a_rank(const struct job *job, json_int_t pid)
{
    size_t i;
    const json_t *rank;
    json_array_foreach (job->outcome.ranks, i, rank)
        if (field_int(rank, "pid") == pid)
            return true;
    return false;
}

/* Memory in use that no process of someone else accounts for; -1 if that cannot be told. */
static int64_t unexplained(const struct job *job, const struct gpu *gpu, bool after)
{
    /* Windows' programs, and the kernel's own pages on Grace, come and go under no process. */
    if (gpu->memory_used < 0 || field_bool(gpu->readings, "wsl") ||
        field_bool(gpu->readings, "numa_node"))
        return -1;
    int64_t rest = gpu_job_memory(gpu);
    size_t i;
    const json_t *process;
    json_array_foreach (gpu->processes, i, process) {
        if (was_a_rank(job, field_int(process, "pid")) || (after && children_any_abandoned()))
            continue;
        if (field_int(process, "bytes") < 0)
            return -1;
        rest -= field_int(process, "bytes");
    }
    return rest < 0 ? 0 : rest;
}

/* Adds a line for each GPU that is not as before. Returns whether waiting may still mend that. */
static bool compare(const struct job *job, const struct inventory *now, struct text *problems)
{
    bool pending = false;
    for (size_t i = 0; i < job->allocation.used.count; i++) {
        const struct gpu *before = job->allocation.used.gpus[i];
        const struct gpu *after = inventory_find(now, before->uuid);
        int64_t base = unexplained(job, before, false);
        if (!after) {
            text_item(
                problems, "\n",
                "%s no longer answers, so its memory was not confirmed; see nvidia-smi and dmesg",
                gpu_label(before).text);
        } else if (base < 0 || unexplained(job, after, true) < 0) {
            say_verbose("%s does not say whose its memory is, so that was not confirmed",
                        gpu_label(before).text);
        } else if (unexplained(job, after, true) > base + gpu_idle_memory_limit(after)) {
            text_item(
                problems, "\n",
                "%s's memory has not come back: %s in use, %s before the job; see gpulaunch clean "
                "(in a container, it may be another container's)",
                gpu_label(before).text, show_size((uint64_t)after->memory_used).text,
                show_size((uint64_t)before->memory_used).text);
            pending = true;
        } else if (json_array_size(after->processes) && !gpu_is_busy(before)) {
            /* With a container's pids, a newcomer cannot be told from a leftover. */
            text_item(problems, "\n", "%s was idle before the job, and is now in use by ",
                      gpu_label(before).text);
            gpu_describe_users(problems, after);
        } else {
            say_verbose("%s's memory came back", gpu_label(before).text);
        }
    }
    return pending;
}

void gpu_memory_confirm(const struct job *job)
{
    if (!job->allocation.used.count)
        return;
    double deadline = loop_now() + SECONDS_TO_RETURN;
    int stop_requests = supervisor_stop_requests()->count;
    for (;;) {
        AUTO_INVENTORY struct inventory now = {0};
        AUTO_TEXT struct text problems = {0};
        query_gpus(&now, &(struct gpu_query){
                             .env = job->env.items,
                             .timeout = fmin(job->config->check.timeout, SECONDS_TO_ANSWER)});
        if (supervisor_stop_requests()->count != stop_requests)
            return;
        if (now.driver != DRIVER_READY) {
            say_warning("could not confirm that the GPUs' memory came back: %s", now.problem);
            return;
        }
        if (!compare(job, &now, &problems) || loop_now() >= deadline) {
            if (problems.length)
                say_warning("%s", problems.data);
            return;
        }
        supervisor_pause(0.2);
    }
}
