#include "launcher/check/probe_run.h"

#include "base/file.h"
#include "health/embedded.h"
#include "launcher/process/helper.h"
#include "launcher/process/supervisor.h"

#include <sys/mman.h>

#define EXIT_SECONDS 10 /* for ncclCommDestroy, and then for SIGKILL to work */

static const struct {
    const char *name;
    const char *doing;
} stages[STAGE_COUNT] = {
    [STAGE_START] = {"start", "starting the probe"},
    [STAGE_LOAD] = {"load", "loading the libraries"},
    [STAGE_DEVICE] = {"device", "opening the GPU"},
    [STAGE_INIT] = {"init", "connecting the ranks"},
    [STAGE_ALLOCATE] = {"allocate", "allocating GPU memory"},
    [STAGE_VERIFY] = {"verify", "running the first all-reduce"},
    [STAGE_MEASURE] = {"measure", "measuring bandwidth"},
    [STAGE_COLLECTIVES] = {"collectives", "running the other collectives"},
    [STAGE_PAIRS] = {"pairs", "exchanging data in pairs"},
    [STAGE_COPIES] = {"copies", "copying between host and GPU"},
    [STAGE_COMPUTE] = {"compute", "multiplying matrices"},
};

struct probe_rank {
    const struct gpu *gpu;
    struct helper helper;
    int log; /* NCCL's, in memory; or -1 */
    enum probe_stage stage;
    json_t *offer;        /* the message that waits for those of the others */
    json_t *last_message; /* its error or result */
};

struct run {
    const struct probe_plan *plan;
    struct probe_rank *items;
    size_t count;
    int exchanges;   /* of offers, so far */
    bool has_posted; /* this node's offer waits for the others' */
    struct probe_result result;
};

/* Starting the ranks */

static bool user_wants_whole_log(const struct probe_plan *plan)
{
    return nccl_settings_has(plan->settings, "NCCL_DEBUG", "INFO") ||
           nccl_settings_has(plan->settings, "NCCL_DEBUG", "TRACE");
}

static bool user_has_set(const struct probe_plan *plan, const char *name)
{
    return *nccl_settings_get(plan->settings, name);
}

/* It shows the plan's cards alone, by UUID, whatever CUDA's order is. */
static struct strv make_environment(const struct probe_plan *plan, bool has_log)
{
    struct strv env = strv_copy(plan->env);
    /* Only its log shows NCCL's network. At a launch, the user's own file and level stay. */
    bool is_plain = plan->depth == PROBE_PLAIN;
    if (is_plain && user_has_set(plan, "NCCL_DEBUG") && user_has_set(plan, "NCCL_DEBUG_FILE"))
        has_log = false;
    if (has_log)
        env_set(&env, "NCCL_DEBUG_FILE", "/proc/self/fd/4");
    if (has_log && !(is_plain && user_wants_whole_log(plan))) {
        env_set(&env, "NCCL_DEBUG", "INFO");
        env_set(&env, "NCCL_DEBUG_SUBSYS", "INIT"); /* none that logs each collective */
    }
    /* NCCL has these from 2.31 on. They print to the standard output, and never stop it. */
    AUTO_STRV struct strv diagnostics =
        strv_split("NCCL_RUN_DIAGNOSTICS NCCL_RUN_RAS_DIAGNOSTICS", " ");
    FOR_EACH (name, diagnostics)
        if (plan->depth == PROBE_TABLE && !user_has_set(plan, *name))
            env_set(&env, *name, "1");
    AUTO_FREE char *uuids = gpu_uuid_list(&plan->gpus);
    env_set(&env, "CUDA_VISIBLE_DEVICES", "%s", uuids);
    /* It names the root of the job's own communicator, maybe on another node. */
    env_unset(&env, "NCCL_COMM_ID");
    FOR_EACH (name, plan->without)
        env_set(&env, *name, "%s", ""); /* see leave_out_settings in probe_helper.c */
    return env;
}

