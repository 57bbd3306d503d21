#include "launcher/process/children.h"

#include "base/file.h"
#include "base/kill_children.h"
#include "base/shared_server.h"
#include "launcher/console/messages.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

struct started {
    struct child *child;
    enum role role;
};

static struct {
    struct started *started;
    size_t count;
    struct pids stopped_ranks; /* their groups */
    struct pids
        rank_descendants; /* groups that were below those ranks, as behind timeout or setsid */
    struct pids told;     /* groups of strays, and single processes, that got SIGTERM */
    struct pids abandoned;
    void (*orphan_ended)(void *context, pid_t pid, int status);
    void *context;
} children;

int children_spawn(const struct spawn *spawn, enum role role, struct child *child,
                   struct error *err)
{
    if (spawn_child(spawn, child, err) < 0)
        return -1;
    *APPEND(children.started, children.count) = (struct started){child, role};
    job_note_session(child->pid);
    return 0;
}

void children_forget(struct child *child)
{
    for (size_t i = 0; i < children.count; i++) {
        if (children.started[i].child == child) {
            if (child->running)
                signal_child_group(child->pid, SIGKILL);
            child_release(child);
            children.started[i] = children.started[--children.count];
            return;
        }
    }
}

static const struct started *find_running(pid_t pid)
{
    for (size_t i = 0; i < children.count; i++)
        if (children.started[i].child->running && children.started[i].child->pid == pid)
            return &children.started[i];
    return NULL;
}

bool children_leads(pid_t group)
{
    return find_running(group) != NULL;
}

/* Gives the next child that has ended, unreaped, or 0. Where its orphans do not come to us, this is
 * the last moment at which its group's number is sure to be ours. */
static pid_t end_failed_group(pid_t wanted)
{
    siginfo_t info = {0};
    waitid(wanted > 0 ? P_PID : P_ALL, (id_t)wanted, &info, WEXITED | WNOHANG | WNOWAIT);
    if (info.si_pid && info.si_status && find_running(info.si_pid))
        kill(-info.si_pid, SIGKILL);
    return info.si_pid;
}

static bool reap(pid_t wanted)
{
    if (!is_subreaper() && !(wanted = end_failed_group(wanted)))
        return false;
    int status;
    pid_t pid = waitpid(wanted, &status, WNOHANG);
    const struct started *started = pid > 0 ? find_running(pid) : NULL;
    if (started)
        child_ended(started->child, status);
    else if (pid > 0 && children.orphan_ended)
        children.orphan_ended(children.context, pid, status);
    return pid > 0;
}

void children_on_orphan_end(void (*ended)(void *context, pid_t pid, int status), void *context)
{
    children.orphan_ended = ended;
    children.context = context;
}

void children_reap(pid_t first)
{
    if (first > 0)
        reap(first);
    while (reap(-1))
        ;
}

static pid_t running_rank(size_t i)
{
    const struct started *started = &children.started[i];
    return started->role == ROLE_RANK && started->child->running ? started->child->pid : 0;
}

/* Our children that we did not start. What a helper leaves in its own group is the helper's. */
static struct pids adopted(void)
{
    struct pids orphans = {0};
    if (!has_children())
        return orphans;
    AUTO_PIDS struct pids all = job_children(NULL);
    for (size_t i = 0; i < all.count; i++) {
        const struct started *leader = find_running(getpgid(all.items[i]));
        if (!find_running(all.items[i]) && !(leader && leader->role == ROLE_HELPER) &&
            !pids_has(&children.abandoned, all.items[i]))
            pids_add(&orphans, all.items[i]);
    }
    return orphans;
}

struct proc *children_list(bool with_ranks, size_t *count)
{
    AUTO_PIDS struct pids family = adopted();
    for (size_t i = 0; with_ranks && i < children.count; i++)
        if (running_rank(i))
            pids_add(&family, running_rank(i));
    size_t all_count = 0;
    struct proc *all = family.count ? job_descendants(&all_count) : NULL;
    *count = 0;
    for (size_t i = 0; i < all_count; i++) {
        if (!pids_has(&family, all[i].pid) && !pids_has(&family, all[i].parent))
            continue;
        pids_add(&family, all[i].pid);
        if (all[i].state != 'Z')
            all[(*count)++] = all[i];
    }
    return all;
}

