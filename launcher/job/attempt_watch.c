/* The loop of a running attempt: watch the ranks, tell launcher/job/shutdown.h what is alive, and
 * do the actions that it returns. */
#include "health/ranks/blame.h"
#include "launcher/job/attempt.h"
#include "launcher/job/control_server.h"
#include "launcher/job/notify.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"

#define SECONDS_BEFORE_SAYING_FINISHED 2
#define SECONDS_AFTER_SIGINT 10
#define MOST_RANKS_SHOWN 8

/* Reports a failure here to the other nodes. Returns whether our ranks must stop. */
static bool sync_failure(struct rank_watch *watch)
{
    /* If the ranks have never reported, we cannot know that they make no progress. */
    struct last_progress last = watch_progress(watch);
    cluster_set_stalled_for(last.is_armed ? loop_now() - last.moved_at : 0);
    /* After a hang, as after a secondary error, other nodes' ranks are asked before they stop. */
    if (watch->abort_reason.kind)
        cluster_report_failure(watch->abort_reason.kind == CAUSE_HANG);
    else if (watch->death_seen)
        cluster_report_failure(first_failure_weigh(ranks_ours(watch->ranks)).is_secondary);
    struct round_status state = cluster_state();
    if (state.over || !state.stopping)
        return state.over;
    return !state.secondary || watch_collect_errors(watch);
}

/* Ends the attempt if a rank waits for a store that will never answer. */
static void check_store(struct attempt *attempt)
{
    struct store *store = &attempt->store;
    store_watch(store);
    if (store->stage != STORE_GONE ||
        !(store->death || port_has_pending_connection(&attempt->job->port)))
        return;
    /* Only a rank that is joining counts: a waiting connection could be a port scanner's. */
    FOR_EACH (rank, attempt->ranks)
        if (rank->hook.phase == RANK_JOINING && loop_now() > rank->moved_at + SECONDS_FOR_STACKS)
            watch_abort(&attempt->watch, store->death ? CAUSE_STORE : CAUSE_CHECK, -1,
                        "rank %d waits for PyTorch's store, which has ended; see the warning above",
                        rank->number);
}

/* Without --gpus or --wait a job may use few of the GPUs that it sees, or none. It keeps those that
 * it does use, so that --max-gpus counts them. */
static void release_unused_gpus(struct attempt *attempt)
{
    struct job *job = attempt->job;
    bool keeps_all = job->allocation.chosen || job->config->sharing.wait >= 0;
    if (keeps_all || job->has_settled || clock_now() < job->timeline.since + SECONDS_TO_SETTLE)
        return;
    job->has_settled = true;
    const struct job_snapshot *all = children_snapshot();
    const struct gpu_monitor *monitor = &attempt->watch.monitor;
    FOR_EACH (watched, *monitor) {
        bool used = false;
        FOR_EACH (rank, attempt->ranks)
            used |= rank->gpu == watched->gpu && (rank->uses_gpu || rank->hook.uses_cuda);
        FOR_EACH (process, *all)
            used |= gpu_monitor_find(monitor, process->proc.pid) == watched;
        if (!used)
            reservation_release_gpu(&job->reserved, watched->gpu->uuid);
    }
}

static void watch_ranks(struct attempt *attempt)
{
    struct job *job = attempt->job;
    struct rank_watch *watch = &attempt->watch;
    misuse_review_ranks(&job->misuse, watch, false);
    job_status_running(job, watch->ranks);
    job_status_note_stall(job, &watch->heartbeat);
    control_step(job->control, watch);
    if (job->began < 0)
        job->began = loop_now();
    bool runs = ranks_running(watch->ranks) || job->config->exec;
    if (loop_now() >= job_deadline(job) && runs && !watch_any_failed(watch)) {
        AUTO_FREE char *text = job_describe_time_limit(job);
        watch_abort(watch, CAUSE_TIME_LIMIT, -1, "%s", text);
    }
    notify_step(job);
    release_unused_gpus(attempt);
    file_timer_step(attempt->timer, watch);
    attempt->failed = watch_step(watch);
    attempt->failed_before_signal |= watch->death_seen && !supervisor_stop_requests()->first;
    if (!watch->death_seen && !watch->abort_reason.kind && watch->collecting_since == 0) {
        AUTO_FREE char *warning = hang_check_step(&attempt->hang_check, watch);
        if (warning)
            notify_stall(job, warning);
    }
    /* With no rank left, no more errors can come, and the attempt would count as a success. */
    if (!ranks_running(watch->ranks))
        attempt->failed |= watch->death_seen || watch->abort_reason.kind;
    if (!supervisor_stop_requests()->first)
        attempt->failed |= sync_failure(watch);
    check_store(attempt);
    gpu_monitor_restart_if_killed(&watch->monitor);
}

