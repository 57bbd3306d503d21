#include "base/proc.h"

#include "base/file.h"

#include <fnmatch.h>
#include <sys/syscall.h>

/* The same on x86-64 and aarch64, and absent from old headers. */
#ifndef SYS_pidfd_send_signal
#define SYS_pidfd_send_signal 424
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

void pids_add(struct pids *pids, pid_t pid)
{
    *APPEND(pids->items, pids->count) = pid;
}

bool pids_has(const struct pids *pids, pid_t pid)
{
    for (size_t i = 0; i < pids->count; i++)
        if (pids->items[i] == pid)
            return true;
    return false;
}

void pids_free(struct pids *pids)
{
    free(pids->items);
    *pids = (struct pids){0};
}

static void add_listed(struct pids *pids, const char *numbers)
{
    char *end;
    for (long pid; numbers && (pid = strtol(numbers, &end, 10)) > 0; numbers = end)
        pids_add(pids, (pid_t)pid);
}

/* After `unshare --pid` without a new mount, /proc shows the pids of the outer namespace. */
static bool proc_is_foreign(void)
{
    static pid_t checked_as;
    static bool foreign;
    if (checked_as != getpid()) {
        checked_as = getpid();
        AUTO_FREE char *self = file_link("/proc/self");
        foreign = !self || strtol(self, NULL, 10) != checked_as;
    }
    return foreign;
}

bool proc_parse_stat(const char *line, struct proc *proc)
{
    /* The name may hold spaces and brackets, so it ends at the last bracket. */
    const char *open = strchr(line, '(');
    const char *close = strrchr(line, ')');
    if (!open || !close || close < open)
        return false;
    /* Numbered as in proc(5). */
    unsigned long long fields[35];
    const char *at = close + 1;
    for (size_t i = 3; i < COUNT_OF(fields); i++) {
        if (*at != ' ' || !at[1])
            return false;
        fields[i] = strtoull(++at, NULL, 10);
        at = strchrnul(at, ' ');
    }
    *proc = (struct proc){
        .pid = (pid_t)strtol(line, NULL, 10),
        .state = close[2],
        .parent = (pid_t)fields[4],
        .group = (pid_t)fields[5],
        .session = (pid_t)fields[6],
        .worked = fields[14] + fields[15] + fields[16] + fields[17],
        .threads = (int)fields[20],
        .started = fields[22],
        .address_space = fields[23],
        .ignored_signals = fields[33],
        .caught_signals = fields[34],
    };
    snprintf(proc->name, sizeof proc->name, "%.*s", (int)(close - open - 1), open + 1);
    return true;
}

bool proc_read(pid_t pid, struct proc *proc)
{
    char path[64];
    char line[2048];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    AUTO_CLOSE int fd = proc_is_foreign() ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, line, sizeof line - 1);
    line[length < 0 ? 0 : length] = '\0';
    return proc_parse_stat(line, proc);
}

const char *proc_state_in_words(char state)
{
    if (state == 'T' || state == 't')
        return "paused";
    if (state == 'D')
        return "waiting for a device or a disk";
    return state == 'R' ? "running" : "waiting";
}

char *proc_status(pid_t pid, const char *field)
{
    AUTO_FREE char *status = file_read("/proc/%d/status", pid);
    AUTO_FREE char *label = xformat("\n%s:\t", field);
    const char *line = status ? strstr(status, label) : NULL;
    if (!line)
        return NULL;
    line += strlen(label);
    return xstrndup(line, strcspn(line, "\n"));
}

struct pids proc_all(void)
{
    struct pids all = {0};
    AUTO_STRV struct strv names = file_list("/proc");
    for (size_t i = 0; i < names.count; i++)
        add_listed(&all, names.items[i]);
    return all;
}

/* For kernels built without the `children` files. */
static void add_children_by_scan(struct pids *children, pid_t parent)
{
    AUTO_PIDS struct pids all = proc_all();
    for (size_t i = 0; i < all.count; i++) {
        AUTO_FREE char *line = file_read("/proc/%d/stat", all.items[i]);
        struct proc proc;
        if (line && proc_parse_stat(line, &proc) && proc.parent == parent)
            pids_add(children, proc.pid);
    }
}

