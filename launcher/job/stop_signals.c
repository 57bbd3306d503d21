#include "launcher/job/stop_signals.h"

/* Seconds, for the children of a failed rank. */
#define JUST_STARTED 2
#define SPARED_PAUSE 1

/* A save of a process in this group, or of one below it; or NULL. */
static const struct save *find_save(const struct stop_signals *stop, pid_t group)
{
    FOR_EACH (save, stop->saving)
        for (struct job_process *above = save->process; above; above = above->parent)
            if (above->proc.group == group)
                return save;
    return NULL;
}

/* A wrapper such as torchrun or timeout would pass the signal on to the process that saves. */
static bool may_be_told_during_save(const struct stop_signals *stop, const struct proc *proc,
                                    int signal)
{
    if (!has_signal(proc->caught_signals, signal))
        return false;
    FOR_EACH (save, stop->saving) {
        const struct job_process *parent = save->process->parent;
        if (!parent || !descends_from(parent, proc->pid))
            continue;
        FOR_RANKS (rank, ranks_training(stop->watch->ranks))
            if (rank->hook.reporter == proc->pid)
                return rank_trains(rank);
        return false;
    }
    return true;
}

/* Torch names its workers only from 2.5 on. */
static bool is_worker(const struct stop_signals *stop, const struct job_process *process)
{
    return process->of_attempt && (same_text(process->proc.name, "pt_data_worker") ||
                                   hook_is_worker(&stop->watch->hook, process->proc.pid));
}

/* A DataLoader worker, or the fork server of some, whose parent still runs. */
static bool is_needed_worker(const struct stop_signals *stop, const struct job_process *process)
{
    if (!process->parent || !process->parent->of_attempt)
        return false;
    if (is_worker(stop, process))
        return true;
    FOR_EACH (child, *stop->job) {
        if (child->parent != process || !is_worker(stop, child))
            continue;
        AUTO_STRV struct strv words = proc_words(&process->proc);
        return words.count &&
               strstr(words.items[words.count - 1], "from multiprocessing.forkserver import");
    }
    return false;
}

/* `child` is a child of ours in that group, or 0 if there is none. */
static void address_group(struct stop_signals *stop, pid_t child, pid_t group, int signal)
{
    const struct save *save = find_save(stop, group);
    AUTO_PROCS struct procs told = {0};
    size_t members = 0;
    FOR_EACH (process, *stop->job) {
        if (!process->of_attempt || process->proc.group != group)
            continue;
        members++;
        if (children_is_log_filter(&process->proc))
            continue;
        /* SIGINT does not end a worker with an error. */
        bool waits = signal != SIGINT && is_needed_worker(stop, process);
        waits |= save && !may_be_told_during_save(stop, &process->proc, signal);
        process->notes.awaits_signal = waits;
        if (!waits)
            *APPEND(told.items, told.count) = process->proc;
        else if (save)
            stop->awaited = save;
    }
    if (save && !told.count)
        return;
    /* What a handler starts from now on is part of its clean-up, and gets no signal. */
    numbers_add(&stop->addressed, group);
    /* A stopped process needs SIGCONT to act on the signal. */
    if (child && told.count == members) {
        signal_child_group(child, signal);
    } else {
        FOR_EACH (proc, told) {
            proc_signal(proc, signal);
            proc_signal(proc, SIGCONT);
        }
    }
    if (child)
        signal_child_group(child, SIGCONT);
}

static void send_last_signal(struct job_process *process, int signal)
{
    if (!process->notes.got_last_signal)
        proc_signal(&process->proc, signal);
    process->notes.got_last_signal = true;
}

/* An interactive shell ignores SIGTERM, and would pass SIGHUP on to its jobs, which have groups of
 * their own. */
static void stop_shell(struct stop_signals *stop, struct job_process *shell)
{
    /* Only a shell with job control ignores SIGTTOU. This one may read a script, or have exec'd. */
    if (!has_signal(shell->proc.ignored_signals, SIGTTOU))
        return;
    bool has_jobs = false;
    FOR_EACH (child, *stop->job) {
        pid_t group = child->proc.group;
        if (child->parent != shell || !child->of_attempt || group == shell->proc.pid)
            continue;
        has_jobs = true;
        if (!numbers_has(&stop->addressed, group))
            address_group(stop, 0, group, SIGTERM);
    }
    if (!has_jobs)
        send_last_signal(shell, SIGHUP);
}

/* An uploader that has just been started has opened nothing yet, and no counter shows when a logger
 * as in `exec > >(logger.py)` is done. So the group of such an orphan gets no signal for one pause,
 * and for as long as it then works. A save that begins meanwhile is finished like any other. */
