#include "launcher/job/attempt.h"

#include "base/file.h"
#include "base/secret.h"
#include "health/ranks/blame.h"
#include "launcher/check/bad_nodes.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"
#include "launcher/watch/node_report.h"

/* Where steps cannot be counted, an attempt has made progress once it exceeds one of these. */
#define MOVES_OF_A_START 5
#define SECONDS_OF_A_START 60

static void make_plan(struct attempt *attempt, struct job *job)
{
    const struct config *config = job->config;
    *attempt = (struct attempt){
        .job = job,
        .plan = {.config = config,
                 .allocation = &job->allocation,
                 .program = job->program,
                 .job_id = job->id.text,
                 .run_id = job->run_id,
                 .membership = job->membership,
                 .max_restarts = job_max_restarts(),
                 .run_folder = job->run_folder,
                 .overrides = strv_copy(job->fixes.items)},
        .shutdown = {.grace = config->shutdown_timeout,
                     .longest_grace = config->longest_shutdown,
                     .linger = config->linger,
                     .longest_linger = config->longest_linger,
                     .adopts = config->exec},
        .watch = {.plan = &attempt->plan, &attempt->ranks, &attempt->store},
        .stop = {.shutdown = &attempt->shutdown, &attempt->watch, &job->record.cut_off},
    };
    strv_add_all(&attempt->plan.overrides, job->interfaces.items);
}

static char *show_command(const struct strv *argv)
{
    AUTO_STRV struct strv words = secret_hide_in_words(argv->items);
    return strv_command(&words);
}

static int prepare(struct attempt *attempt, struct job *job, struct error *err)
{
    const struct config *config = job->config;
    struct plan *plan = &attempt->plan;
    struct rank_watch *watch = &attempt->watch;
    make_plan(attempt, job);
    /* A daemon left by a helper's Python would be mistaken for a process of the ranks. */
    supervisor_kill_children(SCOPE_ATTEMPT, 5);

    int number = plan->membership.round - 1;
    int ranks = plan->membership.local_ranks;
    if (job->run_folder) {
        plan->log_dir = attempt->log_dir = xformat("%s/attempt_%d", job->run_folder, number);
        if (logs_make_rank_folders(plan->log_dir, ranks))
            plan->error_dir = plan->log_dir;
    }
    struct tmpdir_spec spec = {.env = config->env,
                               .job_id = plan->job_id,
                               .attempt = number,
                               .ranks = (size_t)ranks,
                               .wants_hook = config->hook,
                               .wants_errors =
                                   !plan->error_dir && !logs_are_discarded(&config->output),
                               .interval = heartbeat_interval(&config->limits)};
    struct tmpdir_paths paths = {0};
    watch->tmpdir = tmpdir_open(&spec, &paths);
    plan->tmpdir = paths.path;
    plan->hook_folder = paths.hook_folder;
    plan->error_dir = text_or(plan->error_dir, paths.error_folder);

    watch_open(watch);
    watch->settings = strv_copy(job->env.items);
    nccl_settings_export(&job->checked.settings, &watch->settings);
    env_merge(&watch->settings, &job->interfaces);
    return supervisor_check_stop(err);
}

static int start_processes(struct attempt *attempt, struct error *err)
{
    struct job *job = attempt->job;
    if (job->config->program != PROGRAM_NATIVE && attempt->plan.membership.node_rank == 0 &&
        store_start(&attempt->store, &attempt->plan, job->env.items, &job->port, err) < 0)
        return -1;
    attempt->timer = file_timer_open(&attempt->plan);
    attempt->capture = capture_new(&attempt->plan);
    return ranks_start(&attempt->ranks, &attempt->plan, attempt->capture, err);
}

int attempt_start_held(struct attempt *attempt, struct job *job, void (*dismiss)(void *attempt),
                       struct error *err)
{
    const struct config *config = job->config;
    /* Ranks that start again would find a script in a pipe empty. */
    bool may_hold = job->script_checksum || config->program == PROGRAM_MODULE;
    /* On a GPU in exclusive mode, an import that took it would make the probe fail. */
    FOR_EACH (gpu, job->allocation.used)
        may_hold &= !gpu_is_exclusive(*gpu);
    if (!may_hold || !config->hook || job->holding == HOLDING_FAILS)
        return 0;
    if (prepare(attempt, job, err) < 0)
        return -1;
    job->hold = (struct hold){.ranks = &attempt->ranks, dismiss, attempt};
    bool is_open = hold_open(&job->hold, &attempt->plan);
    if (is_open && job->holding == HOLDING_UNTRIED) {
        job->holding = hold_works(&job->hold, &attempt->plan) ? HOLDING_WORKS : HOLDING_FAILS;
        hook_drain(&attempt->watch.hook); /* so that the trial is not taken for a rank */
    }
    if (supervisor_check_stop(err) < 0)
        return -1;
    if (is_open && job->holding == HOLDING_WORKS)
        return start_processes(attempt, err);
    say_verbose("the check comes first, since %s does not load the hook", job->program);
    attempt_close(attempt);
    return 0;
}

