#include "base/containment.h"

#include "base/file.h"

#include <sys/prctl.h>

struct numbers job_sessions;

static bool saw_tmux_or_screen; /* one has been below us */
/* The pipes that the ssh masters below us hold, by their links in /proc. */
static struct strv masters_write, masters_read;
/* The groups of the job that also have a process that is spared. */
static struct numbers shared_groups;

static bool listens_on_unix_socket(pid_t pid)
{
    AUTO_FREE char *table = file_read("/proc/%d/net/unix", pid);
    /* These are the flags of a listener. Its type, its state and its inode follow. */
    for (char *at = table; at && (at = strstr(at, " 00010000 ")); at++) {
        char inode[32];
        if (sscanf(at, "%*s %*s %*s %31s", inode) == 1 &&
            proc_has_open(pid, make_label("socket:?%s?", inode).text))
            return true;
    }
    return false;
}

bool is_shared_server(const struct proc *proc)
{
    if (proc->session != proc->pid || proc->state == 'Z')
        return false;
    /* An ssh that only forwards a port has no socket for other clients. */
    if (is_one_of(proc->name, "ssh tmux"))
        return listens_on_unix_socket(proc->pid);
    /* gl-ssh holds a connection of --hosts. It outlives a killed launcher to stop that host. */
    return same_text(proc->name, "tmux: server") ||
           is_one_of(proc->name, "screen SCREEN screen-* gl-ssh");
}

/* TMUX=SOCKET,PID,SESSION */
static pid_t tmux_named_in(char *const *env)
{
    return (pid_t)MAX(number_after(env_get(env, "TMUX"), ","), 0);
}

/* STY=PID.NAME */
static pid_t screen_named_in(char *const *env)
{
    return (pid_t)strtol(or_empty(env_get(env, "STY")), NULL, 10);
}

pid_t shared_server_named_in(char *const *env)
{
    return tmux_named_in(env) ? tmux_named_in(env) : screen_named_in(env);
}

/* A process that outlives its tmux or screen window becomes our child, like any orphan. */
static bool came_from_a_server(const struct proc *orphan)
{
    AUTO_STRV struct strv env = proc_environment(orphan);
    pid_t tmux = tmux_named_in(env.items);
    pid_t screen = screen_named_in(env.items);
    if (tmux && tmux != tmux_named_in(environ))
        return true;
    if (screen && screen != screen_named_in(environ))
        return true;
    if (!saw_tmux_or_screen || !orphan->address_space || env_get(env.items, "GPULAUNCH_JOB_ID"))
        return false;
    /* setproctitle hides the variables. Assume a window then, unless it shares our stderr. */
    AUTO_FREE char *ours = file_link("/proc/self/fd/2");
    AUTO_FREE char *its = file_link("/proc/%d/fd/2", orphan->pid);
    return !its || !same_text(ours, its) || same_text(its, "/dev/null");
}

/* The permissions of a link in /proc show how the descriptor was opened. */
static bool is_for_writing(pid_t pid, int fd)
{
    struct stat info;
    return lstat(make_label("/proc/%d/fd/%d", pid, fd).text, &info) == 0 && info.st_mode & S_IWUSR;
}

/* Returns all our children. A server is a daemon, so it is among them. */
static struct numbers find_servers(void)
{
    strv_free(&masters_write);
    strv_free(&masters_read);
    struct numbers children = proc_own_children();
    FOR_EACH (child, children) {
        pid_t pid = *child;
        struct proc proc;
        if (numbers_has(&job_sessions, getsid(pid)) || !proc_read(pid, &proc) ||
            !is_shared_server(&proc))
            continue;
        if (!same_text(proc.name, "ssh")) {
            saw_tmux_or_screen = true;
            continue;
        }
        AUTO_OPEN_FILES struct open_file *files = proc_open_files(pid);
        for (struct open_file *file = files; file->link; file++)
            if (starts_with(file->link, "pipe:"))
                strv_add(is_for_writing(pid, file->fd) ? &masters_write : &masters_read,
                         file->link);
    }
    return children;
}

/* A master's connection may run through its ProxyJump or ProxyCommand, which stays in the process
 * group of whoever ran ssh. Only the proxy both reads from the master and writes to it. */
static bool is_masters_proxy(const struct proc *proc)
{
    AUTO_FREE char *input = masters_write.count ? file_link("/proc/%d/fd/0", proc->pid) : NULL;
    if (!input || !strv_has(&masters_write, input))
        return false;
    /* `ssh -W` moves its output to another descriptor. */
    AUTO_OPEN_FILES struct open_file *files = proc_open_files(proc->pid);
    for (struct open_file *file = files; file->link; file++)
        if (strv_has(&masters_read, file->link) && is_for_writing(proc->pid, file->fd))
            return true;
    return false;
}

