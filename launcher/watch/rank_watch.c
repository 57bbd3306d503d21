#include "launcher/watch/rank_watch.h"

#include "base/file.h"
#include "base/host.h"
#include "health/ranks/blame.h"
#include "health/ranks/places.h"
#include "health/ranks/timeouts.h"

/* The thresholds, in seconds. */
#define SECONDS_TO_PRINT 3   /* a traceback, however short --shutdown-timeout is */
#define LONGEST_SAVING 600   /* by a job in which a rank has raised */
#define SECONDS_TO_ANSWER 1  /* after that, py-spy is tried */
#define SECONDS_FOR_PY_SPY 1 /* more than SECONDS_FOR_STACKS */
#define SECONDS_TO_PASS_ON 1 /* for a wrapper to exit with the error of its Python */

long long oom_count(void)
{
    long long kills = host_limits_memory().oom_kills;
    return kills >= 0 ? kills : file_number("/proc", "vmstat", "\noom_kill ");
}

void watch_open(struct rank_watch *watch)
{
    struct plan *plan = watch->plan;
    watch->hook = (struct hook){.ranks = watch->ranks, plan->membership.world_size};
    watch->heartbeat.limits = plan->config->limits;
    watch->oom_kills = oom_count();
    loop_timer_set(&watch->next_check, heartbeat_interval(&plan->config->limits));
    if (plan->hook_folder && hook_open(&watch->hook) < 0)
        plan->hook_folder = NULL;
    plan->hook_address = watch->hook.address.text;
}

void watch_begin(struct rank_watch *watch)
{
    const struct plan *plan = watch->plan;
    watch->began = watch->heartbeat.held_at = loop_now();
    if (plan->config->hook && !plan->hook_folder)
        say_warning("the ranks run without the hook, since %s; so gpulaunch sees no hang and no "
                    "Python error, and --nccl-timeout has no effect",
                    plan->tmpdir ? "its socket could not be opened"
                                 : "neither TMPDIR, /tmp, /var/tmp nor /dev/shm could be written");
}

struct peers watch_peers(const struct rank_watch *watch)
{
    const struct plan *plan = watch->plan;
    struct rank_list children = ranks_children(watch->ranks);
    /* Another launcher may have joined nodes that we do not know of. */
    bool cannot_know = plan->config->exec && !plan->hook_folder;
    struct peers peers = {plan->membership.nodes > 1 || cannot_know, plan->membership.master_port};
    FOR_RANKS (child, children)
        if (child->hook.group.world_size > children.end - children.first)
            peers = (struct peers){true, child->hook.group.port};
    return peers;
}

struct last_progress watch_progress(const struct rank_watch *watch)
{
    struct last_progress last = heartbeat_progress(&watch->heartbeat, ranks_training(watch->ranks));
    if (loop_is_paused())
        last.moved_at = last.active_at = loop_now();
    return last;
}

/* Samples. */

static void sample_rank(const struct rank_watch *watch, struct rank *rank, bool is_armed)
{
    const struct rank_hook *hook = &rank->hook;
    struct rank_sample *sample = &rank->sample;
    double now = loop_now();
    double interval = heartbeat_interval(&watch->heartbeat.limits);
    /* One process is read alone, since a job that makes progress needs no snapshot. */
    struct proc proc = {0};
    proc_read(rank_pid(rank), &proc);
    sample->suspended = proc.state == 'T';
    sample->traced = proc.state == 't';
    sample->in_kernel = proc.state == 'D';
    double due = rank->heard_at + interval;
    if (watch->stacks_asked_at > rank->heard_at)
        due = fmin(due, watch->stacks_asked_at);
    sample->silent = hook->beating && now >= due + SECONDS_FOR_STACKS;

    /* Measuring has a cost, so it stops while the rank makes progress. */
    bool is_progress = heartbeat_counts_activity(rank);
    bool has_stalled = !is_armed || now - rank->moved_at > 1.5 * interval;
    bool measures = hook->uses_torch && (has_stalled || is_progress);
    if (measures) {
        bool in_script = !rank_is_leaving(rank);
        /* In a job that trains, a sleeping training thread does not wait for the other threads. */
        bool sleeps_alone = in_script && hook->collectives > 0 && stack_at_sleep(hook->stack);
        rank->load = idleness_step((struct idle_rank){
            .python = rank_pid(rank),
            .root = rank->process.pid, /* a wrapper may run the real work beside that Python */
            .is_first = !sample->is_measured,
            .active_at = fmax(rank->load.active_at, hook->arrived_at),
            .threads = sleeps_alone ? NULL : hook->threads,
            .all_threads = sample->silent || !hook->beating,
            .has_group = in_script && rank_has_group(rank),
            .is_progress = is_progress,
        });
        if (is_progress)
            rank_note_move(rank, rank->load.active_at);
    } else if (hook->uses_torch) {
        rank->load = (struct idleness){.active_at = now};
    }
    sample->is_measured = measures;
    timeouts_follow(rank, NULL, now);
}

