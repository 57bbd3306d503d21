#include "launcher/children.h"

#include "base/clock.h"
#include "base/sweep.h"
#include "launcher/console.h"

#include <signal.h>
#include <stdlib.h>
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
    struct pids heirs;         /* groups that were below those ranks, as behind timeout or setsid */
    struct pids told;          /* groups of strays, and single processes, that got SIGTERM */
    struct pids abandoned;
    double next_search; /* reading every stray's mappings is slow */
    bool hold_gpu;      /* at the last search */
} children;

int children_spawn(const struct spawn *spawn, enum role role, struct child *child,
                   struct error *err)
{
    if (spawn_child(spawn, child, err) < 0)
        return -1;
    *APPEND(children.started, children.count) = (struct started){child, role};
    return 0;
}

void children_forget(struct child *child)
{
    for (size_t i = 0; i < children.count; i++) {
        if (children.started[i].child == child) {
            if (child->running)
                sweep_signal_group(child->pid, SIGKILL);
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
    if (!sweep_adopts_orphans() && !(wanted = end_failed_group(wanted)))
        return false;
    int status;
    pid_t pid = waitpid(wanted, &status, WNOHANG);
    const struct started *started = pid > 0 ? find_running(pid) : NULL;
    if (started)
        child_ended(started->child, status);
    return pid > 0;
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
    struct pids strays = {0};
    if (!sweep_has_children())
        return strays;
    AUTO_PIDS struct pids all = proc_own_children();
    for (size_t i = 0; i < all.count; i++) {
        const struct started *leader = find_running(getpgid(all.items[i]));
        if (!find_running(all.items[i]) && !(leader && leader->role == ROLE_HELPER) &&
            !pids_has(&children.abandoned, all.items[i]))
            pids_add(&strays, all.items[i]);
    }
    return strays;
}

/* The adopted, and all below them. */
static struct proc *stray_tree(size_t *count)
{
    AUTO_PIDS struct pids family = adopted();
    size_t all_count;
    struct proc *all = proc_descendants(&all_count);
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
    for (size_t i = 0; i < children.count; i++)
        if (running_rank(i))
            sweep_signal_group(running_rank(i), signal);
    size_t count;
    AUTO_FREE struct proc *all = proc_descendants(&count);
    for (size_t i = 0; i < count; i++)
        if (!find_running(all[i].group))
            proc_signal(&all[i], signal);
}

/* A stopped process acts on no signal but SIGKILL until it is continued. */
static void tell_group(pid_t child, int signal)
{
    sweep_signal_group(child, signal);
    sweep_signal_group(child, SIGCONT);
}

static void record_heirs(void)
{
    AUTO_PIDS struct pids family = {0};
    for (size_t i = 0; i < children.count; i++)
        if (running_rank(i))
            pids_add(&family, running_rank(i));
    size_t count = 0;
    AUTO_FREE struct proc *all = family.count ? proc_descendants(&count) : NULL;
    for (size_t i = 0; i < count; i++) {
        if (!pids_has(&family, all[i].parent))
            continue;
        pids_add(&family, all[i].pid);
        if (!pids_has(&children.heirs, all[i].group))
            pids_add(&children.heirs, all[i].group);
    }
}

void children_stop_ranks(int signal)
{
    record_heirs();
    for (size_t i = 0; i < children.count; i++) {
        if (running_rank(i)) {
            tell_group(running_rank(i), signal);
            pids_add(&children.stopped_ranks, running_rank(i));
        }
    }
}

static bool ignores(pid_t pid, int signal)
{
    struct proc proc;
    return signal != SIGTERM && proc_read(pid, &proc) && (proc.ignored_signals >> (signal - 1) & 1);
}

void children_stop_strays(int signal_of_ranks)
{
    AUTO_PIDS struct pids strays = adopted();
    for (size_t i = 0; i < strays.count; i++) {
        pid_t pid = strays.items[i];
        pid_t group = getpgid(pid);
        /* Nobody is told twice: a second signal would break into a checkpoint's handler. */
        if (!pids_has(&children.stopped_ranks, group) && !pids_has(&children.told, group)) {
            tell_group(pid, SIGTERM);
            pids_add(&children.told, group);
        } else if (pids_has(&children.stopped_ranks, group) && !pids_has(&children.told, pid) &&
                   ignores(pid, signal_of_ranks)) {
            kill(pid, SIGTERM); /* a shell's background job ignores SIGINT */
            pids_add(&children.told, pid);
        }
    }
}

/* In a container NVML's pids may be the host's, so its word counts only with an open file. */
static enum gpu_use gpu_use_of(const struct proc *proc, const struct pids *listed)
{
    enum gpu_use use = proc_gpu_use(proc);
    return use != GPU_UNUSED && pids_has(listed, proc->pid) ? GPU_HELD : use;
}

bool children_hold_gpu(const struct pids *listed)
{
    if (clock_now() < children.next_search)
        return children.hold_gpu;
    size_t count;
    AUTO_FREE struct proc *strays = stray_tree(&count);
    children.hold_gpu = false;
    for (size_t i = 0; i < count && !children.hold_gpu; i++) {
        enum gpu_use use = gpu_use_of(&strays[i], listed);
        children.hold_gpu = use == GPU_HELD || use == GPU_PERHAPS_HELD;
    }
    children.next_search = clock_now() + 1;
    return children.hold_gpu;
}

void children_kill_gpu_holders(const struct pids *listed)
{
    if (clock_now() < children.next_search)
        return;
    size_t count;
    AUTO_FREE struct proc *strays = stray_tree(&count);
    for (size_t i = 0; i < count; i++) {
        if (pids_has(&children.told, -strays[i].pid) || gpu_use_of(&strays[i], listed) != GPU_HELD)
            continue;
        AUTO_TEXT struct text who = {0};
        proc_describe(&who, strays[i].pid, false);
        say_warning("killing %s, which the ranks left behind and which holds a GPU", who.data);
        proc_signal(&strays[i], SIGKILL);
        pids_add(&children.told, -strays[i].pid); /* negative: no group has that number */
    }
    children.next_search = clock_now() + 1;
}

void children_kill(void)
{
    /* These are known without /proc. */
    for (size_t i = 0; i < children.count; i++)
        if (children.started[i].child->running)
            sweep_signal_group(children.started[i].child->pid, SIGKILL);
    AUTO_PIDS struct pids strays = adopted();
    for (size_t i = 0; i < strays.count; i++)
        sweep_signal_group(strays.items[i], SIGKILL);
}

static struct pids survivors(void)
{
    AUTO_PIDS struct pids all = proc_own_children();
    struct pids left = {0};
    for (size_t i = 0; i < all.count; i++)
        if (!pids_has(&children.abandoned, all.items[i]))
            pids_add(&left, all.items[i]);
    return left;
}

bool children_remain(void)
{
    if (!children.abandoned.count)
        return sweep_has_children();
    AUTO_PIDS struct pids left = survivors();
    return left.count > 0;
}

void children_abandon(void)
{
    AUTO_PIDS struct pids left = survivors();
    AUTO_TEXT struct text text = {0};
    sweep_describe_survivors(&text, &left);
    if (text.length)
        say_warning("%s", text.data);
    for (size_t i = 0; i < left.count; i++)
        pids_add(&children.abandoned, left.items[i]);
}

bool children_any_abandoned(void)
{
    return children.abandoned.count > 0 && sweep_has_children();
}

void children_reset(void)
{
    pids_free(&children.stopped_ranks);
    pids_free(&children.heirs);
    pids_free(&children.told);
}

struct census children_census(void)
{
    struct census census = {0};
    AUTO_PIDS struct pids strays = adopted();
    for (size_t i = 0; i < strays.count; i++) {
        pid_t group = getpgid(strays.items[i]);
        if (pids_has(&children.stopped_ranks, group) || pids_has(&children.heirs, group))
            census.heirs++;
        else
            census.strays++;
    }
    return census;
}

void children_describe_strays(struct text *text)
{
    enum { SHOWN = 6 };
    AUTO_PIDS struct pids strays = adopted();
    for (size_t i = 0; i < strays.count && i < SHOWN; i++) {
        text_item(text, ", ", "%s", "");
        proc_describe(text, strays.items[i], false);
    }
    if (strays.count > SHOWN)
        text_printf(text, " and %zu more", strays.count - SHOWN);
}
