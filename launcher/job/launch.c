/* The order of a launch, for `run` and `exec` alike:
 *
 *     configure -> take GPUs -> meet -> check -> start -> watch -> decide -> report
 *                                         ^                          |
 *                                         +-------- restart ---------+
 *
 * Where they can be held, the ranks import during the check, and "start" releases them.
 *
 * The steps are below in that order, and run_steps at the end calls them. They are sequential code,
 * so that a launch and a restart read from top to bottom. */
#include "launcher/job/launch.h"

#include "base/host.h"
#include "health/ranks/reports.h"
#include "launcher/check/bad_nodes.h"
#include "launcher/check/multinode.h"
#include "launcher/check/preflight.h"
#include "launcher/cluster/host_node.h"
#include "launcher/cluster/network.h"
#include "launcher/console/console.h"
#include "launcher/gpus/query.h"
#include "launcher/job/attempt.h"
#include "launcher/job/control_server.h"
#include "launcher/job/detach.h"
#include "launcher/job/gpus.h"
#include "launcher/job/nodes.h"
#include "launcher/job/notify.h"
#include "launcher/job/queued_script.h"
#include "launcher/job/status.h"
#include "launcher/process/front.h"
#include "launcher/process/supervisor.h"
#include "launcher/queue/queue.h"
#include "launcher/ranks/capture.h"
#include "launcher/ranks/plan.h"

#define SECONDS_TO_END_IMPORTS 1 /* after a failed check, before they are interrupted */

/* The pause before a restart, in seconds. */
#define QUICK_FAILURE 10 /* an attempt that fails within this time may be part of a crash loop */
#define QUICK_FAILURES_WITHOUT_PAUSE 5
#define SHORT_OUTAGE 5
#define LONGEST_PAUSE 60

/* 1. Configure: look up the files that the command line names. This comes before the launcher's
 * processes start, so Ctrl-C ends it if a file system stalls, and a mistake changes nothing. */
static int configure(struct job *job, struct error *err)
{
    const struct config *config = job->config;
    AUTO_FREE char *why_no_python = NULL;
    if (!config->command.count)
        return FAIL(
            err, EXIT_USAGE,
            config->exec
                ? "no command was given; try gpulaunch exec --gpus 0,1 bash train.sh"
                : "no script was given; try gpulaunch --gpus 0,1 train.py, or gpulaunch --help");
    if (config->report &&
        !(job->report = result_file_check("--report", config->report, config->env, err)))
        return -1;
    if (config->hosts.count) { /* the files need not be on this machine */
        program_find_python_to_check(config, &job->python, &why_no_python, err);
        return 0;
    }
    if (program_check_libraries(&config->check, err) < 0)
        return -1;
    if (config->exec && program_find_python_to_check(config, &job->python, &why_no_python, err) < 0)
        return -1;
    if (!(job->program = program_find(config, err)))
        return -1;
    bool is_python = config->program != PROGRAM_NATIVE;
    if (is_python)
        job->python = xstrdup(job->program);
    job->script_checksum = program_checksum(config);
    if (is_python && config->meeting.rdzv.most > 1)
        job->python_identity = program_identify(job->program);
    /* Fail now, and not after a long wait for GPUs. */
    return config->sharing.wait >= 0 ? logs_check_folder(config, err) : 0;
}

/* Starts early, so that it runs while the GPUs are read. The check needs its result. A round that
 * was stopped before the check leaves it open. */
static void start_library_search(struct job *job)
{
    bool is_needed = job->config->check.enabled && !job->config->dry_run && job->python;
    if (is_needed && !job->library_search.name)
        query_libraries(&job->library_search, job->python, job->config->env);
}

