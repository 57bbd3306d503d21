#include "launcher/process/children.h"

#include "base/containment.h"
#include "base/file.h"
#include "base/loop.h"
#include "launcher/console/console.h"

/* No event announces a new process group, so we look for them. A search that takes long is made
 * less often: it may use 0.5 % of a core while the machine starts processes, and otherwise 0.2 %.
 */
#define SHORTEST_PAUSE 0.2
#define LONGEST_PAUSE 5
#define PAUSE_PER_WORK 200
#define PAUSE_PER_WORK_IF_STEADY 500
#define MOST_KILL_PIPES 256

/* A child that we have started. */
struct started {
    pid_t pid;           /* also of its session; 0 once a helper's session is empty */
    struct child *child; /* NULL once it is closed */
    enum scope scope;
    bool is_rank;
    bool running;
};

/* A process group that the job has made for itself, as a daemon or another launcher does. */
struct other_group {
    struct proc member; /* while this lives in the group, the number means the same group */
    struct kill_pipe kill_pipe;
};

static struct started *started;
static size_t started_count;
static struct numbers abandoned;
static struct numbers signalled; /* the groups that got `their_signal` from someone else */
static int their_signal;
static void (*orphan_ended)(void *context, pid_t pid, int status);
static void *orphan_context;

static struct job_snapshot snapshot;
static bool is_current; /* it was taken after the loop's last turn */
static double next_snapshot, next_snapshot_if_steady;
static long long newest_pid; /* of the machine, just before the snapshot */
static struct other_group *other_groups;
static size_t other_count;

int children_spawn_rank(const struct spawn *spawn, struct child *child, struct error *err)
{
    if (children_spawn_helper(spawn, SCOPE_ATTEMPT, child, err) < 0)
        return -1;
    started[started_count - 1].is_rank = true;
    return 0;
}

int children_spawn_helper(const struct spawn *spawn, enum scope scope, struct child *child,
                          struct error *err)
{
    if (spawn_child(spawn, child, err) < 0)
        return -1;
    *APPEND(started, started_count) = (struct started){child->pid, child, scope, .running = true};
    numbers_add(&job_sessions, child->pid);
    return 0;
}

void children_forget(struct child *child)
{
    FOR_ARRAY (entry, started, started_count) {
        if (entry->child != child)
            continue;
        if (child->running)
            signal_child_group(child->pid, SIGKILL);
        child_release(child);
        entry->child = NULL;
    }
}

static struct started *find_running(pid_t pid)
{
    FOR_ARRAY (entry, started, started_count)
        if (entry->running && entry->pid == pid)
            return entry;
    return NULL;
}

/* The child that we started with this pid, or else the one that leads its session; or NULL. */
static const struct started *find_origin(pid_t pid)
{
    const struct started *itself = find_running(pid); /* it may not have called setsid yet */
    if (itself)
        return itself;
    pid_t session = getsid(pid);
    for (size_t i = started_count; i-- > 0;)
        if (started[i].pid == session)
            return &started[i];
    return NULL;
}

bool children_leads(pid_t group)
{
    const struct started *leader = find_running(group);
    return leader && leader->child;
}

static bool is_running_rank(pid_t child)
{
    const struct started *entry = find_running(child);
    return entry && entry->is_rank && entry->child;
}

/* Whether we did not start this child. What is in a helper's session is the helper's. */
static bool is_orphan(pid_t child)
{
    if (find_running(child) || numbers_has(&abandoned, child))
        return false;
    const struct started *origin = find_origin(child);
    return !origin || origin->is_rank;
}

/* Our children that belong to the job. Those that we started come first, and need no /proc. */
static struct numbers list_children(struct numbers *spared)
{
    struct numbers all = {0};
    FOR_ARRAY (entry, started, started_count)
        if (entry->running)
            numbers_add(&all, entry->pid);
    AUTO_NUMBERS struct numbers listed = job_children(spared);
    FOR_EACH (pid, listed)
        if (!find_running(*pid))
            numbers_add(&all, *pid);
    return all;
}