static void add_children(struct pids *children, pid_t parent)
{
    if (access("/proc/thread-self/children", R_OK) < 0) {
        add_children_by_scan(children, parent);
        return;
    }
    /* A child is listed only under the thread that forked it. */
    AUTO_STRV struct strv threads = file_list("/proc/%d/task", parent);
    for (size_t i = 0; i < threads.count; i++) {
        AUTO_FREE char *list = file_read("/proc/%d/task/%s/children", parent, threads.items[i]);
        add_listed(children, list);
    }
}

struct pids proc_own_children(void)
{
    AUTO_FREE char *self = file_link("/proc/self");
    AUTO_PIDS struct pids listed = {0};
    struct pids children = {0};
    if (self)
        add_children(&listed, (pid_t)strtol(self, NULL, 10));
    for (size_t i = 0; i < listed.count; i++) {
        AUTO_FREE char *inner = proc_is_foreign() ? proc_status(listed.items[i], "NSpid") : NULL;
        AUTO_PIDS struct pids names = {0};
        add_listed(&names, inner);
        pid_t pid = names.count ? names.items[names.count - 1] : listed.items[i];
        siginfo_t info;
        if (waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
            !pids_has(&children, pid))
            pids_add(&children, pid);
    }
    return children;
}

struct procs proc_descendants(pid_t root, bool (*skip)(const struct proc *))
{
    struct procs found = {0};
    pid_t parent = root;
    for (size_t next = 0;; parent = found.items[next++].pid) {
        AUTO_PIDS struct pids children = {0};
        add_children(&children, parent);
        for (size_t i = 0; i < children.count; i++) {
            struct proc proc;
            /* Another process may have got the pid since it was listed. */
            if (proc_read(children.items[i], &proc) && proc.parent == parent &&
                !(skip && skip(&proc)))
                *APPEND(found.items, found.count) = proc;
        }
        if (next == found.count)
            return found;
    }
}

struct procs procs_family(const struct procs *all, const struct pids *roots)
{
    struct procs family = {0};
    AUTO_PIDS struct pids below = {0};
    for (size_t i = 0; i < all->count; i++) {
        const struct proc *proc = &all->items[i];
        if (!pids_has(roots, proc->pid) && !pids_has(&below, proc->parent))
            continue;
        pids_add(&below, proc->pid);
        if (proc->state != 'Z')
            *APPEND(family.items, family.count) = *proc;
    }
    return family;
}

void procs_free(struct procs *procs)
{
    free_at(&procs->items);
}

bool proc_has_open(pid_t pid, const char *pattern)
{
    AUTO_STRV struct strv fds = file_list("/proc/%d/fd", pid);
    for (size_t i = 0; i < fds.count; i++) {
        AUTO_FREE char *path = file_link("/proc/%d/fd/%s", pid, fds.items[i]);
        if (path && fnmatch(pattern, path, 0) == 0)
            return true;
    }
    return false;
}

bool proc_is_alive(const struct proc *proc)
{
    struct proc now;
    return proc_read(proc->pid, &now) && now.started == proc->started &&
           (now.state != 'Z' || now.threads > 1);
}

double proc_age(const struct proc *proc)
{
    return fmax(0, clock_read(CLOCK_BOOTTIME) -
                       ((double)proc->started / (double)sysconf(_SC_CLK_TCK)));
}

struct strv proc_split(const struct text *content)
{
    struct strv items = {0};
    for (size_t at = 0; at < content->length; at += strlen(content->data + at) + 1)
        strv_add(&items, content->data + at);
    return items;
}

int proc_signal(const struct proc *proc, int signal)
{
    /* Open the pidfd before comparing the start time, so the pid cannot be reused in between. */
    AUTO_CLOSE int pidfd = (int)syscall(SYS_pidfd_open, proc->pid, 0);
    struct proc now;
    if (!proc_read(proc->pid, &now) || now.started != proc->started)
        return -1;
    if (pidfd >= 0 && syscall(SYS_pidfd_send_signal, pidfd, signal, NULL, 0) == 0)
        return 0;
    /* Old kernels and sandboxes refuse either call, with any errno. */
    if (!proc_read(proc->pid, &now) || now.started != proc->started)
        return -1;
    return kill(proc->pid, signal);
}