static int start(struct run *run, struct error *err)
{
    const struct probe_plan *plan = run->plan;
    struct probe_span span = {.ranks = (int)plan->gpus.count};
    struct label host = {"127.0.0.1"};
    if (plan->span) {
        span = *plan->span;
        host = cluster_own_address();
    }
    FOR_EACH (gpu, plan->gpus) {
        int device = (int)run->count++;
        struct probe_rank *rank = &run->items[device];
        rank->gpu = *gpu;
        rank->log = memfd_create("nccl.log", MFD_CLOEXEC);
        AUTO_STRV struct strv env = make_environment(plan, rank->log >= 0);
        struct helper_spec spec = {.name = "probe",
                                   .python = plan->python,
                                   .source = torch_probe_py,
                                   .env = env.items,
                                   .socket = MAX(rank->log, 0)};
        if (helper_start(&rank->helper, &spec, err) < 0)
            return -1;
        helper_send(&rank->helper,
                    json_pack("{si sf ss si si si so sI sI so so so so}", "depth", plan->depth,
                              "sustain", fmin(plan->timeout / 4, 30), "uuid", rank->gpu->uuid,
                              "rank", span.first_rank + device, "ranks", span.ranks, "device",
                              device, "host", encode_text(host.text), "bytes", PROBE_BYTES,
                              "most_bytes", plan->bytes, "nccl", encode_text(plan->nccl), "cudart",
                              encode_text(plan->cudart), "cublas", encode_text(plan->cublas),
                              "without", encode_texts(&plan->without)));
    }
    return 0;
}

/* Their messages */

/* Returns a rank that has failed, or NULL. */
static const struct probe_rank *collect(struct run *run)
{
    const struct probe_rank *failed = NULL;
    FOR_EACH (rank, *run) {
        for (json_t *message; (message = helper_next(&rank->helper)); json_decref(message)) {
            for (enum probe_stage stage = 0; stage < STAGE_COUNT; stage++)
                if (same_text(stages[stage].name, field_text(message, "stage")))
                    rank->stage = stage;
            if (json_object_get(message, "offer") && !rank->offer)
                rank->offer = json_incref(message);
            else if (!json_object_get(message, "stage") && !rank->last_message)
                rank->last_message = json_incref(message);
        }
        /* Prefer a crash to an error seen at the same time, which the crash may have caused. */
        bool has_crashed = !rank->last_message && !rank->helper.child.running;
        if (has_crashed || (!failed && json_object_get(rank->last_message, "error")))
            failed = rank;
    }
    return failed;
}

json_t *multinode_reduce_offers(const json_t *posts)
{
    json_t *best = NULL;
    double sum = 0;
    size_t i;
    const json_t *post;
    json_array_foreach (posts, i, post) {
        json_t *offer = json_object_get(post, "offer");
        if (!best || (offer && json_number_value(offer) > json_number_value(best)))
            best = offer;
        sum += field_number(post, "sum");
    }
    return json_pack("{sO? sf}", "offer", best, "sum", sum);
}

static void relay_offers(struct run *run)
{
    const struct probe_span *span = run->plan->span;
    json_auto_t *offers = json_array();
    FOR_EACH (rank, *run)
        if (json_array_append(offers, rank->offer) < 0)
            return;
    json_auto_t *best = multinode_reduce_offers(offers);
    if (span) {
        struct label key = make_label("offers/%s/%d", span->key.text, run->exchanges);
        if (!run->has_posted)
            cluster_post(key.text, json_incref(best), span->nodes);
        json_decref(best);
        best = cluster_take(key.text);
    }
    run->has_posted = !best;
    if (!best)
        return;
    run->exchanges++;
    FOR_EACH (rank, *run) {
        helper_send(&rank->helper, json_incref(best));
        json_decref(rank->offer);
        rank->offer = NULL;
    }
}