static void observe_cluster(struct attempt *attempt, struct observation *seen)
{
    struct round_status state = cluster_state();
    bool running = attempt->shutdown.phase == PHASE_RUNNING;
    bool stopping = attempt->shutdown.phase == PHASE_STOPPING;
    bool has_processes = seen->ranks || (stopping && seen->orphans);
    if (!has_processes && !state.idle) {
        bool finished = running && !watch_any_failed(&attempt->watch);
        cluster_idle(finished);
        attempt->finished_at = finished ? seen->now : 0;
    }
    bool is_healthy = running && !seen->failed && !seen->signal;
    seen->elsewhere = state.others_run && (is_healthy || store_is_hosted(&attempt->store));
    bool has_waited = attempt->finished_at > 0 &&
                      seen->now > attempt->finished_at + SECONDS_BEFORE_SAYING_FINISHED;
    if (running && seen->elsewhere && has_waited) {
        say("this node's ranks have finished; waiting for the other nodes");
        attempt->finished_at = 0;
    }
    /* The ranks here may be waiting for the one that writes the checkpoint. */
    cluster_set_writing(stopping && (seen->writing || seen->saving));
    seen->writing |= stopping && state.others_write;
    if (state.cut_off)
        seen->ctrl_cs = 2;
}

static struct observation observe(struct attempt *attempt)
{
    const struct stop_requests *stop = supervisor_stop_requests();
    struct observation seen = {
        .now = loop_now(),
        .ranks = ranks_running(&attempt->ranks),
        .failed = attempt->failed,
        .saving = attempt->stop.awaited || attempt->stop.spared.count,
        .signal = stop->latest,
        .ctrl_cs = stop->ctrl_cs,
        .anything = children_remain(SCOPE_ATTEMPT),
    };
    if (!seen.ranks)
        seen.orphans = children_orphans();
    enum phase phase = attempt->shutdown.phase;
    if (attempt->shutdown.adopts && (phase == PHASE_RUNNING || phase == PHASE_LINGERING)) {
        gpu_holders_step(&attempt->holders, &attempt->watch.monitor, seen.ranks > 0);
        seen.training = attempt->holders.any;
    }
    struct activity *activity = &attempt->activity;
    if (phase == PHASE_STOPPING || (phase == PHASE_LINGERING && !seen.training))
        activity_step(activity, phase == PHASE_STOPPING, watch_peers(&attempt->watch), seen.now);
    if (phase < PHASE_STOPPING)
        saving_follow(seen.now);
    seen.writing = activity->writing;
    seen.computing = activity->computing;
    return seen;
}

/* Tells the user what the end of the attempt waits for, and what is being killed. */
static void say_what_happens(const struct attempt *attempt, unsigned actions)
{
    const struct shutdown *shutdown = &attempt->shutdown;
    const struct activity *activity = &attempt->activity;
    struct label left = show_duration(
        (shutdown->said_writing ? shutdown->latest : shutdown->deadline) - loop_now());
    AUTO_TEXT struct text who = {0};
    if (actions & ACTION_SAY_WRITING) {
        if (activity->writer)
            proc_describe(&who, activity->writer, false);
        say_always("%s is still writing; waiting up to %s for it to finish (%s sets the limit)",
                   text_or(who.data, "the job"), left.text,
                   shutdown->phase == PHASE_LINGERING ? "--linger" : "--shutdown-timeout");
        text_free(&who);
    }

    int count = 0;
    FOR_EACH (rank, attempt->ranks)
        if (rank->process.running && count++ < MOST_RANKS_SHOWN)
            text_item(&who, ", ", "%s", rank->name);
    if (count > MOST_RANKS_SHOWN)
        text_printf(&who, " and %d more ranks", count - MOST_RANKS_SHOWN);
    children_describe_orphans(&who);
    if (!who.length && cluster_has_others() && actions & ACTION_SAY_WAITING)
        text_printf(&who, "the other nodes' ranks, which use this node's store,");
    if (!who.length)
        return;

    if (actions & ACTION_SAY_LINGERING && shutdown->adopted)
        say("the command is done, but has left %s; the job continues while any of these holds a "
            "GPU, and for %s more (--linger)",
            who.data, show_duration(shutdown->linger).text);
    else if (actions & ACTION_SAY_LINGERING)
        say("the ranks are done; waiting up to %s (--linger) for %s", left.text, who.data);
    double linger = activity->writing ? shutdown->longest_linger : shutdown->linger;
    if (actions & ACTION_SAY_LINGER_OVER)
        say_warning("stopping what the ranks left running%s, after --linger %s: %s",
                    activity->writing ? " while it still writes" : "", show_duration(linger).text,
                    who.data);
    if (actions & ACTION_SAY_WAITING)
        say_always("waiting up to %s (--shutdown-timeout) for %s to exit after %s; press Ctrl-C %s "
                   "to kill now",
                   left.text, who.data, signal_name(shutdown->signal).text,
                   shutdown->ctrl_cs ? "again" : "twice");
    if (actions & ACTION_SAY_KILLING) {
        const char *advice = shutdown->is_out_of_time ? "; --shutdown-timeout gives more time" : "";
        say_always("killing %s%s%s", who.data,
                   activity->writing ? " while the job still writes" : "", advice);
    }
}