void watch_refresh(struct rank_watch *watch)
{
    hook_drain(&watch->hook);
    FOR_EACH (own, *watch->ranks) {
        unsigned touches = tmpdir_touches(watch->tmpdir, (size_t)own->local);
        bool cannot_know = touches && tmpdir_is_stalled(watch->tmpdir);
        if (own->process.running && (touches != own->sample.touches || cannot_know))
            rank_touch(own, loop_now());
        own->sample.touches = touches;
    }
    bool is_armed = watch_progress(watch).is_armed;
    FOR_RANKS (rank, ranks_training(watch->ranks)) {
        /* The children share the heartbeat file of the rank that we started. */
        if (rank->parent->touched)
            rank_note_move(rank, rank->parent->moved_at);
        if (rank->process.running)
            sample_rank(watch, rank, is_armed);
    }
}

/* Stacks. */

/* For a rank with no stack. */
static void describe_process(struct rank *rank, const char *problem)
{
    AUTO_TEXT struct text text = {0};
    struct proc proc;
    if (proc_read(rank->hook.python, &proc)) {
        text_printf(&text, "its main thread is %s", proc_state_in_words(proc.state));
        AUTO_FREE char *call = file_read("/proc/%d/wchan", proc.pid);
        if (proc.state != 'R' && call && isalpha((unsigned char)call[strspn(call, "_")]))
            text_printf(&text, ", in the kernel's %.60s", call);
    }
    if (*problem)
        text_item(&text, "; ", "%s", problem);
    set_text(&rank->sample.process, text.data);
}

/* Does nothing if that rank has a read already. */
static void start_py_spy(struct rank_watch *watch, struct rank *rank, pid_t pid)
{
    FOR_ARRAY (earlier, watch->reads, watch->read_count)
        if (earlier->python == rank->hook.python)
            return;
    if (pid == rank->hook.python)
        describe_process(rank, "");
    if (watch->read_count == MOST_OUTSIDE_READS)
        return;
    /* pip puts it beside the ranks' Python, or beside us, whether or not that is on PATH. */
    AUTO_FREE char *self = file_link("/proc/self/exe");
    AUTO_FREE char *own_folder = path_folder(text_or(self, "/"));
    AUTO_FREE char *folder = path_folder(watch->plan->program);
    AUTO_STRV struct strv env = strv_copy(watch->plan->config->env);
    env_set(&env, "PATH", "%s:%s:%s", text_or(env_get(env.items, "PATH"), "/usr/bin"),
            *folder == '/' ? folder : own_folder, own_folder);
    struct outside_read *read = &watch->reads[watch->read_count++];
    *read = (struct outside_read){.python = rank->hook.python, .pid = pid};
    struct helper_spec spec = {.name = "stack", .scope = SCOPE_ATTEMPT, .env = env.items};
    helper_start(&read->helper, &spec, &(struct error){0});
    helper_send(&read->helper, json_pack("{si}", "pid", pid));
}

/* Returns whether all answers have arrived. */
static bool collect_py_spy(struct rank_watch *watch)
{
    bool all_done = true;
    FOR_ARRAY (read, watch->reads, watch->read_count) {
        json_auto_t *answer = helper_next(&read->helper);
        json_t *stack = json_object_get(answer, "stack");
        const char *problem = field_text(answer, "problem");
        FOR_RANKS (rank, ranks_training(watch->ranks)) {
            if (!answer || rank->hook.python != read->python)
                continue;
            if (read->pid != read->python) {
                AUTO_FREE char *name = xformat("the worker with pid %d does not answer%s%s",
                                               read->pid, stack ? ", and" : "; ", problem);
                rank_set_awaited(rank, name, stack);
            } else if (stack) {
                rank_keep(&rank->sample.outside_stack, stack);
            } else {
                describe_process(rank, problem);
            }
        }
        all_done &= !read->helper.child.running;
    }
    return all_done;
}

