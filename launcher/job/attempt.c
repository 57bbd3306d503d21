#include "launcher/job/attempt.h"

#include "base/secret.h"
#include "launcher/cluster/network.h"
#include "launcher/console/messages.h"
#include "launcher/console/output_loss.h"
#include "launcher/console/writer.h"
#include "launcher/job/error_file.h"
#include "launcher/job/multinode.h"
#include "launcher/job/narration.h"
#include "launcher/job/shutdown.h"
#include "launcher/job/verdict.h"
#include "launcher/process/children.h"
#include "launcher/process/other_groups.h"
#include "launcher/process/supervisor.h"
#include "launcher/ranks/log_dir.h"
#include "launcher/ranks/torch_store.h"
#include "launcher/watch/file_timer.h"
#include "launcher/watch/gpu_holders.h"
#include "launcher/watch/gpu_monitor.h"
#include "launcher/watch/hang_check.h"

#include <stdio.h>
#include <string.h>

struct attempt {
    struct job *job;
    struct plan plan;
    int number; /* of its log folder, the same on all nodes */
    char *log_dir;
    struct store store;
    struct ranks ranks;
    struct capture *capture;
    struct file_timer timer;
    struct rank_watch watch;
    struct gpu_monitor monitor;
    struct gpu_holders holders;
    struct activity activity;
    struct hang_check hang_check;
    struct shutdown shutdown;
    double finished_at; /* when this node's ranks had, while others' still ran */
    bool failed;
    bool failed_before_signal;
};

static int take_seat(struct attempt *attempt, struct membership *membership, struct error *err)
{
    struct job *job = attempt->job;
    const struct rdzv_settings *rdzv = &job->config->meeting.rdzv;
    bool listening = job->config->program != PROGRAM_NATIVE;
    if (job->cluster) {
        attempt->number = (int)field_int(job->cluster->client.start, "round") - 1;
        return cluster_take_seat(job->cluster, membership, &job->port, listening, err);
    }
    if (rdzv->most > 1) {
        say("a dry run meets no other node, and takes each to have as many ranks as this one");
        *membership = membership_foreseen(rdzv, job->allocation.ranks);
        return 0;
    }
    if (network_reserve_port(&job->port, job->config->meeting.port, listening, err) < 0)
        return -1;
    *membership =
        membership_alone(job->allocation.ranks, network_master_addr(job->config), job->port.number);
    return 0;
}

static int make_plan(struct attempt *attempt, struct job *job, struct error *err)
{
    const struct config *config = job->config;
    *attempt = (struct attempt){.job = job,
                                .number = job->outcome.attempts,
                                .shutdown = {.grace = config->shutdown_timeout,
                                             .longest_grace = config->longest_shutdown,
                                             .linger = config->linger,
                                             .longest_linger = config->longest_linger,
                                             .adopts = config->exec}};
    struct membership membership;
    if (take_seat(attempt, &membership, err) < 0)
        return -1;
    attempt->plan = (struct plan){
        .config = config,
        .allocation = &job->allocation,
        .program = config->files.program,
        .job_id = job->id.text,
        .run_id = job->run_id,
        .membership = membership,
        .attempt = job->cluster ? (int)field_int(job->cluster->client.start, "restarts")
                                : job->outcome.attempts,
        .max_restarts = job_max_restarts(job),
        .run_folder = job->run_folder,
        .wants_error_files = !logs_are_refused(&config->output),
        .workaround = &job->workaround,
        .unset = &job->unset,
    };
    return 0;
}

static const struct tmpdir *make_folders(struct attempt *attempt)
{
    struct plan *plan = &attempt->plan;
    if (plan->run_folder) {
        plan->log_dir = attempt->log_dir =
            xformat("%s/attempt_%d", plan->run_folder, attempt->number);
        if (logs_make_attempt_folder(plan->run_folder, plan->log_dir, plan->membership.local_ranks))
            plan->error_dir = plan->log_dir;
    }
    return tmpdir_open(plan, attempt->number);
}