int attempt_start(struct attempt *attempt, struct job *job, struct error *err)
{
    bool is_held = hold_has_ranks(&job->hold);
    if ((is_held ? supervisor_check_stop(err) : prepare(attempt, job, err)) < 0)
        return -1;

    struct plan *plan = &attempt->plan;
    const struct membership *own = &plan->membership;
    AUTO_RANK_SPEC struct rank_spec first = plan_rank(plan, 0);
    AUTO_FREE char *command = show_command(&first.argv);
    AUTO_TEXT struct text start = {0};
    text_printf(&start, "starting %d rank%s", own->local_ranks, plural((size_t)own->local_ranks));
    if (cluster_has_others())
        text_printf(&start, " of %d, as node %d of %d,", own->world_size, own->node_rank,
                    own->nodes);
    text_printf(&start, " at %s:%d", own->master_addr, own->master_port);
    const char *cut = strlen(command) > 300 ? "..." : "";
    (job->config->is_host_node ? say_verbose : say)(
        "%s: %.300s%s", job->config->exec ? "running" : start.data, command, cut);
    writer_flush(0.02); /* so that our lines come before the ranks' */

    struct rank_watch *watch = &attempt->watch;
    watch_begin(watch);
    if (is_held)
        hold_answer(&job->hold, HOLD_RELEASED);
    else if (start_processes(attempt, err) < 0)
        return -1;
    bool has_passed = job->checked.summary || job->cluster_report;
    plan->gpus_checked = has_passed && job->allocation.used.count > 1;
    watch->monitor = (struct gpu_monitor){.plan = plan, watch->ranks, job->env.items};
    gpu_monitor_start(&watch->monitor, &job->inventory);
    measured_begin_attempt(job, plan);
    watch->hook.performance = &job->performance;
    job->attempts++;
    return 0;
}

/* NULL if a restart may help. */
static const char *why_no_restart(const struct attempt *attempt)
{
    const struct cause *reason = &attempt->watch.abort_reason;
    FOR_EACH (rank, attempt->ranks) {
        if (rank->process.exec_errno)
            return "the program cannot be run";
        bool is_at_fault = reason->kind && reason->rank == rank->number;
        if (is_at_fault && rank->sample.in_kernel && attempt->plan.config->limits.stuck > 0)
            return "a rank is stuck in the kernel";
    }
    if (children_any_abandoned())
        return "a process could not be killed";
    return NULL;
}

static json_t *make_node_report(const struct attempt *attempt, struct rank_list ranks)
{
    const struct job *job = attempt->job;
    const struct rank_watch *watch = &attempt->watch;
    const struct progress *progress = &job->performance.progress;
    bool has_progressed = progress->moves > MOVES_OF_A_START ||
                          (!progress->last.kind && job->attempt_seconds > SECONDS_OF_A_START);
    FOR_EACH (rank, attempt->ranks)
        has_progressed |= rank->touched;
    if (progress->last.kind == BY_STEPS || job->performance.has_optimizer)
        has_progressed = progress->last.steps > 0;
    /* An elastic job can continue without this node, but not after its time limit. */
    bool final = watch->abort_reason.kind == CAUSE_TIME_LIMIT ||
                 (job->no_restart && !rdzv_is_elastic(&job->config->meeting.rdzv));
    struct node_report report = {.xids = watch->monitor.xids.data,
                                 .final = final,
                                 .last_error_place =
                                     job->config->restart_on_fault ? job->last_error_place : 0,
                                 .may_differ = watch->monitor.has_gpu_fault || has_progressed};
    return node_report_make(watch, ranks, report, cluster_clock_shift());
}

/* Judges one node's report without the others'. */
static json_t *judge_alone(json_t *report)
{
    json_auto_t *alone = json_pack("[O]", report);
    json_t *result = failure_report(alone);
    json_object_set(result, "own", json_array_get(json_object_get(result, "each"), 0));
    return result;
}