static void close_py_spy(struct rank_watch *watch)
{
    while (watch->read_count)
        helper_close(&watch->reads[--watch->read_count].helper);
}

void watch_ask_stacks(struct rank_watch *watch)
{
    idleness_hurry();
    watch_refresh(watch);
    watch->stacks_asked_at = loop_now();
    close_py_spy(watch);
    hook_drain(&watch->hook); /* so that no earlier message is taken for an answer */
    FOR_RANKS (rank, ranks_all(watch->ranks)) {
        if (rank->process.running) {
            rank_forget_answer(rank);
            rank_keep(&rank->sample.outside_stack, NULL);
        }
    }
    hook_ask_stacks(&watch->hook);
}

/* It starts py-spy where the hook will not do. */
bool watch_has_stacks(struct rank_watch *watch)
{
    double waited = loop_now() - watch->stacks_asked_at;
    bool is_late = waited >= SECONDS_TO_ANSWER;
    bool awaits_hooks = false; /* one may still send a stack, a rank's or a worker's */
    FOR_RANKS (rank, ranks_training(watch->ranks)) {
        const struct rank_hook *hook = &rank->hook;
        if (!rank->process.running)
            continue;
        if (hook->beating && !hook->answered) {
            if (is_late || rank->sample.silent)
                start_py_spy(watch, rank, hook->python);
            awaits_hooks |= !rank->sample.silent && !rank->sample.suspended;
            continue;
        }
        pid_t worker = 0;
        if (!hook->awaits && stack_in_data_loader(hook->stack))
            worker = hook_silent_worker(&watch->hook, rank);
        awaits_hooks |= worker != 0;
        bool has_stack = hook->beating && hook->stack;
        if (worker && is_late)
            start_py_spy(watch, rank, worker);
        else if (!has_stack && hook_is_connected(&watch->hook, hook->python))
            start_py_spy(watch, rank, hook->python);
    }
    if (!collect_py_spy(watch))
        return waited >= SECONDS_FOR_STACKS + SECONDS_FOR_PY_SPY;
    return !awaits_hooks || waited >= SECONDS_FOR_STACKS;
}

/* Heartbeats. */

void watch_abort(struct rank_watch *watch, enum cause_kind kind, int rank, const char *format, ...)
{
    FORMAT_ARGUMENTS(message, format);
    if (watch->abort_reason.kind)
        return;
    int exit_code = kind == CAUSE_STORE || kind == CAUSE_CHECK ? EXIT_SETUP : EXIT_TIMEOUT;
    cause_set(&watch->abort_reason, kind, exit_code, "%s", message);
    watch->abort_reason.rank = rank;
    watch->aborted_children = ranks_training(watch->ranks).first->is_child;
}

static char *describe_silence(struct liveness_change change)
{
    const char *why = "it may be holding the GIL in native code, or be frozen";
    if (change.who->sample.suspended)
        why = "it was paused by a signal, and kill -CONT continues it";
    else if (change.who->sample.in_kernel)
        why = "it is stuck in the kernel, waiting for a device or a file system";
    else if (!change.who->hook.beating)
        why = "it has stopped touching its heartbeat file";
    return xformat("%s has sent no heartbeat for %s: %s", change.who->name,
                   show_duration(change.seconds).text, why);
}

static void check_heartbeats(struct rank_watch *watch)
{
    watch_refresh(watch);
    for (;;) {
        struct liveness_change change =
            heartbeat_check(&watch->heartbeat, ranks_training(watch->ranks), loop_now());
        if (change.kind == LIVENESS_SILENT) {
            AUTO_FREE char *text = describe_silence(change);
            say_warning("%s", text);
        } else if (change.kind == LIVENESS_BACK) {
            say_always("rank %d sends heartbeats again", change.who->number);
        } else if (change.kind == LIVENESS_RESUMED) {
            say_always("progress has resumed");
        } else if (change.kind == LIVENESS_DEAD || change.kind == LIVENESS_STUCK) {
            watch->pending = change.kind;
            watch_ask_stacks(watch);
            return;
        } else {
            if (change.kind)
                watch->suspected = change.kind;
            return;
        }
    }
}