/* 2. Take GPUs: choose them and reserve them, after a wait if that is asked for. */
static int take_gpus(struct job *job, json_t *versions, struct error *err)
{
    const struct config *config = job->config;
    if (network_check_interfaces(config, err) < 0) /* before a wait, and not after it */
        return -1;
    if (config->sharing.wait >= 0 && !config->dry_run &&
        queued_script_check(versions, job, err) < 0)
        return -1;
    if (config->gpus && config->sharing.wait < 0) /* the check is sure to run, and soon */
        start_library_search(job);
    if (gpus_take(job, err) < 0)
        return -1;
    if (job_status_check_rerun(job, err) < 0)
        return -1;
    gpus_use(job);
    misuse_review_count(config, &job->allocation);
    return 0;
}

/* 3. Meet: make the job known to `gpulaunch ps`, and begin to connect to the other nodes. */
static int meet(struct job *job, struct error *err)
{
    misuse_review_settings(job->config);
    if (logs_make_run_folder(&job->run_folder, job->config, job->allocation.ranks, job->run_id,
                             err) < 0)
        return -1;
    job_status_starting(job);
    nodes_meet(job, job->allocation.ranks);
    return 0;
}

/* 4. Check. First comes what needs no all-reduce. A pass is never remembered, since a GPU can fail
 * between two starts. */
static int review_gpus(struct job *job, struct error *err)
{
    struct local_check *check = &job->checked;
    bool first = !check->config;
    timeline_enter(&job->timeline, TIME_CHECKING);
    local_check_open(check, job->config, &job->inventory, job->python);
    local_check_set_env(check, job->env.items, &job->fixes);
    check->allocation = &job->allocation;
    check->began = job->check_began;
    check->bad_nodes = job->bad_nodes;
    check->library_search = &job->library_search;
    check->plan.hold = &job->hold;
    return first || job->allocation.used.count ? preflight_review(check, err) : 0;
}

/* This node's own all-reduce, unless it has run. With --gpus auto, a GPU that fails is replaced. */
static int test_gpus(void *context, struct error *err)
{
    struct job *job = context;
    for (struct gpu_moves moves = {0};;) {
        int result = preflight_allreduce(&job->checked, &job->fixes, err);
        job_make_env(job);
        if (job->checked.summary) {
            json_decref(job->allreduce_report);
            job->allreduce_report = json_incref(job->checked.summary);
        }
        if (result == 0)
            return 0;
        if (job->config->sharing.auto_count)
            hold_dismiss(&job->hold);
        if (!gpus_move_after_check(job, &moves, err))
            return -1;
        gpus_use(job);
        job_status_starting(job);
        if (review_gpus(job, err) < 0)
            return -1;
    }
}

/* An elastic job that runs must not be stopped for a faulty newcomer. */
static int review_before_joining(struct job *job, struct error *err)
{
    if (gpus_are_provisional(job) && job->reserved.was_released)
        return 0;
    if (review_gpus(job, err) < 0)
        return -1;
    bool is_elastic = rdzv_is_elastic(&job->config->meeting.rdzv);
    if (job->checked.is_due && is_elastic && !job->attempts && cluster_may_have_begun())
        return test_gpus(job, err);
    return 0;
}

/* Returns once all nodes have joined the round, and have GPUs. */
static int join(struct job *job, struct error *err)
{
    for (enum gathering gpus = GPUS_LATE; gpus == GPUS_LATE;) {
        if (supervisor_check_stop(err) < 0 || (gpus = gpus_gather(job, err)) == GPUS_FAILED)
            return -1;
        if (job->record.state == JOB_QUEUED)
            job_status_starting(job);
        if (gpus == GPUS_KEPT)
            break;
        gpus_use(job);
        if (review_gpus(job, err) < 0 || (gpus == GPUS_LATE && test_gpus(job, err) < 0))
            return -1;
    }
    timeline_enter(&job->timeline, TIME_CHECKING);
    return 0;
}

static int find_place(struct job *job, struct error *err)
{
    return cluster_place(job->config, job->allocation.ranks, &job->port, &job->membership, err);
}