static void combine_reports(const struct attempt *attempt)
{
    struct job *job = attempt->job;
    const struct rank_watch *watch = &attempt->watch;
    json_auto_t *report = make_node_report(attempt, ranks_ours(watch->ranks));
    json_auto_t *shared = cluster_end_round(json_incref(report));
    bool complete = shared && cluster_state().has_result;
    int signal = supervisor_stop_requests()->first;
    /* A rank that failed before the stop signal is still the cause. */
    bool by_signal = attempt->shutdown.ending == ENDING_SIGNAL && !attempt->failed_before_signal;
    if (complete && !by_signal) {
        job_take_result(job, shared);
        return;
    }
    /* Without the others' reports, a failure here may just be a result of the stop signal. */
    if (by_signal || (!watch->death_seen && !watch->abort_reason.kind))
        json_object_set_new(report, "signal", json_integer(signal));
    json_auto_t *own = judge_alone(report);
    job_take_result(job, own);
    if (signal || by_signal)
        return;
    /* A node was lost before all had reported, which must not hide what happened here. */
    job_take_result(job, shared);
    struct cause *cause = &job->cause;
    const char *here = field_text(own, "message");
    bool is_own_failure =
        watch->abort_reason.kind || !first_failure_weigh(ranks_ours(watch->ranks)).is_secondary;
    AUTO_FREE char *longer = NULL;
    if (cause->kind && *here && is_own_failure)
        longer = xformat("%s\nof this node's ranks: %s", cause->message, here);
    else if (cause->kind == CAUSE_NODE && !cause->node_stopped)
        longer = xformat("%s%s", cause->message, field_text(report, "link_errors"));
    if (longer)
        set_text(&cause->message, longer);
}

/* Where another launcher started the ranks, the cause is among them. The exit code stays. */
static void look_at_children(const struct attempt *attempt)
{
    const struct rank_watch *watch = &attempt->watch;
    struct cause *cause = &attempt->job->cause;
    bool is_of_a_rank = cause->kind >= CAUSE_EXIT && cause->kind <= CAUSE_HANG;
    if (!is_of_a_rank || cluster_has_others())
        return;
    bool is_of_a_child =
        watch->abort_reason.kind ? watch->aborted_children : ranks_children_explain(watch->ranks);
    int spawned = (int)field_int(cause->exception, "spawned");
    if (is_of_a_child) {
        int exit_code = cause->exit_code;
        json_auto_t *report = make_node_report(attempt, ranks_children(watch->ranks));
        json_auto_t *result = judge_alone(report);
        if (*field_text(result, "kind")) {
            cause_from_json(cause, result);
            job_take_error_place(attempt->job, result);
        }
        cause->exit_code = exit_code;
    } else if (attempt->ranks.count == 1 && spawned >= 0) {
        cause->rank = spawned;
    }
}

/* What torch's @record wrote. NULL for a file that is absent or was cut short. */
static json_t *error_file_load(const struct plan *plan, int local_rank)
{
    AUTO_FREE char *path = plan_error_file(plan, local_rank);
    AUTO_FREE char *content = *path ? blocking_read(path) : NULL;
    if (!content)
        return NULL;
    errno = 0;
    return decode_python_json(content);
}

/* Without a text, it removes the file. Returns NULL if writing fails. */
static void *error_file_replace(const char *path, const void *text)
{
    struct stat info;
    if (has_text(text))
        return file_replace(path, text) == 0 ? xstrdup("") : NULL;
    if (lstat(path, &info) == 0 && (!S_ISREG(info.st_mode) || unlink(path) < 0))
        file_write(path, O_TRUNC | O_NONBLOCK, ""); /* a link or a mount point stays */
    return NULL;
}

/* For each failed rank whose hook sent no exception, takes the one from its error file. */
static void error_file_read(struct attempt *attempt)
{
    errno = 0;
    FOR_EACH (rank, attempt->ranks) {
        if (errno == ETIMEDOUT || rank->hook.exception || !rank_has_died(rank))
            continue;
        json_auto_t *record = error_file_load(&attempt->plan, rank->local);
        const json_t *message = json_object_get(record, "message");
        const char *text = text_or(json_string_value(message), field_text(message, "message"));
        if (!*text)
            continue;
        AUTO_FREE char *type = copy_until(text, ": \n");
        const char *words = after_prefix(text + strlen(type), ": ");
        if (!words) {
            set_text(&type, "an error");
            words = text;
        }
        json_auto_t *exception = json_pack("{ss ss s[]}", "type", type, "text", words, "frames");
        rank_raise(rank, exception, 0);
    }
}

/* If the launcher itself has a TORCHELASTIC_ERROR_FILE: writes the cause there, or, after a
 * success, removes what an earlier attempt wrote. */