static char *show_command(const struct strv *argv)
{
    AUTO_STRV struct strv words = secret_hide_in_words(argv->items);
    return strv_command(&words);
}

static int start(struct attempt *attempt, struct error *err)
{
    struct job *job = attempt->job;
    const struct membership *member = &attempt->plan.membership;
    const struct tmpdir *tmpdir = make_folders(attempt);
    if (supervisor_check_stop(err) < 0)
        return -1;
    AUTO_RANK_SPEC struct rank_spec first = plan_rank(&attempt->plan, 0);
    AUTO_FREE char *command = show_command(&first.argv);
    AUTO_FREE char *share =
        xformat(" of %d, as node %d of %d,", member->world_size, member->node_rank, member->nodes);
    say("starting %d rank%s%s at %s:%d: %.300s%s", member->local_ranks,
        plural((size_t)member->local_ranks), job->cluster ? share : "", member->master_addr,
        member->master_port, command, strlen(command) > 300 ? "..." : "");
    writer_flush(0.02); /* so that our lines come before the ranks' */
    if (job->config->program != PROGRAM_NATIVE && member->node_rank == 0 &&
        store_start(&attempt->store, job->python, job->env.items, &job->port, err) < 0)
        return -1;
    watch_open(&attempt->watch, &attempt->plan, &attempt->ranks, tmpdir);
    gpu_monitor_start(&attempt->monitor, &job->allocation, &job->inventory, job->env.items);
    if (job->config->exec)
        gpu_holders_follow(&attempt->holders);
    file_timer_open(&attempt->timer, job->config->env, attempt->plan.tmpdir);
    attempt->plan.timer_file = attempt->timer.path;
    attempt->capture = capture_new(&attempt->plan);
    return ranks_start(&attempt->ranks, &attempt->plan, attempt->capture, err);
}

static void observe_cluster(struct attempt *attempt, struct observation *seen)
{
    struct cluster *cluster = attempt->job->cluster;
    const struct client *client = &cluster->client;
    bool running = attempt->shutdown.phase == PHASE_RUNNING;
    if (!seen->ranks && !seen->rank_descendants && !cluster->idle) {
        bool finished = running && !ranks_first_failed(&attempt->ranks);
        cluster_idle(cluster, finished);
        attempt->finished_at = finished ? seen->now : 0;
    }
    seen->elsewhere =
        client->link && !client->quiet &&
        (attempt->store.helper.child.running || (running && !seen->failed && !seen->signal));
    if (running && seen->elsewhere && attempt->finished_at > 0 &&
        seen->now > attempt->finished_at + 2) {
        say("this node's ranks have finished; waiting for the other nodes");
        attempt->finished_at = 0;
    }
    /* The ranks here may be waiting for the one that writes the checkpoint. */
    cluster->client.writing = attempt->shutdown.phase == PHASE_STOPPING && seen->writing;
    seen->writing |=
        attempt->shutdown.phase == PHASE_STOPPING && client->link && client->others_write;
    if (client->cut_off)
        seen->ctrl_cs = 2;
}

static struct observation observe(struct attempt *attempt)
{
    const struct stop_requests *stop = supervisor_stop_requests();
    struct observation seen = {
        .now = loop_now(),
        .ranks = ranks_running(&attempt->ranks),
        .failed = attempt->failed,
        .signal = stop->latest,
        .ctrl_cs = stop->ctrl_cs,
        .anything = children_remain(),
    };
    if (!seen.ranks) {
        struct orphan_count orphan_count = children_count_orphans();
        seen.rank_descendants = orphan_count.rank_descendants;
        seen.orphans = orphan_count.orphans;
        seen.runnable = orphan_count.runnable;
        gpu_monitor_step(&attempt->monitor, &attempt->watch);
    }
    enum phase phase = attempt->shutdown.phase;
    if (attempt->shutdown.adopts && (phase == PHASE_RUNNING || phase == PHASE_LINGERING)) {
        gpu_holders_step(&attempt->holders, &attempt->monitor, seen.ranks > 0);
        seen.training = attempt->holders.any;
    }
    struct activity *activity = &attempt->activity;
    if (phase == PHASE_STOPPING || (phase == PHASE_LINGERING && !seen.training))
        activity_step(activity, phase == PHASE_STOPPING, seen.now);
    seen.writing = activity->writing;
    seen.computing = activity->computing;
    if (attempt->job->cluster)
        observe_cluster(attempt, &seen);
    return seen;
}