void children_signal_ranks(int signal)
{
    for (size_t i = 0; i < children.count; i++)
        if (running_rank(i))
            kill(running_rank(i), signal);
}

void children_signal_job(int signal)
{
    size_t count;
    AUTO_FREE struct proc *all = job_descendants(&count);
    for (size_t i = 0; i < children.count; i++)
        if (running_rank(i))
            signal_child_group(running_rank(i), signal);
    for (size_t i = 0; i < count; i++)
        if (!find_running(all[i].group))
            proc_signal(&all[i], signal);
}

/* As in `exec > >(tee log)`. It ends by itself after the last words that it is sent; stopped with
 * its group it would lose them, and their writer would die of SIGPIPE in the middle of saving. */
static bool is_log_filter(const struct proc *proc)
{
    static const char *const names[] = {"tee",    "cat",        "ts",   "sed",  "awk",
                                        "gawk",   "mawk",       "grep", "gzip", "zstd",
                                        "logger", "rotatelogs", "tr"};
    size_t i = 0;
    while (i < COUNT_OF(names) && strcmp(proc->name, names[i]) != 0)
        i++;
    if (i == COUNT_OF(names) || find_running(proc->pid))
        return false;
    AUTO_FREE char *input = file_link("/proc/%d/fd/0", proc->pid);
    AUTO_FREE char *ours = file_link("/proc/self/fd/0");
    return input && starts_with(input, "pipe:") && (!ours || strcmp(input, ours) != 0);
}