static void error_file_write_cause(const struct cause *cause, const struct plan *plan)
{
    const char *path = env_get(plan->config->env, "TORCHELASTIC_ERROR_FILE");
    if (!has_text(path))
        return;
    if (!cause->kind) {
        if (plan->membership.restarts > 0)
            free(blocking_call(error_file_replace, path, "", 1));
        return;
    }
    int local_rank = cause->rank - plan->membership.first_rank;
    json_auto_t *record = NULL;
    if (local_rank >= 0 && local_rank < plan->membership.local_ranks)
        record = error_file_load(plan, local_rank);
    if (!json_object_get(record, "message")) {
        json_decref(record);
        record = json_pack("{s{so s{ss ss}}}", "message", "message", encode_text(cause->message),
                           "extraInfo", "py_callstack", "", "timestamp",
                           make_label("%lld", (long long)time(NULL)).text);
    }
    json_object_set_new(json_object_get(record, "message"), "errorCode",
                        json_integer(cause->exit_code));
    secret_hide_in_json(record);
    AUTO_FREE char *text = encode_line(record);
    AUTO_FREE char *written = blocking_call(error_file_replace, path, text, strlen(text) + 1);
    if (!written)
        say_warning("cannot write TORCHELASTIC_ERROR_FILE '%s': %s", path, strerror(errno));
}

void attempt_find_cause(struct attempt *attempt)
{
    struct job *job = attempt->job;
    struct rank_watch *watch = &attempt->watch;
    watch_freeze(watch);
    watch_any_failed(watch);
    performance_step(&job->performance, &watch->monitor);
    measured_share(job, true);
    capture_finish(attempt->capture);
    if (attempt->failed) {
        store_explain_failure(&attempt->store);
        FOR_EACH (rank, attempt->ranks)
            set_text(&rank->output, capture_tail(attempt->capture, rank->local));
    }
    error_file_read(attempt);

    gpu_monitor_step(&watch->monitor);
    FOR_EACH (watched, watch->monitor) {
        if (!watched->finding)
            continue;
        const struct gpu *gpu = watched->gpu;
        bad_nodes_add(job->bad_nodes, watched->finding, &(struct gpu_set){&gpu, 1},
                      job->config->env);
        if (!strv_has(&job->bad_gpus, gpu->uuid))
            strv_add(&job->bad_gpus, gpu->uuid);
    }

    misuse_review_ranks(&job->misuse, watch, attempt->shutdown.ending == ENDING_SUCCESS);
    job->no_restart = why_no_restart(attempt);
    json_decref(job->ranks_report);
    job->ranks_report = ranks_as_json(watch->ranks);
    combine_reports(attempt);
    look_at_children(attempt);
    int code = attempt->holders.exit_code;
    if (!job->cause.kind && attempt->holders.failure)
        cause_set(&job->cause, code > EXIT_SIGNAL_BASE ? CAUSE_SIGNAL : CAUSE_EXIT, code,
                  "the job failed: %s", attempt->holders.failure);
    measured_end_attempt(job);
    error_file_write_cause(&job->cause, &attempt->plan);
}

void attempt_close(struct attempt *attempt)
{
    file_timer_close(attempt->timer);
    capture_free(attempt->capture, &attempt->job->unfinished_output);
    hold_close(&attempt->job->hold);
    watch_close(&attempt->watch);
    ranks_free(&attempt->ranks);
    store_close(&attempt->store);
    port_hold(&attempt->job->port);
    tmpdir_close(attempt->watch.tmpdir);
    free(attempt->log_dir);
    strv_free(&attempt->plan.overrides);
    stop_signals_free(&attempt->stop);
    children_close_scope(SCOPE_ATTEMPT);
    free(attempt->holders.failure);
    other_groups_refresh();
    attempt->job = NULL;
}

void attempt_print_plan(struct job *job)
{
    struct attempt attempt;
    make_plan(&attempt, job);
    writer_flush(1);
    for (int i = 0; i < job->allocation.ranks; i++) {
        AUTO_RANK_SPEC struct rank_spec spec = plan_rank(&attempt.plan, i);
        AUTO_TEXT struct text line = {0};
        FOR_EACH (entry, spec.variables) {
            const char *value = strchr(*entry, '=') + 1;
            text_item(&line, " ", "%.*s", (int)(value - *entry), *entry);
            text_add_quoted(&line, value);
        }
        AUTO_FREE char *command = show_command(&spec.argv);
        printf("%s %s\n", text_get(&line), command);
    }
    attempt_close(&attempt);
}