/* The ranks will start again, so their imports may finish what they download or compile. */
static void dismiss(void *context)
{
    struct attempt *attempt = context;
    say_verbose("ending the ranks, which have only imported");
    attempt_cancel(attempt, attempt->job->config->shutdown_timeout);
}

/* The ranks start as soon as their numbers and variables are known, and import meanwhile. */
static int check(struct job *job, struct attempt *attempt, struct error *err)
{
    AUTO_MULTINODE struct multinode nodes = {&job->checked, &job->interfaces, test_gpus, job,
                                             .err = err};
    bool is_alone = !cluster_has_others();
    if (!is_alone)
        job->checked.began = loop_now(); /* the wait for the other nodes is no part of it */
    if (multinode_choose_interfaces(&nodes) < 0 || find_place(job, err) < 0)
        return -1;
    bool has_probe = job->checked.is_due || (!is_alone && job->checked.summary);
    if (has_probe && attempt_start_held(attempt, job, dismiss, err) < 0)
        return -1;
    /* One all-reduce across the nodes tests each node too, but does not measure it. */
    if ((is_alone || job->config->check.min_busbw > 0) && test_gpus(job, err) < 0)
        return -1;
    return multinode_check_launch(&nodes, &job->cluster_report);
}

/* 5. Start the ranks, and 6. watch them until nothing of them is left. */
static int run_attempt(struct job *job, json_t *versions, struct error *err)
{
    struct attempt attempt = {0};
    if (join(job, err) < 0)
        return -1;
    queued_script_compare(versions);
    int result = check(job, &attempt, err);
    question_close(&job->library_search);
    if (result == 0) {
        timeline_enter(&job->timeline, TIME_STARTING);
        result = attempt_start(&attempt, job, err);
    }
    if (result < 0) {
        attempt_cancel(&attempt, SECONDS_TO_END_IMPORTS);
        return -1;
    }
    double began = clock_now();
    attempt_watch(&attempt);
    job->attempt_seconds = clock_now() - began;
    attempt_find_cause(&attempt);
    AUTO_NUMBERS struct numbers ranks = ranks_pids(&attempt.ranks);
    attempt_close(&attempt);
    memory_confirm_release(&job->allocation.used, &ranks, job->env.items,
                           job->config->check.timeout);
    return 0;
}

/* Says why the job ends although it has restarts left. */
static void explain_repetition(struct job *job)
{
    bool has_restarts = cluster_state().next_restart < job_max_restarts();
    if (!job->error_repeated || !job->cause.kind || !has_restarts)
        return;
    AUTO_FREE char *message = job->cause.message;
    job->cause.message = xformat(
        "%s\nnot restarted (--restart-on fault): the attempt before had the same %s, and no "
        "progress came between",
        message, job->cause.exception ? "error at the same place" : "exit code");
}

/* 7. Decide. Returns 1 if the job continues, 0 if it has ended, or -1. */
static int decide(struct job *job, struct error *err)
{
    const struct cause *cause = &job->cause;
    bool out_of_time = cause->kind == CAUSE_TIME_LIMIT;
    enum next_action next = cluster_next_action(cause->kind, out_of_time || job->error_repeated);
    if (next == NEXT_END) {
        explain_repetition(job);
        return 0;
    }
    /* Ranks that were stopped only because the set of nodes changed have not finished. */
    if (supervisor_stop_requests()->first)
        return cause->kind ? 0 : supervisor_check_stop(err);
    if (job->no_restart && !out_of_time) {
        error_set(err, EXIT_SETUP, "%s", job->no_restart);
        if (!cause->kind)
            return -1;
        say_always("%s: %s", cluster_has_others() ? "leaving the job" : "not restarting",
                   err->text);
        cluster_leave(err); /* the others go on, and this node keeps its own cause */
        return 0;
    }
    job->last_error_place = job->error_place;
    if (next == NEXT_NEW_NODES) {
        say_always("the set of nodes changed; restarting the ranks");
        notify_restart(job, "the set of nodes changed");
        job->quick_failures = 0;
        return 1;
    }
    job->quick_failures = job->attempt_seconds < QUICK_FAILURE ? job->quick_failures + 1 : 0;
    say_failure("%s", cause->message);
    say_always("restarting the ranks (restart %d of %d)", cluster_state().next_restart,
               job_max_restarts());
    notify_restart(job, cause->message);
    return 1;
}

