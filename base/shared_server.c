#include "base/shared_server.h"

#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static struct pids own_sessions;
static bool server_seen;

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

/* What outlives its window is handed to us, like any orphan below us. */
static bool came_from_a_server(const struct proc *orphan)
{
    AUTO_STRV struct strv env = proc_environment(orphan);
    pid_t tmux = tmux_named_in(env.items);
    pid_t screen = screen_named_in(env.items);
    if ((tmux && tmux != tmux_named_in(environ)) || (screen && screen != screen_named_in(environ)))
        return true;
    /* It hides its variables, as setproctitle does, so it may have. */
    return server_seen && orphan->address_space && !env_get(env.items, "GPULAUNCH_JOB_ID");
}

static bool is_spared(const struct proc *proc)
{
    if (pids_has(&own_sessions, proc->session) || proc->session == getsid(0))
        return false;
    bool server = is_shared_server(proc);
    server_seen |= server;
    return server || (proc->parent == getpid() && came_from_a_server(proc));
}

void job_note_session(pid_t session)
{
    pids_add(&own_sessions, session);
}

void job_forget_sessions(void)
{
    pids_free(&own_sessions);
}

struct pids job_children(struct pids *spared)
{
    AUTO_PIDS struct pids all = proc_own_children();
    struct pids children = {0};
    AUTO_FREE struct proc *others = xcalloc(all.count, sizeof *others);
    for (size_t i = 0; i < all.count; i++)
        if (!pids_has(&own_sessions, getsid(all.items[i])) && proc_read(all.items[i], &others[i]))
            server_seen |= is_shared_server(&others[i]);
    for (size_t i = 0; i < all.count; i++) {
        if (!others[i].pid || !is_spared(&others[i]))
            pids_add(&children, all.items[i]);
        else if (spared)
            pids_add(spared, all.items[i]);
    }
    return children;
}

struct proc *job_descendants(size_t *count)
{
    return proc_descendants(getpid(), is_spared, count);
}