/* Does what launcher/job/shutdown.h decides, and waits. Returns whether the attempt goes on. */
static bool act(struct attempt *attempt, struct observation seen)
{
    struct job *job = attempt->job;
    unsigned actions = shutdown_step(&attempt->shutdown, &seen);
    if (actions >= ACTION_SAY_LINGERING)
        say_what_happens(attempt, actions);
    if (actions & (ACTION_SAY_LINGER_OVER | ACTION_SAY_KILLING)) {
        const struct job_snapshot *left = children_snapshot();
        FOR_EACH (process, *left) {
            const struct proc *proc = &process->proc;
            if (!process->of_attempt)
                continue;
            cut_off_add(&job->record.cut_off, proc);
            if (actions & ACTION_SAY_KILLING && children_filter_has_output(proc))
                output_note_loss("%s (pid %d) had not passed all of it on", proc->name, proc->pid);
        }
    }
    if (actions & ACTION_BEGIN_STOP) {
        children_on_orphan_end(NULL, NULL); /* from now on, we cause any failure */
        loop_pause_clock(false);            /* else, after Ctrl-Z, the timeout never ends */
        if (job->timeline.ranks_run)
            job->timeline.stopped_at = clock_now();
        watch_freeze(&attempt->watch);
        FOR_EACH (rank, attempt->ranks) {
            struct proc proc;
            /* Python was still waiting for its threads. */
            if (rank->overdue && !rank->hook.propagating && proc_read(rank_pid(rank), &proc))
                cut_off_add(&job->record.cut_off, &proc);
        }
    }
    if (actions & ACTION_SIGNAL)
        stop_signals_step(&attempt->stop);
    if (actions & ACTION_KILL)
        children_kill(SCOPE_ATTEMPT);
    if (actions & ACTION_ABANDON)
        children_abandon(SCOPE_ATTEMPT);
    if (attempt->shutdown.phase == PHASE_DONE)
        return false;
    supervisor_wait(shutdown_wake(&attempt->shutdown, loop_now()));
    return true;
}

/* Returns whether a rank still runs, and no stop signal has come. */
static bool await_exits(const struct ranks *ranks, double seconds)
{
    double deadline = loop_now() + seconds;
    while (ranks_running(ranks))
        if (!supervisor_keep_waiting(deadline))
            return !supervisor_stop_requests()->first;
    return false;
}

/* The other nodes are not told, since for them no attempt has begun. */
void attempt_cancel(struct attempt *attempt, double seconds)
{
    if (!attempt->job)
        return;
    struct hold *hold = &attempt->job->hold;
    if (hold_has_ranks(hold)) {
        if (!hold_any_imports(hold)) /* each exits by itself, after its clean-up */
            seconds = attempt->shutdown.grace;
        hold_answer(hold, HOLD_REFUSED);
        /* Unlike SIGTERM, SIGINT lets an import remove its lock files. */
        if (await_exits(&attempt->ranks, seconds)) {
            children_signal_ranks(SIGINT);
            await_exits(&attempt->ranks, SECONDS_AFTER_SIGINT);
        }
        attempt->failed = true;
        while (act(attempt, observe(attempt)))
            continue;
    }
    supervisor_kill_children(SCOPE_ATTEMPT, 5);
    if (attempt->capture)
        capture_finish(attempt->capture);
    attempt_close(attempt);
}

void attempt_watch(struct attempt *attempt)
{
    struct observation seen;
    do {
        gpu_monitor_step(&attempt->watch.monitor);
        enum phase phase = attempt->shutdown.phase;
        if (phase == PHASE_RUNNING || (phase == PHASE_LINGERING && attempt->shutdown.adopted))
            watch_ranks(attempt);
        performance_step(&attempt->job->performance, &attempt->watch.monitor);
        measured_share(attempt->job, false);
        seen = observe(attempt);
        observe_cluster(attempt, &seen);
    } while (act(attempt, seen));
}