bool probe_is_cancelled(const struct probe_span *span)
{
    return span && (cluster_is_stopping() || cluster_has_answer(span->key.text));
}

/* A rank that has made an offer, or has finished, only waits for the others. */
static int progress_of(const struct probe_rank *rank)
{
    return (2 * (int)rank->stage) + (rank->offer || rank->last_message);
}

/* The result */

static char *read_log(const struct probe_rank *rank)
{
    return file_read("/proc/self/fd/%d", rank->log);
}

/* The failure ends with the rank's output, and what the user's NCCL_DEBUG would have printed. */
static void set_failure(struct run *run, const struct probe_rank *rank, struct label who,
                        const char *verb, const char *why)
{
    AUTO_FREE char *log = user_has_set(run->plan, "NCCL_DEBUG") ? read_log(rank) : NULL;
    AUTO_STRV struct strv lines = strv_split(log, "\n");
    AUTO_TEXT struct text output = {0};
    FOR_EACH (line, lines)
        if (strstr(*line, "NCCL WARN") || user_wants_whole_log(run->plan))
            text_printf(&output, "%s\n", *line);
    text_printf(&output, "%s", text_get(&rank->helper.output));
    const char *tail = last_lines(text_get(&output), 4);
    struct text text = {0};
    text_printf(&text, "%s %s while %s (stage %s): %s", who.text, verb, stages[rank->stage].doing,
                stages[rank->stage].name, why);
    if (!strstr(why, tail))
        text_printf(&text, "\nits last output: %s", tail);
    run->result.failure = text.data;
}

static void conclude_failure(struct run *run, const struct probe_rank *rank)
{
    struct probe_result *result = &run->result;
    const json_t *message = rank->last_message;
    if (field_bool(message, "missing")) {
        result->status = PROBE_NO_LIBRARY;
        result->failure = xstrdup(field_text(message, "error"));
        return;
    }
    result->status = field_bool(message, "wrong") ? PROBE_WRONG_SUM : PROBE_ERROR;
    size_t peer = (size_t)field_int(message, "peer");
    if (peer < run->count)
        result->peer = run->items[peer].gpu;
    bool acts_alone =
        rank->stage == STAGE_DEVICE || rank->stage == STAGE_ALLOCATE || rank->stage >= STAGE_COPIES;
    if (acts_alone || result->peer)
        result->gpu = rank->gpu;
    AUTO_FREE char *how = helper_describe_end(&rank->helper);
    AUTO_FREE char *crash = xformat("the probe %s", how);
    set_failure(run, rank, gpu_label(rank->gpu), "failed",
                text_or(field_text(message, "error"), crash));
}

/* `last` is one of those that the others wait for. */
static void conclude_hang(struct run *run, const struct probe_rank *last, struct label limit)
{
    AUTO_GPU_SET struct gpu_set behind = {0};
    FOR_EACH (rank, *run)
        if (progress_of(rank) == progress_of(last))
            gpu_set_add(&behind, rank->gpu);
    run->result.status = PROBE_HUNG;
    if (behind.count == 2 && last->stage == STAGE_PAIRS)
        run->result.peer = behind.items[1];
    if (behind.count == 1 || run->result.peer)
        run->result.gpu = last->gpu;
    set_failure(run, last, gpu_set_label(&behind), "hung", limit.text);
}

static void conclude_pass(struct run *run)
{
    struct probe_result *result = &run->result;
    struct text logs = {0};
    result->documents = json_array();
    FOR_EACH (rank, *run) {
        AUTO_FREE char *log = read_log(rank);
        text_printf(&logs, "%s\n", or_empty(log));
        json_t *document = json_object_get(rank->last_message, "result");
        json_array_append(result->documents, document);
        struct rank_result *own = APPEND(result->ranks.items, result->ranks.count);
        own->gpu = rank->gpu;
        fields_read(own, rank_result_fields, document);
    }
    result->status = PROBE_PASSED;
    result->log = logs.data;
    AUTO_FREE char *network = log_words_after(logs.data, "Using network ", "\n");
    result->network = make_label("%s", network);
    result->transports = log_words_after(logs.data, "] via ", " \n");
    double ranks = run->plan->span ? run->plan->span->ranks : (int)run->count;
    result->bytes = result->ranks.items->bytes;
    result->algbw = (double)result->bytes / fmax(result->ranks.items->seconds, 1e-9) / 1e9;
    result->busbw = result->algbw * 2 * (ranks - 1) / ranks;
}