static void note_cut_off(struct outcome *outcome, bool killing)
{
    size_t count;
    AUTO_FREE struct proc *left = children_list(true, &count);
    for (size_t i = 0; i < count; i++) {
        outcome_note_cut_off(outcome, &left[i]);
        if (killing && children_filter_has_output(&left[i]))
            output_note_loss("%s (pid %d) had not passed all of it on", left[i].name, left[i].pid);
    }
}

static void act(struct attempt *attempt, unsigned actions)
{
    struct outcome *outcome = &attempt->job->outcome;
    narrate(&attempt->shutdown, &attempt->ranks, &attempt->activity, attempt->job->cluster != NULL,
            actions);
    if (actions & (ACTION_SAY_LINGER_OVER | ACTION_SAY_KILLING))
        note_cut_off(outcome, actions & ACTION_SAY_KILLING);
    if (actions & ACTION_STOP_RANKS) {
        children_on_orphan_end(NULL, NULL); /* from now on a failure is our doing */
        loop_pause_clock(false);            /* or after Ctrl-Z here the grace would never run out */
        watch_freeze(&attempt->watch);
        ranks_stop(&attempt->ranks, attempt->shutdown.signal);
    }
    if (actions & (ACTION_STOP_ORPHANS | ACTION_STOP_DESCENDANTS))
        children_stop_orphans(attempt->shutdown.signal, !(actions & ACTION_STOP_ORPHANS));
    if (actions & ACTION_KILL_GPU_HOLDERS)
        gpu_holders_kill(&attempt->holders, &attempt->monitor, outcome);
    if (actions & ACTION_KILL)
        children_kill();
    if (actions & ACTION_ABANDON)
        children_abandon();
}

static void look_after_ranks(struct attempt *attempt)
{
    job_step(attempt->job, &attempt->watch);
    file_timer_step(&attempt->timer, &attempt->watch);
    /* With no rank left there is nobody to hear, and an undecided failure is still one. */
    attempt->failed = watch_step(&attempt->watch) ||
                      (!ranks_running(&attempt->ranks) && ranks_first_failed(&attempt->ranks));
    attempt->failed_before_signal |=
        attempt->watch.death_seen && !supervisor_stop_requests()->first;
    if (!attempt->watch.death_seen)
        hang_check_step(&attempt->hang_check, &attempt->watch, attempt->job->cluster);
    attempt->failed |= attempt->watch.abort_reason.kind != NULL;
    if (attempt->job->cluster && !supervisor_stop_requests()->first)
        attempt->failed |= cluster_sync_failure(attempt->job->cluster, &attempt->watch);
    store_watch(&attempt->store);
    attempt->watch.store_death = attempt->store.death;
    if (attempt->store.gone && (attempt->store.death || port_has_caller(&attempt->job->port)))
        watch_store_gone(&attempt->watch);
    gpu_monitor_step(&attempt->monitor, &attempt->watch);
    gpu_monitor_revive(&attempt->monitor);
}

