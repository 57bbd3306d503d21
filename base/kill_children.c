#include "base/kill_children.h"

#include "base/shared_server.h"

#include <sys/prctl.h>

void signal_child_group(pid_t child, int signal)
{
    /* Until its setsid, a new child is still in our own group. */
    pid_t group = getpgid(child);
    if (job_group_is_shared(group)) {
        AUTO_PROCS struct procs job = job_descendants();
        for (size_t i = 0; i < job.count; i++)
            if (job.items[i].group == group)
                proc_signal(&job.items[i], signal);
        return;
    }
    if (group <= 1 || group == getpgrp() || kill(-group, signal) < 0 || signal == SIGKILL)
        kill(child, signal);
}

bool is_subreaper(void)
{
    int subreaper = 0;
    return prctl(PR_GET_CHILD_SUBREAPER, &subreaper) == 0 && subreaper;
}

bool has_children(void)
{
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

bool kill_all_children(double seconds)
{
    double deadline = clock_now() + seconds;
    sigset_t ended;
    sigemptyset(&ended);
    sigaddset(&ended, SIGCHLD);
    for (;;) {
        while (waitpid(-1, NULL, WNOHANG) > 0)
            ;
        if (!has_children())
            return true;
        AUTO_PIDS struct pids spared = {0};
        AUTO_PIDS struct pids children = job_children(&spared);
        if (spared.count && !children.count)
            return true;
        for (size_t i = 0; i < children.count; i++)
            signal_child_group(children.items[i], SIGKILL);
        if (clock_now() >= deadline)
            return false;
        /* No signal announces a newly adopted orphan, so poll. */
        struct timespec pause = clock_timespec(0.01);
        sigtimedwait(&ended, NULL, &pause);
    }
}

static const char *why_it_survives(pid_t pid, char state)
{
    if (kill(pid, 0) < 0 && errno == EPERM)
        return "it runs as another user, who must end it";
    if (state == 'D')
        return "it is stuck in the kernel, and ends when its device or file system answers; see "
               "dmesg";
    if (state == 'Z')
        return "one of its threads is stuck in the kernel, or a debugger holds it; see dmesg";
    return "it has SIGKILL pending, and ends when the kernel lets it";
}

void describe_survivors(struct text *text, const struct pids *survivors)
{
    for (size_t i = 0; i < survivors->count; i++) {
        struct proc proc = {.state = '?'};
        proc_read(survivors->items[i], &proc);
        text_item(text, "\n", "cannot kill ");
        proc_describe(text, survivors->items[i], false);
        text_printf(text, ", in state %c: %s", proc.state,
                    why_it_survives(survivors->items[i], proc.state));
    }
}
