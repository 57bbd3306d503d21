#include "launcher/gpus/query.h"

#include "health/checks/checks.h"
#include "health/embedded.h"
#include "launcher/console/console.h"
#include "launcher/process/supervisor.h"

#define SECONDS_FOR_A_CHANGE 5 /* how long to wait for a reading that is about to change */
#define SECONDS_FOR_CUDA 20    /* to say how it numbers the GPUs */
#define SECONDS_TO_RETURN 5    /* for the memory of processes that have ended */
#define SECONDS_TO_CONFIRM 30  /* for the driver's answer on that */

static struct question *kept; /* its helper keeps the GPUs started; or NULL */

void query_ask(struct question *question, char *const *env, json_t *request)
{
    question_open(question, &(struct helper_spec){.name = "inventory", .env = env}, request);
}

/* CUDA maps the GPUs' files as a job does, so it gets a helper that ends at once. */
static json_t *ask_cuda(const struct gpu_query *query, bool all_cards, double timeout)
{
    struct question question;
    query_ask(&question, query->env, json_pack("{sb}", "all_cards", all_cards));
    json_t *order = question_await(&question, "order", timeout, &(struct error){0});
    question_close(&question);
    return order;
}

void query_order(struct inventory *inventory, const struct gpu_query *query)
{
    const char *inherited = env_get(query->env, "CUDA_VISIBLE_DEVICES");
    if (inventory->count < 2 || same_text(inherited, ""))
        return;
    json_auto_t *answer = ask_cuda(query, true, fmin(query->timeout, SECONDS_FOR_CUDA));
    if (json_is_null(answer)) /* there is no CUDA to ask */
        return;
    AUTO_STRV struct strv order = decode_texts(answer);
    inventory_set_order(inventory, &order);
    /* CUDA opens every GPU, so even a GPU outside the job can make it hang. A guess at what the
     * inherited numbers mean could then put the job on someone else's GPU. */
    bool has_numbers = inherited && !contains_any(inherited, "GPU-|MIG-");
    if (!order.count && has_numbers && !supervisor_stop_requests()->first) {
        json_auto_t *visible = ask_cuda(query, false, query->timeout);
        inventory->inherited_order = decode_texts(visible);
    }
}

/* A GPU that any process has open cannot be reset, so none is kept without need, or if one of them
 * has a fault. */
static bool is_worth_keeping(const struct inventory *inventory)
{
    AUTO_TEXT struct text unused = {0};
    bool would_shut_down = false;
    FOR_EACH (gpu, *inventory) {
        if (check_describe_faults(&unused, gpu))
            return false;
        would_shut_down |= gpu->persistence == 0;
    }
    return would_shut_down;
}

static void close_reading(struct question *question)
{
    if (question)
        question_close(question);
    free(question);
}

void query_release_driver(void)
{
    close_reading(kept);
    kept = NULL;
}

void query_gpus(struct inventory *inventory, const struct gpu_query *query)
{
    struct error err;
    struct question *question = xcalloc(1, sizeof *question);
    query_ask(question, query->env,
              json_pack("{si sf}", "depth", query->depth, "patience",
                        fmin(query->timeout / 4, SECONDS_FOR_A_CHANGE)));
    json_t *answer = question_await(question, "inventory", query->timeout, &err);
    if (!answer) {
        error_set(
            &err, EXIT_SETUP,
            "the NVIDIA driver (NVML) %s; see whether nvidia-smi answers, and what dmesg says",
            err.text);
        answer = json_pack("{so}", "problem", encode_text(err.text));
    }
    inventory_from_json(inventory, answer);
    if (query->in_order)
        query_order(inventory, query);
    if (query->keeps_driver)
        query_release_driver();
    if (query->keeps_driver && is_worth_keeping(inventory))
        kept = question;
    else
        close_reading(question);
}

void query_libraries(struct question *question, const char *python, char *const *env)
{
    struct helper_spec spec = {
        .name = "libraries", .python = python, .source = find_libraries_py, .env = env};
    question_open(question, &spec, NULL);
}

struct release {
    const struct gpu_set *gpus; /* as they were before the attempt */
    const struct numbers *ranks;
    struct gpu_query query;
    struct text problems;
};

static bool is_someone_elses(const void *ranks, pid_t pid)
{
    return !numbers_has(ranks, pid);
}

/* If a process survived SIGKILL, any listed pid may be that process. */
static bool is_surely_someone_elses(const void *ranks, pid_t pid)
{
    return is_someone_elses(ranks, pid) && !children_any_abandoned();
}

/* Adds a line if the GPU is not as before. Returns whether waiting may still help. */
static bool compare(struct release *release, const struct gpu *before, const struct gpu *after)
{
    struct text *problems = &release->problems;
    struct label name = gpu_label(before);
    if (!after) {
        text_item(problems, "\n",
                  "%s no longer answers, so its memory was not confirmed; see nvidia-smi and dmesg",
                  name.text);
        return false;
    }
    int64_t base = gpu_unexplained_memory(before, is_someone_elses, release->ranks);
    int64_t rest = gpu_unexplained_memory(after, is_surely_someone_elses, release->ranks);
    /* Windows programs under WSL, and kernel pages on Grace, use GPU memory that is listed under no
     * process and changes at any time. */
    bool is_unlisted = before->wsl || before->numa_node;
    if (is_unlisted || base < 0 || rest < 0) {
        say_verbose("%s does not report who uses its memory, so the release was not confirmed",
                    name.text);
    } else if (rest > base + gpu_idle_memory_limit(after)) {
        text_item(
            problems, "\n",
            "%s's memory has not come back: %s in use, %s before the job; see gpulaunch clean "
            "(in a container, it may be another container's)",
            name.text, show_size((uint64_t)after->memory_used).text,
            show_size((uint64_t)before->memory_used).text);
        return true;
    } else if (after->processes.count && !gpu_is_busy(before)) {
        /* With a container's pids, a new process looks the same as a leftover. */
        text_item(problems, "\n", "%s was idle before the job, and is now in use by ", name.text);
        gpu_describe_users(problems, after);
    } else {
        say_verbose("%s's memory came back", name.text);
    }
    return false;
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
    if (now.driver != DRIVER_READY) {
        text_printf(&release->problems, "could not confirm that the GPUs' memory came back: %s",
                    now.problem);
        return false;
    }
    bool pending = false;
    FOR_EACH (before, *release->gpus)
        pending |= compare(release, *before, inventory_find(&now, (*before)->uuid));
    return pending;
}

void memory_confirm_release(const struct gpu_set *gpus, const struct numbers *ranks,
                            char *const *env, double timeout)
{
    struct release release = {
        gpus, ranks, {.env = env, .timeout = fmin(timeout, SECONDS_TO_CONFIRM)}, {0}};
    int stop_requests = supervisor_stop_requests()->count;
    if (gpus->count)
        memory_await_release(is_pending_now, &release);
    if (release.problems.length && supervisor_stop_requests()->count == stop_requests)
        say_warning("%s", release.problems.data);
    text_free(&release.problems);
}