/* The rank may have recovered while the stacks were taken. */
static void abort_if_still_silent(struct rank_watch *watch)
{
    enum liveness pending = watch->pending;
    watch->pending = LIVENESS_NOTHING;
    watch_refresh(watch);
    struct rank_list all = ranks_training(watch->ranks);
    struct heartbeat copy = watch->heartbeat;
    struct liveness_change change = heartbeat_check(&copy, all, loop_now());
    if (change.kind != pending)
        return;
    AUTO_FREE char *silence = describe_silence(change);
    AUTO_TEXT struct text places = {0};
    struct evidence evidence = evidence_of(all, MOMENT_NOW);
    places_describe(&places, &evidence, change.who);
    watch_abort(watch, CAUSE_HEARTBEAT, change.who->number, "%s ended the job: %s%s",
                pending == LIVENESS_STUCK ? "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
                                          : "--heartbeat-timeout",
                silence, text_get(&places));
}

/* Errors. */

/* The exception did not end the rank: it exited with 0, or it is a wrapper that continued. A
 * wrapper may take its time after the trainer, and choose its own exit code. */
static bool survived_exception(const struct rank *rank)
{
    int exit_code = status_exit_code(rank->process.status);
    if (rank_has_finished(rank))
        return true;
    if (rank->hook.reporter == rank->process.pid || rank->hook.disconnected_at == 0)
        return false;
    if (rank_trains(rank))
        return exit_code > EXIT_SIGNAL_BASE;
    if (rank->process.running)
        return clock_now() > rank->hook.disconnected_at + SECONDS_TO_PASS_ON;
    return exit_code != 1;
}

/* Whether the rank does more than wait for the Python that reports, as for a monitor. */
static bool has_other_work(const struct rank *rank)
{
    if (rank->hook.reporter == rank->process.pid || rank_trains(rank))
        return false;
    const struct job_snapshot *job = children_snapshot();
    FOR_EACH (process, *job) {
        if (!descends_from(process, rank->process.pid) ||
            descends_from(process, rank->hook.reporter))
            continue;
        AUTO_FREE char *call = file_read("/proc/%d/wchan", process->proc.pid);
        bool waits_for_child = contains_any(or_empty(call), "do_wait|sigsuspend");
        if (!waits_for_child && !children_is_log_filter(&process->proc))
            return true;
    }
    return false;
}

/* Whether it has raised, and the Python that did has not exited. */
static bool lingers(const struct rank *rank)
{
    return rank->process.running && rank->hook.disconnected_at == 0 && rank_raised(rank);
}

bool watch_any_failed(struct rank_watch *watch)
{
    struct rank_list ours = ranks_ours(watch->ranks);
    FOR_RANKS (rank, ours) {
        rank_settle(rank);
        if (!rank->hook.exception || rank->stopped)
            continue;
        if (survived_exception(rank))
            rank_forget_end(rank);
        else if (lingers(rank) && has_other_work(rank))
            rank_doubt_exception(rank);
    }
    return rank_first_failed(ours);
}

/* Returns whether the ranks have answered, or their time is up. */
static bool read_recorders(struct rank_watch *watch)
{
    if (watch->recorder_asked_at == 0)
        watch->recorder_asked_at = loop_now();
    bool complete = true;
    FOR_RANKS (rank, ranks_training(watch->ranks)) {
        hook_ask_recorder(&watch->hook, rank);
        bool can_answer = rank->process.running && rank->hook.beating && !rank->sample.silent;
        complete &= rank->recorded || !can_answer;
    }
    return complete || loop_now() >= watch->recorder_asked_at + SECONDS_FOR_STACKS;
}

bool watch_collect_errors(struct rank_watch *watch)
{
    if (watch->collecting_since == 0) {
        watch->collecting_since = loop_now();
        watch_ask_stacks(watch);
    }
    hook_drain(&watch->hook);
    struct first_failure failure = first_failure_weigh(ranks_ours(watch->ranks));
    /* On another node too, a timeout comes only after a stall. One stalled rank is enough: after a
     * timeout, the ranks that waited run on. */
    FOR_RANKS (rank, ranks_training(watch->ranks))
        failure.needs_recorder |=
            !watch->death_seen && loop_now() >= rank->moved_at + SECONDS_FOR_STACKS;
    bool complete = !failure.needs_recorder || read_recorders(watch);
    if (failure.needs_recorder || failure.delay > 0)
        complete &= watch_has_stacks(watch);
    if (!complete || loop_now() < watch->collecting_since + failure.delay)
        return false;
    if (failure.delay > 0)
        watch_refresh(watch);
    return true;
}