static double doubled(double seconds, int times)
{
    return fmin(LONGEST_PAUSE, ldexp(seconds, times));
}

/* Returns its length in seconds. */
static double announce_pause(const struct job *job)
{
    int doublings = job->quick_failures - QUICK_FAILURES_WITHOUT_PAUSE;
    double in_crash_loop = doublings < 0 ? 0 : doubled(1, doublings);
    /* Any error may come from an outage, and two attempts in the same second cannot tell. */
    double for_outage = 0;
    if (job->config->restart_on_fault && job->error_place)
        for_outage =
            doubled(SHORT_OUTAGE, job->error_place == PLACE_OF_OUTAGE ? job->attempts - 1 : 0);
    if (for_outage > in_crash_loop)
        say_always("the error may come from a short outage; pausing for %s",
                   show_duration(for_outage).text);
    else if (in_crash_loop > 0)
        say_always("the last %d attempts each failed within %d s; pausing for %s",
                   job->quick_failures, QUICK_FAILURE, show_duration(in_crash_loop).text);
    return fmax(for_outage, in_crash_loop);
}

/* The pause is in real time, since an outage also passes while the job is suspended. */
static int back_off(struct job *job, struct error *err)
{
    double pause = announce_pause(job);
    if (pause > 0)
        job_status_refresh(job);
    double until = clock_now() + pause;
    while (loop_now() < job_deadline(job)) {
        if (clock_now() >= until || cluster_state().over)
            return 0;
        if (supervisor_check_stop(err) < 0)
            return -1;
        supervisor_wait(fmin(loop_now() + until - clock_now(), job_deadline(job)));
        notify_step(job);
    }
    return FAIL(err, EXIT_TIMEOUT, "cannot restart: --time-limit has run out");
}

/* 8. Restart. The GPUs are read again: one may have failed, and someone may have taken one. */
static int prepare_restart(struct job *job, struct error *err)
{
    timeline_restart(&job->timeline);
    if (back_off(job, err) < 0)
        return -1;
    if (!job->allocation.used.count || job->reserved.was_released)
        return 0;
    start_library_search(job);
    int ranks = job->allocation.ranks;
    int moved = gpus_renew(job, "has gone bad", err);
    if (moved < 0)
        return FAIL(err, err->exit_code == EXIT_USAGE ? EXIT_SETUP : err->exit_code,
                    "cannot restart: %s", err->text);
    job_make_env(job);
    if (job->allocation.ranks != ranks)
        return FAIL(
            err, EXIT_SETUP,
            "cannot restart: the job had %d GPUs, and now %d answer; see nvidia-smi and dmesg",
            ranks, job->allocation.ranks);
    if (moved)
        job_status_starting(job);
    return 0;
}

/* 9. Report. The GPUs are free by now, so a wait here delays nothing but the exit. */
static void report(struct job *job)
{
    struct cause *cause = &job->cause;
    gpu_holders_list_servers();
    capture_await_files(job->unfinished_output);
    if (!cause->kind)
        supervisor_flush_output();
    if (!cause->kind && output_loss())
        cause_set(cause, CAUSE_OUTPUT, EXIT_SETUP,
                  "the ranks succeeded, but some of their output is lost: %s", output_loss());
    if (cause->kind && cause->kind != CAUSE_INTERRUPTED && !job->config->hosts.count)
        bad_nodes_advise(&cause->message, job->bad_nodes, job->config->env);
    job_status_conclude(job);
    if (job->config->is_host_node)
        job_status_tell_end(job);
    bool wants_report = job->report && !job->config->dry_run;
    if (wants_report && (result_file_has_begun(job->report) || cause->exit_code != EXIT_USAGE))
        job_status_write_report(job);
    job_status_say_summary(job);
    if (cause->kind)
        (cause_is_stop(cause) ? say_always : say_failure)("%s", cause->message);
    supervisor_flush_output();
    job_status_ended(job);
}