static bool is_spared(const struct proc *proc)
{
    if (is_masters_proxy(proc)) {
        if (!numbers_has(&shared_groups, proc->group))
            numbers_add(&shared_groups, proc->group);
        return true;
    }
    if (numbers_has(&job_sessions, proc->session) || proc->session == getsid(0))
        return false;
    return is_shared_server(proc) || (proc->parent == getpid() && came_from_a_server(proc));
}

struct numbers job_children(struct numbers *spared)
{
    struct numbers children = {0};
    if (!has_children())
        return children;
    AUTO_NUMBERS struct numbers all = find_servers();
    FOR_EACH (child, all) {
        pid_t pid = *child;
        struct proc proc;
        bool is_surely_own = !masters_write.count && numbers_has(&job_sessions, getsid(pid));
        if (is_surely_own || !proc_read(pid, &proc) || !is_spared(&proc))
            numbers_add(&children, pid);
        else if (spared)
            numbers_add(spared, pid);
    }
    return children;
}

struct procs job_descendants(void)
{
    if (!has_children())
        return (struct procs){0};
    free(find_servers().items);
    return proc_descendants(getpid(), is_spared);
}

void signal_child_group(pid_t child, int signal)
{
    /* Until its setsid, a new child is still in our own group. */
    pid_t group = getpgid(child);
    if (numbers_has(&shared_groups, group)) {
        AUTO_PROCS struct procs job = job_descendants();
        FOR_EACH (process, job)
            if (process->group == group)
                proc_signal(process, signal);
        return;
    }
    bool has_reached_group = group > 1 && group != getpgrp() && kill(-group, signal) == 0;
    /* The child may have left that group since, so SIGKILL also goes to its pid. */
    if (!has_reached_group || signal == SIGKILL)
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
        AUTO_NUMBERS struct numbers spared = {0};
        AUTO_NUMBERS struct numbers children = job_children(&spared);
        if (spared.count && !children.count)
            return true;
        FOR_EACH (child, children)
            signal_child_group(*child, SIGKILL);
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

void describe_survivors(struct text *text, const struct numbers *survivors)
{
    FOR_EACH (survivor, *survivors) {
        struct proc proc = {.state = '?'};
        proc_read(*survivor, &proc);
        text_item(text, "\n", "cannot kill ");
        proc_describe(text, *survivor, false);
        text_printf(text, ", in state %c: %s", proc.state, why_it_survives(*survivor, proc.state));
    }
}

int kill_pipe_open(struct kill_pipe *kill_pipe)
{
    *kill_pipe = KILL_PIPE_NONE;
    return pipe2(kill_pipe->ends, O_CLOEXEC);
}

static int set_on_both_ends(const struct kill_pipe *kill_pipe, int command, int value)
{
    int first = fcntl(kill_pipe->ends[0], command, value);
    int second = fcntl(kill_pipe->ends[1], command, value);
    return first < 0 || second < 0 ? -1 : 0;
}

/* gVisor sends the signal as soon as O_ASYNC is set on a writable end, so set the owner last. Until
 * kill_pipe_enable, the signal is the harmless SIGURG. */
int kill_pipe_set_group(const struct kill_pipe *kill_pipe, pid_t group)
{
    if (set_on_both_ends(kill_pipe, F_SETSIG, SIGURG) < 0 ||
        set_on_both_ends(kill_pipe, F_SETFL, O_ASYNC) < 0)
        return -1;
    return set_on_both_ends(kill_pipe, F_SETOWN, -group);
}

int kill_pipe_enable(const struct kill_pipe *kill_pipe)
{
    return set_on_both_ends(kill_pipe, F_SETSIG, SIGKILL);
}

void kill_pipe_release(struct kill_pipe *kill_pipe)
{
    if (kill_pipe->ends[0] >= 0 || kill_pipe->ends[1] >= 0)
        set_on_both_ends(kill_pipe, F_SETFL, 0);
    close_at(&kill_pipe->ends[0]);
    close_at(&kill_pipe->ends[1]);
}

static bool signals_when_closed(int end)
{
    sigset_t harmless;
    sigemptyset(&harmless);
    sigaddset(&harmless, SIGURG);
    struct kill_pipe kill_pipe;
    if (kill_pipe_open(&kill_pipe) < 0)
        return false;
    if (kill_pipe_set_group(&kill_pipe, getpid()) == 0)
        close_at(&kill_pipe.ends[end]);
    bool signalled = sigtimedwait(&harmless, NULL, &(struct timespec){0}) == SIGURG;
    kill_pipe_release(&kill_pipe);
    return signalled;
}

bool kill_pipe_works(void)
{
    return signals_when_closed(0) && signals_when_closed(1);
}
