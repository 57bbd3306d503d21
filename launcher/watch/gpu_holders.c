#include "launcher/watch/gpu_holders.h"

#include "health/gpus/device_files.h"
#include "launcher/watch/rank_watch.h"

/* Reading a process's mappings is slow, so a scan that takes long is made less often. */
#define SHORTEST_PAUSE 0.2
#define LONGEST_PAUSE 3
#define PAUSE_PER_WORK 200
#define SECONDS_TO_STOP 15 /* after a SIGTERM from the command */

/* The signal shows as pending for as long as the process takes to die. */
static bool is_being_killed(pid_t pid)
{
    AUTO_FREE char *pending = proc_status(pid, "ShdPnd");
    return !pending || has_signal(strtoull(pending, NULL, 16), SIGKILL);
}

enum holder_end gpu_holders_judge(const struct holder_notes *ended, int status, bool by_oom_killer,
                                  double since_command)
{
    if (!status || !(ended->is_trainer || ended->outlived_command))
        return HOLDER_FINE;
    /* A script may stop a server that it started. While the script runs, it may use SIGKILL. */
    int signal = status_exit_code(status) - EXIT_SIGNAL_BASE;
    if (signal == SIGTERM || signal == SIGINT || signal == SIGHUP)
        return HOLDER_FINE;
    if (signal == SIGKILL && by_oom_killer)
        return ended->is_trainer ? HOLDER_FAILED : HOLDER_DOUBTFUL;
    if (signal == SIGKILL && !ended->outlived_command)
        return HOLDER_FINE;
    /* For example, torchrun exits with code 1 after SIGTERM. */
    bool may_have_been_stopped =
        ended->trained_during_command && ended->handles_sigterm && since_command < SECONDS_TO_STOP;
    return ended->is_trainer && !may_have_been_stopped ? HOLDER_FAILED : HOLDER_DOUBTFUL;
}

/* Other trainers may be independent runs, so they are not stopped. */
static void note_end(void *context, pid_t pid, int status)
{
    struct gpu_holders *holders = context;
    holders->next_scan = 0;
    const struct job_process *process = snapshot_find(children_last_snapshot(), pid);
    if (!process)
        return;
    const struct holder_notes *ended = &process->notes.holder;
    double since_command =
        holders->command_ended_at > 0 ? loop_now() - holders->command_ended_at : 0;
    enum holder_end end =
        gpu_holders_judge(ended, status, oom_count() > ended->oom_kills, since_command);
    if (end == HOLDER_FINE)
        return;
    AUTO_FREE char *how = status_describe(status);
    AUTO_FREE char *text =
        xformat("pid %d (%s), which the command left in the background%s, %s", pid, ended->command,
                ended->is_trainer ? " and which held a GPU" : "", how);
    say_warning("%s", text);
    if (end == HOLDER_FAILED && !holders->failure) {
        holders->failure = xstrdup(text);
        holders->exit_code = status_exit_code(status);
    }
}

void gpu_holders_step(struct gpu_holders *holders, struct gpu_monitor *monitor, bool command_runs)
{
    bool has_just_ended = !command_runs && holders->command_ended_at == 0;
    double began = clock_now();
    if (has_just_ended)
        holders->command_ended_at = loop_now();
    else if (began < holders->next_scan)
        return;
    children_on_orphan_end(note_end, holders);
    struct job_snapshot *job = children_snapshot();
    long long oom_kills = oom_count();
    holders->any = false;
    FOR_EACH (process, *job) {
        if (!process->of_attempt)
            continue;
        /* These notes are for when the process has ended, and /proc no longer shows it. */
        const struct proc *proc = &process->proc;
        struct holder_notes *own = &process->notes.holder;
        if (!same_text(own->name.text, proc->name)) {
            AUTO_FREE char *command = proc_command(proc);
            snprintf(own->command, sizeof own->command, "%s", command);
            own->name = make_label("%s", proc->name);
        }
        own->handles_sigterm |= has_signal(proc->caught_signals, SIGTERM);
        if (!own->is_trainer || !is_being_killed(proc->pid))
            own->oom_kills = oom_kills;
        if (!command_runs && !own->outlived_command)
            own->outlived_command = !is_being_killed(proc->pid);

        /* Known trainers and their many data loaders are read again only if the answer matters. */
        bool is_settled = own->holds || (process->parent && process->parent->notes.holder.holds);
        if (!is_settled || (!command_runs && !holders->any)) {
            /* In a container NVML's pids may be the host's, so they need an open device file. */
            struct gpu_files files = gpu_files_read(proc, gpu_monitor_find(monitor, proc->pid));
            holders->any |= !command_runs && files.may_hold;
            own->holds |= files.holds;
        }
        if (!own->holds)
            continue;
        gpu_monitor_review_mappings(monitor, proc);
        for (struct job_process *above = process; above; above = above->parent) {
            above->notes.holder.is_trainer = true;
            above->notes.holder.trained_during_command |= command_runs || has_just_ended;
        }
    }
    double pause = (clock_now() - began) * PAUSE_PER_WORK;
    holders->next_scan = clock_now() + fmax(SHORTEST_PAUSE, fmin(pause, LONGEST_PAUSE));
}

void gpu_holders_list_servers(void)
{
    AUTO_NUMBERS struct numbers spared = {0};
    free(job_children(&spared).items);
    FOR_EACH (pid, spared) {
        struct proc top;
        if (!proc_read(*pid, &top))
            continue;
        AUTO_TEXT struct text text = {0};
        proc_describe(&text, top.pid, false);
        if (is_shared_server(&top))
            text_printf(&text,
                        " is left running: the job started this %.*s server, but your other work "
                        "may use it",
                        (int)strcspn(top.name, ":-"), top.name);
        else
            text_printf(
                &text,
                " is left running: it may be your other work, from a server that the job started");
        AUTO_PROCS struct procs family = proc_descendants(top.pid, NULL);
        *APPEND(family.items, family.count) = top;
        FOR_EACH (member, family) {
            if (!gpu_files_read(member, false).may_hold)
                continue;
            text_printf(&text, "\n");
            proc_describe(&text, member->pid, false);
            text_printf(&text, " holds a GPU there");
        }
        say_always("%s", text.data);
    }
}