struct numbers children_of_attempt(bool with_ranks)
{
    struct numbers found = {0};
    AUTO_NUMBERS struct numbers all = list_children(NULL);
    FOR_EACH (pid, all)
        if (is_orphan(*pid) || (with_ranks && is_running_rank(*pid)))
            numbers_add(&found, *pid);
    return found;
}

int children_orphans(void)
{
    AUTO_NUMBERS struct numbers orphans = children_of_attempt(false);
    return (int)orphans.count;
}

void children_describe_orphans(struct text *text)
{
    enum { SHOWN = 6 };
    AUTO_NUMBERS struct numbers orphans = children_of_attempt(false);
    for (size_t i = 0; i < orphans.count && i < SHOWN; i++) {
        text_item(text, ", ", "%s", "");
        proc_describe(text, orphans.items[i], false);
    }
    if (orphans.count > SHOWN)
        text_printf(text, " and %zu more", orphans.count - SHOWN);
}

void children_on_orphan_end(void (*ended)(void *context, pid_t pid, int status), void *context)
{
    orphan_ended = ended;
    orphan_context = context;
}

/* Reaps this child, or any for -1. Returns whether one had ended. */
static bool reap(pid_t wanted)
{
    /* Without a subreaper, a failed child's group must be killed before the child is reaped. That
     * is the last moment at which the group's number is surely ours. */
    if (!is_subreaper()) {
        siginfo_t info = {0};
        waitid(wanted > 0 ? P_PID : P_ALL, (id_t)wanted, &info, WEXITED | WNOHANG | WNOWAIT);
        wanted = info.si_pid;
        if (!wanted)
            return false;
        if (info.si_status && find_running(wanted))
            kill(-wanted, SIGKILL);
    }
    int status;
    pid_t pid = waitpid(wanted, &status, WNOHANG);
    if (pid <= 0)
        return false;
    struct started *entry = find_running(pid);
    if (entry) {
        entry->running = false;
        if (entry->child)
            child_ended(entry->child, status);
    } else if (orphan_ended) {
        orphan_ended(orphan_context, pid, status);
    }
    return true;
}

static bool has_child_in(pid_t session)
{
    AUTO_NUMBERS struct numbers own = proc_own_children();
    FOR_EACH (pid, own)
        if (getsid(*pid) == session)
            return true;
    return false;
}

void children_reap(pid_t first)
{
    if (first > 0)
        reap(first);
    while (reap(-1))
        ;
    /* Once a helper's session is empty, a daemon of the ranks may get its number. */
    FOR_ARRAY (entry, started, started_count) {
        bool is_ended_helper = entry->pid && !entry->running && !entry->is_rank;
        if (is_ended_helper && !has_child_in(entry->pid))
            entry->pid = 0;
    }
}

static bool is_still_in_group(const struct proc *member, const struct proc *now)
{
    return proc_is_same(member, now) && now->group == member->group;
}

/* The kill pipe ends this group too, if all of the launcher's processes are killed at once. */
static void add_kill_pipe(const struct proc *member)
{
    FOR_ARRAY (other, other_groups, other_count)
        if (other->member.group == member->group)
            return;
    /* Each pipe takes two descriptors; leave enough for the job. */
    struct other_group group = {.member = *member};
    if (other_count >= MIN((size_t)sysconf(_SC_OPEN_MAX) / 8, MOST_KILL_PIPES) ||
        kill_pipe_open(&group.kill_pipe) < 0)
        return;
    /* An unrelated group may have reused the number since the snapshot, so check again. */
    struct proc now;
    bool is_set = kill_pipe_set_group(&group.kill_pipe, member->group) == 0;
    bool is_right = is_set && proc_read(member->pid, &now) && is_still_in_group(member, &now);
    if (is_right && kill_pipe_enable(&group.kill_pipe) == 0)
        *APPEND(other_groups, other_count) = group;
    else
        kill_pipe_release(&group.kill_pipe);
}