bool children_filter_has_output(const struct proc *proc)
{
    AUTO_FREE char *input = xformat("/proc/%d/fd/0", proc->pid);
    AUTO_CLOSE int fd = is_log_filter(proc) ? open(input, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    /* With no writer left, only its own last write keeps it alive. */
    return fd >= 0 && poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 1;
}

struct snapshot {
    struct proc *items;
    size_t count;
};

/* A stopped process acts on no signal but SIGKILL until it is continued. */
static void tell_group(pid_t child, int signal, const struct snapshot *job)
{
    pid_t group = getpgid(child);
    bool has_filter = false;
    for (size_t i = 0; i < job->count; i++)
        has_filter |= job->items[i].group == group && is_log_filter(&job->items[i]);
    for (size_t i = 0; has_filter && i < job->count; i++)
        if (job->items[i].group == group && !is_log_filter(&job->items[i]))
            proc_signal(&job->items[i], signal);
    if (!has_filter)
        signal_child_group(child, signal);
    signal_child_group(child, SIGCONT);
}

static void record_descendants(const struct snapshot *job)
{
    AUTO_PIDS struct pids family = {0};
    for (size_t i = 0; i < children.count; i++)
        if (running_rank(i))
            pids_add(&family, running_rank(i));
    for (size_t i = 0; i < job->count; i++) {
        if (!pids_has(&family, job->items[i].parent))
            continue;
        pids_add(&family, job->items[i].pid);
        if (!pids_has(&children.rank_descendants, job->items[i].group))
            pids_add(&children.rank_descendants, job->items[i].group);
    }
}

void children_stop_ranks(int signal)
{
    struct snapshot job;
    job.items = job_descendants(&job.count);
    record_descendants(&job);
    for (size_t i = 0; i < children.count; i++) {
        if (running_rank(i)) {
            tell_group(running_rank(i), signal, &job);
            pids_add(&children.stopped_ranks, running_rank(i));
        }
    }
    free(job.items);
}

static bool ignores(pid_t pid, int signal)
{
    struct proc proc;
    return signal != SIGTERM && proc_read(pid, &proc) &&
           (proc.ignored_signals >> (signal - 1) & 1) && !is_log_filter(&proc);
}

void children_stop_orphans(int signal_of_ranks, bool only_descendants)
{
    AUTO_PIDS struct pids orphans = adopted();
    struct snapshot job = {0};
    for (size_t i = 0; i < orphans.count; i++) {
        pid_t pid = orphans.items[i];
        pid_t group = getpgid(pid);
        /* Nobody is told twice: a second signal would break into a checkpoint's handler. */
        if (pids_has(&children.stopped_ranks, group)) {
            if (!pids_has(&children.told, pid) && ignores(pid, signal_of_ranks)) {
                kill(pid, SIGTERM); /* a shell's background job ignores SIGINT */
                pids_add(&children.told, pid);
            }
        } else if (!pids_has(&children.told, group) &&
                   (!only_descendants || pids_has(&children.rank_descendants, group))) {
            job.items = job.items ? job.items : job_descendants(&job.count);
            tell_group(pid, SIGTERM, &job);
            pids_add(&children.told, group);
        }
    }
    free(job.items);
}

void children_kill(void)
{
    AUTO_PIDS struct pids orphans = adopted();
    /* These are known without /proc. */
    for (size_t i = 0; i < children.count; i++)
        if (children.started[i].child->running)
            signal_child_group(children.started[i].child->pid, SIGKILL);
    for (size_t i = 0; i < orphans.count; i++)
        signal_child_group(orphans.items[i], SIGKILL);
}

static struct pids survivors(struct pids *spared)
{
    AUTO_PIDS struct pids all = job_children(spared);
    struct pids left = {0};
    for (size_t i = 0; i < all.count; i++)
        if (!pids_has(&children.abandoned, all.items[i]))
            pids_add(&left, all.items[i]);
    return left;
}

bool children_remain(void)
{
    if (!has_children())
        return false;
    for (size_t i = 0; i < children.count && !children.abandoned.count; i++)
        if (children.started[i].child->running)
            return true;
    AUTO_PIDS struct pids spared = {0};
    AUTO_PIDS struct pids left = survivors(&spared);
    /* With nothing to explain it, the child is one that /proc does not show yet. */
    return left.count > 0 || !(spared.count || children.abandoned.count);
}

void children_abandon(void)
{
    AUTO_PIDS struct pids left = survivors(NULL);
    AUTO_TEXT struct text text = {0};
    describe_survivors(&text, &left);
    if (text.length)
        say_warning("%s", text.data);
    for (size_t i = 0; i < left.count; i++)
        pids_add(&children.abandoned, left.items[i]);
}

bool children_any_abandoned(void)
{
    AUTO_PIDS struct pids all = children.abandoned.count ? proc_own_children() : (struct pids){0};
    for (size_t i = 0; i < all.count; i++)
        if (pids_has(&children.abandoned, all.items[i]))
            return true;
    return false;
}

void children_reset(void)
{
    pids_free(&children.stopped_ranks);
    pids_free(&children.rank_descendants);
    pids_free(&children.told);
    children_on_orphan_end(NULL, NULL);
    job_forget_sessions();
}

struct orphan_count children_count_orphans(void)
{
    struct orphan_count orphan_count = {0};
    AUTO_PIDS struct pids orphans = adopted();
    for (size_t i = 0; i < orphans.count; i++) {
        pid_t group = getpgid(orphans.items[i]);
        struct proc proc;
        if (pids_has(&children.stopped_ranks, group) ||
            pids_has(&children.rank_descendants, group)) {
            orphan_count.rank_descendants++;
        } else {
            orphan_count.orphans++;
            orphan_count.runnable |= proc_read(orphans.items[i], &proc) && strchr("RD", proc.state);
        }
    }
    return orphan_count;
}

void children_describe_orphans(struct text *text)
{
    enum { SHOWN = 6 };
    AUTO_PIDS struct pids orphans = adopted();
    for (size_t i = 0; i < orphans.count && i < SHOWN; i++) {
        text_item(text, ", ", "%s", "");
        proc_describe(text, orphans.items[i], false);
    }
    if (orphans.count > SHOWN)
        text_printf(text, " and %zu more", orphans.count - SHOWN);
}