/* Call on every turn while a rank has an error. */
static bool job_is_saving(struct rank_watch *watch)
{
    activity_step(&watch->saving, true, watch_peers(watch), loop_now());
    return watch->saving.writing;
}

/* A rank that has raised may wait for a thread for ever, or be saving a checkpoint. */
static void check_raised(struct rank_watch *watch)
{
    const struct config *config = watch->plan->config;
    struct rank *raised = NULL;
    FOR_EACH (rank, *watch->ranks)
        if (lingers(rank) && (!raised || rank->hook.failed_at < raised->hook.failed_at))
            raised = rank;
    /* The command of exec may have other trainers, which are not stopped for one that fails. */
    bool counts = raised && (!config->exec || raised->hook.reporter == raised->process.pid);
    if (!counts || raised->hook.debugging || raised->sample.traced) {
        watch->raised_at = 0;
        return;
    }
    if (watch->raised_at == 0)
        watch->raised_at = loop_now();
    double least = job_is_saving(watch) ? LONGEST_SAVING : SECONDS_TO_PRINT;
    raised->overdue |= loop_now() - watch->raised_at >= fmax(config->shutdown_timeout, least);
}

bool watch_has_hidden_error(struct rank_watch *watch)
{
    FOR_RANKS (rank, ranks_training(watch->ranks))
        if (rank_hides_error(rank))
            return !job_is_saving(watch) ||
                   loop_now() > watch_progress(watch).moved_at + LONGEST_SAVING;
    return false;
}

void watch_fail_rank(struct rank_watch *watch, int number)
{
    hook_drain(&watch->hook); /* so that a pid with a connection is still the rank's */
    FOR_RANKS (rank, ranks_training(watch->ranks)) {
        if (rank->number != number || !rank_hides_error(rank))
            continue;
        bool is_first_time = !rank_raised(rank);
        rank_raise(rank, rank->hook.handling, clock_now());
        rank->overdue = !rank->is_child;
        /* The pid is 0 for a process outside our PID namespace, and kill(0) would hit our group. */
        pid_t pid = rank->process.pid;
        if (!rank->is_child || pid <= 0 || !hook_is_connected(&watch->hook, pid))
            continue;
        /* This is the only case in which we signal a child, and its own launcher then stops the
         * others. A Python handler of SIGTERM cannot run while it waits, so SIGKILL follows. */
        if (is_first_time) {
            AUTO_TEXT struct text error = {0};
            places_add_exception(&error, rank->hook.exception, 4, 300);
            say_warning("stopping %s, which cannot exit after it raised %s", rank->name,
                        error.data);
            kill(pid, SIGTERM);
        } else if (clock_now() > rank->hook.failed_at + watch->plan->config->shutdown_timeout) {
            kill(pid, SIGKILL);
        }
    }
}

bool watch_step(struct rank_watch *watch)
{
    if (!watch->death_seen)
        check_raised(watch);
    /* The recorders are read now, since torch will abort all the ranks that have timed out. */
    FOR_RANKS (rank, ranks_training(watch->ranks))
        if (rank->aborted_by == SECONDARY_TIMEOUT)
            hook_ask_recorder(&watch->hook, rank);
    watch->death_seen = watch_any_failed(watch);
    if (watch->death_seen)
        return watch_collect_errors(watch);
    if (watch->abort_reason.kind)
        return watch->abort_reason.kind != CAUSE_HANG || read_recorders(watch);
    if (!watch->pending && !watch->next_check.is_set) {
        loop_timer_set(&watch->next_check, heartbeat_interval(&watch->heartbeat.limits));
        check_heartbeats(watch);
    }
    if (watch->pending && watch_has_stacks(watch))
        abort_if_still_silent(watch);
    return watch->abort_reason.kind;
}

void watch_freeze(struct rank_watch *watch)
{
    hook_drain(&watch->hook);
    if (!watch->hook.frozen)
        ranks_mark_stopped(watch->ranks);
    watch->hook.frozen = true;
    close_py_spy(watch);
}

void watch_close(struct rank_watch *watch)
{
    loop_timer_cancel(&watch->next_check);
    gpu_monitor_close(&watch->monitor);
    watch->hook.frozen = true;
    conn_server_close(&watch->hook.server);
    strv_free(&watch->settings);
    cause_free(&watch->abort_reason);
}