static void release_kill_pipes(void)
{
    for (size_t i = other_count; i-- > 0;) {
        const struct proc *member = &other_groups[i].member;
        const struct job_process *now = snapshot_find(&snapshot, member->pid);
        if (now && is_still_in_group(member, &now->proc))
            continue;
        kill_pipe_release(&other_groups[i].kill_pipe);
        other_groups[i] = other_groups[--other_count];
    }
}

static long long read_newest_pid(void)
{
    AUTO_FREE char *load = file_read("/proc/loadavg");
    return number_after(strrchr(or_empty(load), ' '), "");
}

/* Whether the list lacks a process of the last snapshot that is still alive. */
static bool misses_one(const struct procs *listed)
{
    FOR_EACH (known, snapshot) {
        size_t i = 0;
        while (i < listed->count && listed->items[i].pid != known->proc.pid)
            i++;
        if (i == listed->count && proc_is_alive(&known->proc))
            return true;
    }
    return false;
}

static void take_snapshot(void)
{
    is_current = true;
    double began = clock_read(CLOCK_THREAD_CPUTIME_ID);
    newest_pid = read_newest_pid();
    AUTO_PROCS struct procs listed = job_descendants();
    /* A process whose parent exits during the search is missed. Its save would count as done. */
    if (misses_one(&listed)) {
        procs_free(&listed);
        listed = job_descendants();
    }
    snapshot_update(&snapshot, &listed, loop_now());
    release_kill_pipes();
    FOR_EACH (process, snapshot) {
        if (process->proc.state == 'Z')
            continue;
        const struct job_process *top = process;
        while (top->parent)
            top = top->parent;
        process->of_attempt = is_running_rank(top->proc.pid) || is_orphan(top->proc.pid);
        if (!children_leads(process->proc.group) && process->proc.session != getpid())
            add_kill_pipe(&process->proc);
    }
    double work = clock_read(CLOCK_THREAD_CPUTIME_ID) - began;
    next_snapshot = clock_now() + fmax(SHORTEST_PAUSE, fmin(work * PAUSE_PER_WORK, LONGEST_PAUSE));
    next_snapshot_if_steady = clock_now() + fmin(work * PAUSE_PER_WORK_IF_STEADY, LONGEST_PAUSE);
}

struct job_snapshot *children_snapshot(void)
{
    if (!is_current)
        take_snapshot();
    return &snapshot;
}

struct job_snapshot *children_last_snapshot(void)
{
    return &snapshot;
}

void children_end_turn(void)
{
    is_current = false;
    if (next_snapshot == 0) /* a job that is over sooner needs none */
        next_snapshot = clock_now() + SHORTEST_PAUSE;
    if (clock_now() < next_snapshot)
        return;
    /* A sandbox may show 0 for the newest pid. */
    bool is_steady = newest_pid > 0 && read_newest_pid() == newest_pid;
    if (!is_steady || clock_now() >= next_snapshot_if_steady)
        take_snapshot();
}

void other_groups_refresh(void)
{
    if (other_count)
        take_snapshot();
}

void children_signal_ranks(int signal)
{
    FOR_ARRAY (entry, started, started_count)
        if (is_running_rank(entry->pid))
            kill(entry->pid, signal);
}

void children_signal_job(int signal)
{
    AUTO_PROCS struct procs all = job_descendants();
    FOR_ARRAY (entry, started, started_count)
        if (is_running_rank(entry->pid))
            signal_child_group(entry->pid, signal);
    FOR_EACH (proc, all)
        if (!find_running(proc->group))
            proc_signal(proc, signal);
}