static void watch(struct run *run)
{
    const struct probe_plan *plan = run->plan;
    struct probe_result *result = &run->result;
    double stage_began = loop_now();
    double deadline = stage_began + plan->timeout;
    for (;;) {
        const struct probe_rank *failed = collect(run);
        relay_offers(run);
        const struct probe_rank *last = run->items;
        bool any_runs = false;
        FOR_EACH (rank, *run) {
            if (progress_of(rank) < progress_of(last))
                last = rank;
            any_runs |= rank->helper.child.running;
        }
        result->seconds[result->stage] = loop_now() - stage_began;
        if (last->stage != result->stage)
            stage_began = loop_now();
        result->stage = last->stage;
        if (last->last_message)
            deadline = fmin(deadline, loop_now() + EXIT_SECONDS);
        double end = deadline;
        if (plan->verify_timeout > 0 && last->stage == STAGE_VERIFY)
            end = fmin(end, stage_began + plan->verify_timeout);
        if (!failed && any_runs && !probe_is_cancelled(plan->span) && supervisor_keep_waiting(end))
            continue;
        if (failed)
            conclude_failure(run, failed);
        else if (last->last_message)
            conclude_pass(run);
        else if (end < deadline)
            conclude_hang(
                run, last,
                make_label("no answer within %s", show_duration(plan->verify_timeout).text));
        else
            conclude_hang(run, last,
                          make_label("no answer within %s (--check-timeout)",
                                     show_duration(plan->timeout).text));
        return;
    }
}

struct probe_result probe_run(const struct probe_plan *plan)
{
    struct error err;
    AUTO_FREE struct probe_rank *ranks = xcalloc(plan->gpus.count, sizeof *ranks);
    struct run run = {plan, ranks, .result.status = PROBE_ERROR};
    say_verbose("checking with NCCL '%s' and CUDA runtime '%s' (empty: the loader's)",
                plan->python ? "built into torch" : plan->nccl, plan->cudart);
    say_progress("running %s on %s, which may take up to %s",
                 plan->depth == PROBE_LOAD ? "the load test" : "an all-reduce",
                 gpu_set_label(&plan->gpus).text, show_duration(plan->timeout).text);
    if (supervisor_check_stop(&err) < 0 || start(&run, &err) < 0)
        run.result.failure = xstrdup(err.text);
    else
        watch(&run);
    if (supervisor_stop_requests()->first)
        run.result.status = PROBE_INTERRUPTED;
    AUTO_TEXT struct text times = {0};
    for (enum probe_stage stage = 0; stage <= run.result.stage; stage++)
        text_item(&times, ", ", "%s %.3f s", stages[stage].name, run.result.seconds[stage]);
    say_verbose("the probe's stages took: %s", times.data);
    FOR_EACH (rank, run) {
        AUTO_STRV struct strv lines = strv_split(rank->helper.output.data, "\n");
        FOR_EACH (line, lines)
            if (strstr(*line, "NCCL DIAG ["))
                text_item(&run.result.diagnostics, "\n", "%s",
                          strchr(strstr(*line, "NCCL DIAG ["), '['));
        run.result.killed |= helper_was_killed(&rank->helper);
        helper_close(&rank->helper);
        close_at(&rank->log);
        json_decref(rank->offer);
        json_decref(rank->last_message);
    }
    supervisor_kill_children(SCOPE_TASK, EXIT_SECONDS);
    return run.result;
}