/* Fills job->cause. Fails if the ranks could not be started. */
static int run_steps(struct job *job, struct error *err)
{
    json_auto_t *versions = json_object(); /* of the files that a queued job names */
    if (take_gpus(job, versions, err) < 0)
        return nodes_take_result(job, err); /* the job may have ended while this node waited */
    if (job->config->dry_run) {
        if (find_place(job, err) < 0)
            return -1;
        attempt_print_plan(job);
        return 0;
    }
    if (meet(job, err) < 0)
        return -1;
    for (;;) {
        if (review_before_joining(job, err) < 0)
            return -1;
        if (run_attempt(job, versions, err) < 0 && nodes_take_result(job, err) < 0)
            return -1;
        int continues = decide(job, err);
        if (continues <= 0)
            return continues;
        if (prepare_restart(job, err) < 0)
            return -1;
    }
}

static void note_failure(struct job *job, const struct error *err)
{
    AUTO_FREE char *limit = job_describe_time_limit(job);
    if (err->exit_code == EXIT_TIMEOUT && loop_now() >= job_deadline(job))
        cause_set(&job->cause, CAUSE_TIME_LIMIT, EXIT_TIMEOUT, "%s", limit);
    else
        cause_set(&job->cause, err->exit_code > EXIT_SIGNAL_BASE ? CAUSE_INTERRUPTED : CAUSE_CHECK,
                  err->exit_code, "%s", err->text);
    question_close(&job->library_search);
    nodes_leave(job, err);
}

/* All but the first step run in the supervisor. */
static int supervise(void *context, struct error *err)
{
    struct job *job = context;
    job->bad_nodes = json_array();
    nodes_open(job);
    timeline_enter(&job->timeline, TIME_CHECKING);
    if (job->run(job, err) < 0)
        note_failure(job, err);
    notify_choose_last_sender(job);
    cluster_disconnect();
    supervisor_kill_children(SCOPE_ATTEMPT, 5);
    reservation_release(&job->reserved);
    port_release(&job->port);
    report(job);
    notify_end(job);
    supervisor_kill_children(SCOPE_JOB, 5);
    return job->cause.exit_code; /* the supervisor exits now, so nothing is freed */
}

int launch_with(const struct config *config, int (*run)(struct job *, struct error *),
                struct error *err)
{
    struct label uuid = random_uuid();
    const char *run_id = config->meeting.run_id ? config->meeting.run_id : uuid.text;
    struct job job = {.config = config,
                      .run_id = run_id,
                      .run = run,
                      .port = PORT_NONE,
                      .began = -1,
                      .to_shell = -1};
    struct supervision supervision = {supervise,
                                      &job,
                                      config->stop_signals,
                                      config->longest_shutdown,
                                      config->env,
                                      config->meeting.slurmstepd};
    job.id = make_label("%.8s", text_or(host_node.id, random_uuid().text));
    queue_arrive(job.id.text);
    int result = configure(&job, err);
    if (result == 0 && config->sharing.detach && !config->dry_run)
        result = detach_run(&supervision, job.id.text, &job.to_shell, err);
    else if (result == 0 && program_is_interactive(config))
        result = front_run_interactive(&supervision);
    else if (result == 0)
        result = front_run(&supervision);
    free(job.program);
    free(job.python);
    free(job.python_identity);
    return result;
}

int launch(const struct config *config, struct error *err)
{
    return launch_with(config, run_steps, err);
}