void children_note_stop_signal(int signal)
{
    take_snapshot();
    numbers_free(&signalled);
    FOR_EACH (process, snapshot)
        numbers_add(&signalled, process->proc.group);
    their_signal = signal;
}

bool children_have_signal(pid_t group, int signal)
{
    return signal == their_signal && numbers_has(&signalled, group);
}

bool children_reads_pipe(pid_t pid)
{
    AUTO_FREE char *input = file_link("/proc/%d/fd/0", pid);
    AUTO_FREE char *ours = file_link("/proc/self/fd/0");
    return starts_with(input, "pipe:") && !same_text(input, ours);
}

bool children_is_log_filter(const struct proc *proc)
{
    return is_one_of(proc->name,
                     "tee cat ts sed awk gawk mawk grep gzip zstd logger rotatelogs tr") &&
           !find_running(proc->pid) && children_reads_pipe(proc->pid);
}

bool children_filter_has_output(const struct proc *proc)
{
    if (!children_is_log_filter(proc))
        return false;
    AUTO_CLOSE int fd =
        open(make_label("/proc/%d/fd/0", proc->pid).text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    /* POLLIN: it has unread input. POLLHUP: its input has ended, so it is still writing. */
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 1;
}

/* Whether the end of this scope ends a child of this origin, which may be NULL. */
static bool is_in_scope(const struct started *origin, enum scope scope)
{
    if (scope == SCOPE_JOB)
        return true;
    if (origin && origin->scope == SCOPE_TASK)
        return !origin->child;
    return scope == SCOPE_ATTEMPT && (!origin || origin->scope == SCOPE_ATTEMPT);
}

/* Sets `*sees_any`, unless we know of no child at all. */
static struct numbers list_scope(enum scope scope, bool *sees_any)
{
    AUTO_NUMBERS struct numbers spared = {0};
    AUTO_NUMBERS struct numbers all = list_children(&spared);
    *sees_any = all.count || spared.count || abandoned.count;
    struct numbers found = {0};
    FOR_EACH (pid, all)
        if (is_in_scope(find_origin(*pid), scope) && !numbers_has(&abandoned, *pid))
            numbers_add(&found, *pid);
    return found;
}

void children_kill(enum scope scope)
{
    AUTO_NUMBERS struct numbers found = list_scope(scope, &(bool){0});
    FOR_EACH (pid, found)
        signal_child_group(*pid, SIGKILL);
}

bool children_remain(enum scope scope)
{
    /* This is asked on every turn, so it avoids /proc where it can. */
    FOR_ARRAY (entry, started, started_count)
        if (!abandoned.count && entry->running && is_in_scope(entry, scope))
            return true;
    if (!has_children())
        return false;
    bool sees_any;
    AUTO_NUMBERS struct numbers found = list_scope(scope, &sees_any);
    /* /proc may not show an orphan yet. */
    return found.count > 0 || (!sees_any && scope != SCOPE_TASK);
}

void children_abandon(enum scope scope)
{
    AUTO_NUMBERS struct numbers left = list_scope(scope, &(bool){0});
    AUTO_TEXT struct text text = {0};
    describe_survivors(&text, &left);
    if (text.length)
        say_warning("%s", text.data);
    FOR_EACH (pid, left)
        numbers_add(&abandoned, *pid);
}

bool children_any_abandoned(void)
{
    siginfo_t info;
    FOR_EACH (pid, abandoned)
        if (waitid(P_PID, (id_t)*pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0)
            return true;
    return false;
}

void children_close_scope(enum scope scope)
{
    size_t kept = 0;
    numbers_free(&job_sessions);
    FOR_ARRAY (entry, started, started_count) {
        if (entry->child || entry->running || !is_in_scope(entry, scope)) {
            started[kept++] = *entry;
            numbers_add(&job_sessions, entry->pid);
        }
    }
    started_count = kept;
    if (scope == SCOPE_TASK)
        return;
    orphan_ended = NULL;
    their_signal = 0;
}
