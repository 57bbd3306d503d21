#include "base/shared_server.h"

#include "base/file.h"

static struct pids own_sessions;
static bool saw_tmux_or_screen;  /* a tmux or screen has been below us */
static struct strv master_pipes; /* the other ends of the pipes that ssh masters hold */
static struct pids shared_groups;

static bool listens_on_unix_socket(pid_t pid)
{
    enum { FLAGS = 3, INODE = 6 };
    AUTO_FREE char *path = xformat("/proc/%d/net/unix", pid);
    FILE *table = fopen(path, "re");
    bool found = false;
    for (char line[512]; table && !found && fgets(line, sizeof line, table);) {
        AUTO_STRV struct strv fields = strv_split(line, " \n");
        if (fields.count <= INODE || strcmp(fields.items[FLAGS], "00010000") != 0)
            continue;
        AUTO_FREE char *link = xformat("socket:?%s?", fields.items[INODE]);
        found = proc_has_open(pid, link);
    }
    if (table)
        fclose(table);
    return found;
}

bool is_shared_server(const struct proc *proc)
{
    const char *name = proc->name;
    if (proc->session != proc->pid || proc->state == 'Z')
        return false;
    /* An ssh that only forwards a port has no socket for other clients. */
    if (strcmp(name, "ssh") == 0 || strcmp(name, "tmux") == 0)
        return listens_on_unix_socket(proc->pid);
    return strcmp(name, "tmux: server") == 0 || strcasecmp(name, "screen") == 0 ||
           starts_with(name, "screen-");
}

/* TMUX=SOCKET,PID,SESSION */
static pid_t tmux_named_in(char *const *env)
{
    const char *value = env_get(env, "TMUX");
    const char *comma = value ? strchr(value, ',') : NULL;
    return comma ? (pid_t)strtol(comma + 1, NULL, 10) : 0;
}

/* STY=PID.NAME */
static pid_t screen_named_in(char *const *env)
{
    const char *value = env_get(env, "STY");
    return value ? (pid_t)strtol(value, NULL, 10) : 0;
}

pid_t shared_server_named_in(char *const *env)
{
    return tmux_named_in(env) ? tmux_named_in(env) : screen_named_in(env);
}

static bool shares_our_stderr(pid_t pid)
{
    AUTO_FREE char *ours = file_link("/proc/self/fd/2");
    AUTO_FREE char *its = file_link("/proc/%d/fd/2", pid);
    return ours && its && strcmp(ours, its) == 0 && strcmp(ours, "/dev/null") != 0;
}

/* A process that outlives its tmux or screen window becomes our child, like any orphan. */
static bool came_from_a_server(const struct proc *orphan)
{
    AUTO_STRV struct strv env = proc_environment(orphan);
    pid_t tmux = tmux_named_in(env.items);
    pid_t screen = screen_named_in(env.items);
    if ((tmux && tmux != tmux_named_in(environ)) || (screen && screen != screen_named_in(environ)))
        return true;
    /* setproctitle hides the variables. Assume a window then, unless it shares our stderr. */
    return saw_tmux_or_screen && orphan->address_space && !env_get(env.items, "GPULAUNCH_JOB_ID") &&
           !shares_our_stderr(orphan->pid);
}

/* "r" or "w", and the pipe; or "" for anything else. */
static char *pipe_end(pid_t pid, const char *fd, bool other_end)
{
    struct stat info;
    AUTO_FREE char *path = xformat("/proc/%d/fd/%s", pid, fd);
    AUTO_FREE char *link = file_link("%s", path);
    if (!link || !starts_with(link, "pipe:") || lstat(path, &info) < 0)
        return xstrdup("");
    return xformat("%c%s", ((info.st_mode & S_IWUSR) != 0) != other_end ? 'w' : 'r', link);
}

static void note_server(const struct proc *server)
{
    bool is_master = strcmp(server->name, "ssh") == 0;
    saw_tmux_or_screen |= !is_master;
    AUTO_STRV struct strv fds =
        is_master ? file_list("/proc/%d/fd", server->pid) : (struct strv){0};
    for (size_t i = 0; i < fds.count; i++) {
        AUTO_FREE char *end = pipe_end(server->pid, fds.items[i], true);
        if (*end)
            strv_add(&master_pipes, end);
    }
}

/* A master's connection may run through its ProxyJump or ProxyCommand, which stays in the process
 * group of whoever ran ssh. */
static bool is_masters_proxy(const struct proc *proc)
{
    AUTO_FREE char *input = master_pipes.count ? pipe_end(proc->pid, "0", false) : NULL;
    if (!input || !strv_has(&master_pipes, input))
        return false;
    /* `ssh -W` moves its output to another descriptor. */
    AUTO_STRV struct strv fds = file_list("/proc/%d/fd", proc->pid);
    bool proxy = false;
    for (size_t i = 0; i < fds.count && !proxy; i++) {
        AUTO_FREE char *end = pipe_end(proc->pid, fds.items[i], false);
        proxy = *end == 'w' && strv_has(&master_pipes, end);
    }
    if (proxy && !pids_has(&shared_groups, proc->group))
        pids_add(&shared_groups, proc->group);
    return proxy;
}

static bool is_spared(const struct proc *proc)
{
    if (is_masters_proxy(proc))
        return true;
    if (pids_has(&own_sessions, proc->session) || proc->session == getsid(0))
        return false;
    return is_shared_server(proc) || (proc->parent == getpid() && came_from_a_server(proc));
}

/* A server is a daemon, and so our own child. */
static void find_servers(const struct pids *children)
{
    strv_free(&master_pipes);
    for (size_t i = 0; i < children->count; i++) {
        struct proc proc;
        if (!pids_has(&own_sessions, getsid(children->items[i])) &&
            proc_read(children->items[i], &proc) && is_shared_server(&proc))
            note_server(&proc);
    }
}

bool job_group_is_shared(pid_t group)
{
    return pids_has(&shared_groups, group);
}

void job_note_session(pid_t session)
{
    pids_add(&own_sessions, session);
}

void job_forget_session(pid_t session)
{
    for (size_t i = own_sessions.count; i-- > 0;)
        if (own_sessions.items[i] == session)
            own_sessions.items[i] = own_sessions.items[--own_sessions.count];
}

struct pids job_children(struct pids *spared)
{
    AUTO_PIDS struct pids all = proc_own_children();
    struct pids children = {0};
    find_servers(&all);
    for (size_t i = 0; i < all.count; i++) {
        struct proc proc;
        bool surely_own = !master_pipes.count && pids_has(&own_sessions, getsid(all.items[i]));
        if (surely_own || !proc_read(all.items[i], &proc) || !is_spared(&proc))
            pids_add(&children, all.items[i]);
        else if (spared)
            pids_add(spared, all.items[i]);
    }
    return children;
}

struct procs job_descendants(void)
{
    AUTO_PIDS struct pids children = proc_own_children();
    find_servers(&children);
    return proc_descendants(getpid(), is_spared);
}