static void supervise(struct attempt *attempt)
{
    for (;;) {
        if (attempt->shutdown.phase == PHASE_RUNNING ||
            (attempt->shutdown.phase == PHASE_LINGERING && attempt->shutdown.adopted))
            look_after_ranks(attempt);
        struct observation seen = observe(attempt);
        act(attempt, shutdown_step(&attempt->shutdown, &seen));
        if (attempt->shutdown.phase == PHASE_DONE)
            return;
        supervisor_wait(shutdown_wake(&attempt->shutdown, loop_now()));
    }
}

static bool is_hopeless(const struct attempt *attempt)
{
    for (int i = 0; i < attempt->ranks.count; i++)
        if (attempt->ranks.items[i].child.exec_errno)
            return true;
    const struct abort_reason *abort_reason = &attempt->watch.abort_reason;
    return children_any_abandoned() || (abort_reason->who && abort_reason->who->in_kernel &&
                                        attempt->job->config->limits.stuck > 0);
}

static void conclude(struct attempt *attempt)
{
    struct job *job = attempt->job;
    watch_freeze(&attempt->watch);
    watch_sync(&attempt->watch);
    capture_finish(attempt->capture);
    for (int i = 0; attempt->failed && i < attempt->ranks.count; i++)
        attempt->watch.states[i].output = capture_tail(attempt->capture, i);
    error_file_read(&attempt->watch);
    gpu_monitor_step(&attempt->monitor, &attempt->watch);
    misuse_review_ranks(&job->misuse, &attempt->watch, attempt->shutdown.ending == ENDING_SUCCESS);
    job->no_restart |= is_hopeless(attempt);
    /* A signal that cuts the inquest short does not undo the failure before it. */
    verdict_reach(job, &attempt->watch, &attempt->monitor.xids,
                  attempt->shutdown.ending == ENDING_SIGNAL && !attempt->failed_before_signal);
    if (!job->outcome.cause.kind && attempt->holders.failure)
        outcome_set_cause(&job->outcome, attempt->holders.exit_code,
                          attempt->holders.exit_code > EXIT_SIGNAL_BASE ? "signal" : "exit",
                          xformat("the job failed: %s", attempt->holders.failure));
    error_file_pass_up(&job->outcome, &attempt->plan);
}

static void release(struct attempt *attempt)
{
    gpu_monitor_close(&attempt->monitor);
    file_timer_close(&attempt->timer);
    capture_free(attempt->capture);
    hang_check_close(&attempt->hang_check);
    watch_close(&attempt->watch);
    ranks_free(&attempt->ranks);
    store_close(&attempt->store);
    port_hold(&attempt->job->port);
    tmpdir_close();
    free_at(&attempt->log_dir);
    activity_free(&attempt->activity);
    children_reset();
    gpu_holders_free(&attempt->holders);
    other_groups_refresh();
}

int attempt_run(struct job *job, struct error *err)
{
    struct attempt attempt;
    int result = make_plan(&attempt, job, err) < 0 ? -1 : start(&attempt, err);
    if (result == 0) {
        job->outcome.attempts++;
        supervise(&attempt);
        conclude(&attempt);
    } else if (attempt.capture) {
        supervisor_kill_children(5);
        capture_finish(attempt.capture);
    }
    release(&attempt);
    return result;
}

int attempt_print_plan(struct job *job, struct error *err)
{
    struct attempt attempt;
    int result = make_plan(&attempt, job, err);
    writer_flush(1);
    for (int i = 0; result == 0 && i < job->allocation.ranks; i++) {
        AUTO_RANK_SPEC struct rank_spec spec = plan_rank(&attempt.plan, i);
        AUTO_TEXT struct text line = {0};
        for (size_t j = 0; j < spec.variables.count; j++) {
            const char *entry = spec.variables.items[j];
            const char *value = strchr(entry, '=') + 1;
            text_item(&line, " ", "%.*s", (int)(value - entry), entry);
            text_add_quoted(&line, value);
        }
        AUTO_FREE char *command = show_command(&spec.argv);
        printf("%s %s\n", text_get(&line), command);
    }
    release(&attempt);
    return result;
}