static void spare_if_about_to_save(struct stop_signals *stop, struct job_process *process)
{
    struct job_process *top = process;
    while (top->parent)
        top = top->parent;
    pid_t group = top->proc.group;
    bool has_had_turn = top->notes.awaits_signal || numbers_has(&stop->addressed, group);
    if (!process->of_attempt || children_leads(group) || has_had_turn)
        return;
    const struct proc *proc = &process->proc;
    bool may_have_work = proc->state == 'R' || proc->state == 'D';
    if (!stop->signal)
        may_have_work |= proc_age(proc) < JUST_STARTED || children_reads_pipe(proc->pid);
    if (may_have_work)
        top->notes.spared_until = stop->job->at + SPARED_PAUSE;
    if (stop->job->at >= top->notes.spared_until)
        return;
    numbers_add(&stop->spared, group);
    if (!find_save(stop, group))
        process->notes.was_searched_for_saves = false;
}

static void stop_child(struct stop_signals *stop, pid_t child)
{
    struct job_process *process = snapshot_find(stop->job, child); /* NULL without a /proc */
    bool is_rank = children_leads(child);
    int jobs_signal = stop->shutdown->signal;
    int signal = is_rank ? jobs_signal : SIGTERM;
    pid_t group = getpgid(child);
    if (numbers_has(&stop->spared, group) && !find_save(stop, group))
        return;
    if (process && is_rank && program_is_interactive_shell(stop->watch->plan->config))
        stop_shell(stop, process);
    bool is_new_signal = is_rank && stop->signal != signal;
    if (is_new_signal || !numbers_has(&stop->addressed, group)) {
        if (children_have_signal(group, signal)) {
            numbers_add(&stop->addressed, group);
            signal_child_group(child, SIGCONT);
        } else {
            address_group(stop, child, group, signal);
        }
    } else if (process && !is_rank && numbers_has(&job_sessions, group)) {
        /* An orphan in a rank's own group has got the job's signal. A shell's background job
         * ignores SIGINT, so it gets SIGTERM now that its shell is gone. */
        bool has_ignored =
            jobs_signal != SIGTERM && has_signal(process->proc.ignored_signals, jobs_signal);
        if (has_ignored && !children_is_log_filter(&process->proc))
            send_last_signal(process, SIGTERM);
    }
}

static void note_cut(const struct stop_signals *stop, const struct save *save)
{
    AUTO_TEXT struct text who = {0};
    proc_describe(&who, save->owner.pid, false);
    say_warning("stopping %s while it still writes %s", who.data, save_name(save));
    cut_off_add(stop->cut_off, &save->owner);
}

void stop_signals_step(struct stop_signals *stop)
{
    const struct shutdown *shutdown = stop->shutdown;
    AUTO_NUMBERS struct numbers children = children_of_attempt(true);
    struct job_snapshot *job = stop->job = children_snapshot();
    stop->spared.count = 0;
    if (shutdown->waits_for_saves) {
        saving_step(&stop->saving, job);
        FOR_EACH (process, *job)
            if (shutdown->spares_orphans)
                spare_if_about_to_save(stop, process);
        saving_look(&stop->saving, job, watch_peers(stop->watch));
    } else {
        if (stop->awaited)
            note_cut(stop, stop->awaited);
        saving_free(&stop->saving);
    }

    /* A process that has waited for its signal may have opened its next file already. */
    const struct save *next = &stop->saving.next;
    uint64_t survived = next->owner.caught_signals | next->owner.ignored_signals;
    if (next->link && !find_save(stop, next->owner.group) &&
        !has_signal(survived, shutdown->signal))
        note_cut(stop, next);

    stop->awaited = NULL;
    FOR_EACH (child, children)
        stop_child(stop, *child);
    stop->signal = shutdown->signal;
    /* Those whose group has had its turn without them. */
    FOR_EACH (process, *job) {
        if (!process->of_attempt || !process->notes.awaits_signal ||
            is_needed_worker(stop, process))
            continue;
        const struct save *save = find_save(stop, process->proc.group);
        if (save) {
            stop->awaited = save;
        } else {
            process->notes.awaits_signal = false;
            proc_signal(&process->proc, SIGTERM);
        }
    }

    if (stop->awaited && !stop->said_saving) {
        stop->said_saving = true;
        AUTO_TEXT struct text who = {0};
        proc_describe(&who, stop->awaited->owner.pid, false);
        say_always("%s is still writing %s; it is stopped when that is done, or in %s "
                   "(--shutdown-timeout), or on Ctrl-C",
                   who.data, save_name(stop->awaited),
                   show_duration(ceil(shutdown->latest - loop_now())).text);
    }
}

void stop_signals_free(struct stop_signals *stop)
{
    saving_free(&stop->saving);
    numbers_free(&stop->addressed);
    numbers_free(&stop->spared);
}
