#include "launcher/gpus/memory_release.h"

#include "launcher/console/messages.h"
#include "launcher/gpus/query.h"
#include "launcher/process/supervisor.h"

#define SECONDS_TO_RETURN 5
#define SECONDS_TO_ANSWER 30

struct release {
    const struct gpu_set *gpus; /* as they were before the attempt */
    const struct pids *ranks;
    struct gpu_query query;
    struct text problems;
};

static bool is_someone_elses(const void *ranks, pid_t pid)
{
    return !pids_has(ranks, pid);
}

/* If a process survived SIGKILL, any listed pid may be that process. */
static bool is_surely_someone_elses(const void *ranks, pid_t pid)
{
    return is_someone_elses(ranks, pid) && !children_any_abandoned();
}

/* Adds a line for each GPU that is not as before. Returns whether waiting may still help. */
static bool compare(struct release *release, const struct inventory *now)
{
    struct text *problems = &release->problems;
    bool pending = false;
    for (size_t i = 0; i < release->gpus->count; i++) {
        const struct gpu *before = release->gpus->gpus[i];
        const struct gpu *after = inventory_find(now, before->uuid);
        /* Windows programs under WSL, and kernel pages on Grace, use GPU memory that is listed
         * under no process and changes at any time. */
        int64_t base = before->wsl || before->numa_node
                           ? -1
                           : gpu_unexplained_memory(before, is_someone_elses, release->ranks);
        int64_t rest =
            after ? gpu_unexplained_memory(after, is_surely_someone_elses, release->ranks) : -1;
        if (!after) {
            text_item(
                problems, "\n",
                "%s no longer answers, so its memory was not confirmed; see nvidia-smi and dmesg",
                gpu_label(before).text);
        } else if (base < 0 || rest < 0) {
            say_verbose("%s does not report who uses its memory, so the release was not confirmed",
                        gpu_label(before).text);
        } else if (rest > base + gpu_idle_memory_limit(after)) {
            text_item(
                problems, "\n",
                "%s's memory has not come back: %s in use, %s before the job; see gpulaunch clean "
                "(in a container, it may be another container's)",
                gpu_label(before).text, show_size((uint64_t)after->memory_used).text,
                show_size((uint64_t)before->memory_used).text);
            pending = true;
        } else if (after->processes.count && !gpu_is_busy(before)) {
            /* With a container's pids, a new process looks the same as a leftover. */
            text_item(problems, "\n", "%s was idle before the job, and is now in use by ",
                      gpu_label(before).text);
            gpu_describe_users(problems, after);
        } else {
            say_verbose("%s's memory came back", gpu_label(before).text);
        }
    }
    return pending;
}

bool memory_await_release(bool (*is_pending)(void *context), void *context)
{
    double deadline = loop_now() + SECONDS_TO_RETURN;
    int stop_requests = supervisor_stop_requests()->count;
    while (is_pending(context)) {
        if (loop_now() >= deadline || supervisor_stop_requests()->count != stop_requests)
            return true;
        supervisor_pause(0.2);
    }
    return false;
}

static bool is_pending_now(void *context)
{
    struct release *release = context;
    AUTO_INVENTORY struct inventory now = {0};
    text_free(&release->problems);
    query_gpus(&now, &release->query);
    if (now.driver != DRIVER_READY)
        text_printf(&release->problems, "could not confirm that the GPUs' memory came back: %s",
                    now.problem);
    return now.driver == DRIVER_READY && compare(release, &now);
}

void memory_confirm_release(const struct gpu_set *gpus, const struct pids *ranks, char *const *env,
                            double timeout)
{
    struct release release = {
        gpus, ranks, {.env = env, .timeout = fmin(timeout, SECONDS_TO_ANSWER)}, {0}};
    int stop_requests = supervisor_stop_requests()->count;
    if (gpus->count)
        memory_await_release(is_pending_now, &release);
    if (release.problems.length && supervisor_stop_requests()->count == stop_requests)
        say_warning("%s", release.problems.data);
    text_free(&release.problems);
}
