#include "base/proc.h"

#include "base/blocking.h"
#include "base/file.h"
#include "base/host.h"
#include "base/secret.h"

#include <dirent.h>
#include <fnmatch.h>
#include <sys/syscall.h>

/* The same on x86-64 and aarch64, and absent from old headers. */
#ifndef SYS_pidfd_send_signal
#define SYS_pidfd_send_signal 424
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

/* How long we wait for a read of another process's memory. */
#define SECONDS_BEHIND_A_STUCK_THREAD 0.1
#define SECONDS_FOR_MEMORY 3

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

static double in_seconds(uint64_t ticks)
{
    return (double)ticks / (double)sysconf(_SC_CLK_TCK);
}

bool proc_parse_stat(const char *line, struct proc *proc)
{
    /* The name may hold spaces and brackets, so it ends at the last bracket. */
    const char *open = strchr(line, '(');
    const char *close = strrchr(line, ')');
    if (!open || !close || close < open)
        return false;
    /* Numbered as in proc(5). Some kernels leave out the last ones. */
    uint64_t fields[53] = {0};
    size_t next = 3;
    for (const char *at = close + 1; *at == ' ' && next < COUNT_OF(fields); at = strchrnul(at, ' '))
        fields[next++] = strtoull(++at, NULL, 10);
    if (next <= 34)
        return false;
    *proc = (struct proc){
        .pid = (pid_t)strtol(line, NULL, 10),
        .state = close[2],
        .parent = (pid_t)fields[4],
        .group = (pid_t)fields[5],
        .session = (pid_t)fields[6],
        .cpu = in_seconds(fields[14] + fields[15] + fields[16] + fields[17]),
        .threads = (int)fields[20],
        .started = fields[22],
        .address_space = fields[23],
        .ignored_signals = fields[33],
        .caught_signals = fields[34],
        .exit_code = (int)fields[52],
    };
    snprintf(proc->name, sizeof proc->name, "%.*s", (int)(close - open - 1), open + 1);
    return true;
}

/* This runs for every thread of a job, so it makes one read, and allocates nothing. */
static bool read_stat(struct label path, struct proc *proc)
{
    char line[2048];
    AUTO_CLOSE int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, line, sizeof line - 1);
    line[MAX(length, 0)] = '\0';
    return proc_parse_stat(line, proc);
}

bool proc_read(pid_t pid, struct proc *proc)
{
    return !proc_is_foreign() && read_stat(make_label("/proc/%d/stat", pid), proc);
}

bool proc_is_same(const struct proc *a, const struct proc *b)
{
    return a->pid == b->pid && a->started == b->started;
}

bool proc_is_alive(const struct proc *proc)
{
    struct proc now;
    if (!proc_read(proc->pid, &now) || !proc_is_same(proc, &now))
        return false;
    return now.state != 'Z' || now.threads > 1;
}

int proc_signal(const struct proc *proc, int signal)
{
    /* Open the pidfd before comparing the start time, so the pid cannot be reused in between. */
    AUTO_CLOSE int pidfd = (int)syscall(SYS_pidfd_open, proc->pid, 0);
    if (!proc_is_alive(proc))
        return -1;
    if (syscall(SYS_pidfd_send_signal, pidfd, signal, NULL, 0) == 0)
        return 0;
    /* Old kernels and sandboxes refuse either call, with any errno. */
    return proc_is_alive(proc) ? kill(proc->pid, signal) : -1;
}

bool has_signal(uint64_t mask, int signal)
{
    return mask >> (signal - 1) & 1;
}

double proc_age(const struct proc *proc)
{
    return fmax(0, clock_read(CLOCK_BOOTTIME) - in_seconds(proc->started));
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
    const char *line = strstr(or_empty(status), make_label("\n%s:\t", field).text);
    return line ? copy_until(strchr(line, '\t') + 1, "\n") : NULL;
}

static double counter(const char *lines, const char *label)
{
    return (double)number_after(lines, label);
}

double proc_memory(pid_t pid)
{
    AUTO_FREE char *status = file_read("/proc/%d/status", pid);
    return fmax(-1, 1024 * (counter(status, "\nRssAnon:") + counter(status, "\nRssShmem:")));
}

struct proc_io proc_io(pid_t pid)
{
    AUTO_FREE char *lines = file_read("/proc/%d/io", pid);
    struct proc_io io = {counter(lines, "wchar:"), counter(lines, "\nwrite_bytes:"), 0};
    io.all = io.written + io.dirtied + counter(lines, "rchar:") + counter(lines, "\nread_bytes:");
    return io;
}

struct open_file *proc_open_files(pid_t pid)
{
    struct open_file *files = NULL;
    size_t count = 0;
    errno = 0;
    DIR *folder = opendir(make_label("/proc/%d/fd", pid).text);
    int fd = folder ? dirfd(folder) : -1;
    for (struct dirent *entry; fd >= 0 && (entry = readdir(folder));) {
        char link[PATH_MAX];
        ssize_t length = readlinkat(fd, entry->d_name, link, sizeof link);
        if (length >= 0)
            *APPEND(files, count) = (struct open_file){(int)strtol(entry->d_name, NULL, 10),
                                                       xstrndup(link, (size_t)length)};
        else if (errno == EACCES)
            break;
    }
    int error = errno;
    if (folder)
        closedir(folder);
    APPEND(files, count)->link = NULL;
    errno = error;
    return files;
}

void open_files_free(struct open_file **files)
{
    for (struct open_file *file = *files; file && file->link; file++)
        free(file->link);
    free(*files);
}

bool proc_has_open(pid_t pid, const char *pattern)
{
    AUTO_OPEN_FILES struct open_file *files = proc_open_files(pid);
    for (struct open_file *file = files; file->link; file++)
        if (fnmatch(pattern, file->link, 0) == 0)
            return true;
    return false;
}

static void add_listed(struct numbers *list, const char *text)
{
    char *end;
    for (long pid; text && (pid = strtol(text, &end, 10)) > 0; text = end)
        numbers_add(list, (pid_t)pid);
}

struct numbers proc_all(void)
{
    struct numbers all = {0};
    AUTO_STRV struct strv names = file_list("/proc");
    FOR_EACH (name, names)
        add_listed(&all, *name);
    return all;
}

/* Reads the processes of /proc, or the threads of /proc/PID/task. */
static struct procs read_folder(const char *folder)
{
    struct procs all = {0};
    AUTO_STRV struct strv names = file_list("%s", folder);
    struct proc proc;
    FOR_EACH (name, names)
        if (consists_of(*name, DIGITS) && read_stat(make_label("%s/%s/stat", folder, *name), &proc))
            *APPEND(all.items, all.count) = proc;
    return all;
}

static struct numbers list_children(pid_t parent)
{
    struct numbers children = {0};
    static bool has_lists;
    has_lists = has_lists || access("/proc/thread-self/children", R_OK) == 0;
    if (has_lists) {
        /* A child is listed only under the thread that forked it. */
        AUTO_STRV struct strv threads = file_list("/proc/%d/task", parent);
        FOR_EACH (thread, threads) {
            AUTO_FREE char *list = file_read("/proc/%d/task/%s/children", parent, *thread);
            add_listed(&children, list);
        }
        return children;
    }
    /* Some kernels are built without those files. */
    AUTO_PROCS struct procs all = read_folder("/proc");
    FOR_EACH (proc, all)
        if (proc->parent == parent)
            numbers_add(&children, proc->pid);
    return children;
}

struct numbers proc_own_children(void)
{
    struct numbers children = {0};
    AUTO_FREE char *self = file_link("/proc/self");
    AUTO_NUMBERS struct numbers listed = list_children((pid_t)strtol(or_empty(self), NULL, 10));
    FOR_EACH (child, listed) {
        pid_t pid = *child;
        /* This lists its pid in each namespace, from that of /proc down to our own. */
        AUTO_FREE char *all = proc_is_foreign() ? proc_status(pid, "NSpid") : NULL;
        const char *last = strrchr(or_empty(all), '\t');
        if (last)
            pid = (pid_t)strtol(last, NULL, 10);
        siginfo_t info;
        bool is_child = waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
        if (is_child && !numbers_has(&children, pid))
            numbers_add(&children, pid);
    }
    return children;
}

struct procs proc_descendants(pid_t root, bool (*skip)(const struct proc *))
{
    struct procs found = {0};
    pid_t parent = root;
    for (size_t next = 0;; parent = found.items[next++].pid) {
        AUTO_NUMBERS struct numbers children = list_children(parent);
        FOR_EACH (child, children) {
            struct proc proc;
            /* Another process may have got the pid since it was listed. */
            bool is_child = proc_read(*child, &proc) && proc.parent == parent;
            if (is_child && !(skip && skip(&proc)))
                *APPEND(found.items, found.count) = proc;
        }
        if (next == found.count)
            return found;
    }
}

struct procs proc_threads(pid_t pid)
{
    return read_folder(make_label("/proc/%d/task", pid).text);
}

bool procs_any_in_kernel(const struct procs *procs)
{
    FOR_EACH (proc, *procs)
        if (proc->state == 'D')
            return true;
    return false;
}

void procs_free(struct procs *procs)
{
    free(procs->items);
}

/* A read of cmdline, environ or maps takes the process's memory lock. It blocks for ever if one of
 * that process's threads holds the lock, and is stuck in a driver or a file system. */
struct reading {
    struct blocking call;
    pid_t pid;
    struct label path;
    struct text content;
};

/* The reads that we gave up on. While one still blocks, we start no other for the same process. */
static struct reading **blocked;
static size_t blocked_count;

static void read_content(void *call)
{
    struct reading *reading = call;
    file_read_into(&reading->content, reading->path.text, SIZE_MAX);
}

bool proc_is_stuck(const struct proc *proc)
{
    bool is_stuck = proc->state == 'D';
    for (size_t i = blocked_count; i-- > 0;) {
        if (blocking_wait(&blocked[i]->call, 0)) {
            text_free(&blocked[i]->content);
            blocking_drop(blocked[i]);
            blocked[i] = blocked[--blocked_count];
        } else {
            is_stuck |= blocked[i]->pid == proc->pid;
        }
    }
    return is_stuck;
}

struct text proc_read_memory(const struct proc *proc, const char *file)
{
    if (proc_is_stuck(proc))
        return (struct text){0};
    struct reading *reading = xcalloc(1, sizeof *reading);
    *reading = (struct reading){
        {.work = read_content}, proc->pid, .path = make_label("/proc/%d/%s", proc->pid, file)};
    /* Its only thread is not stuck, so nothing holds the lock for long. */
    if (proc->threads <= 1)
        read_content(reading);
    else
        blocking_run(&reading->call);
    double deadline = clock_now() + SECONDS_FOR_MEMORY;
    while (!blocking_wait(&reading->call, SECONDS_BEHIND_A_STUCK_THREAD)) {
        AUTO_PROCS struct procs threads = proc_threads(proc->pid);
        if (clock_now() >= deadline || procs_any_in_kernel(&threads)) {
            *APPEND(blocked, blocked_count) = reading;
            return (struct text){0};
        }
    }
    struct text content = reading->content;
    blocking_drop(reading);
    return content;
}

struct strv proc_split(const struct text *content)
{
    struct strv items = {0};
    for (size_t at = 0; at < content->length; at += strlen(content->data + at) + 1)
        strv_add(&items, content->data + at);
    return items;
}

struct strv proc_words(const struct proc *proc)
{
    AUTO_TEXT struct text content = proc_read_memory(proc, "cmdline");
    return proc_split(&content);
}

struct strv proc_environment(const struct proc *proc)
{
    AUTO_TEXT struct text content = proc_read_memory(proc, "environ");
    return proc_split(&content);
}

char *proc_command(const struct proc *proc)
{
    enum { SHOWN = 100, SEARCHED = 2048 };
    /* It may be anyone's, and have megabytes in which the search for secrets is slow. */
    AUTO_TEXT struct text content = proc_read_memory(proc, "cmdline");
    if (content.length > SEARCHED) {
        content.length = SEARCHED;
        content.data[SEARCHED] = '\0';
    }
    AUTO_STRV struct strv typed = proc_split(&content);
    AUTO_STRV struct strv words = secret_hide_in_words(typed.items);
    AUTO_TEXT struct text all = {0};
    for (size_t i = 0; i < words.count && all.length <= SHOWN; i++) {
        const char *word = words.items[i];
        /* A first word with a space is a title that the process has set, and not a path. */
        if (i == 0 && !strchr(word, ' '))
            word = path_name(word);
        if (*word)
            text_item(&all, " ", "%s", word);
    }
    for (char *c = all.data; c && (c = strchr(c, '\n'));)
        *c = ' ';
    return xformat("%.*s%s", SHOWN, text_or(all.data, proc->name), all.length > SHOWN ? "..." : "");
}

void proc_describe(struct text *text, pid_t pid, bool with_user)
{
    struct proc proc;
    struct stat info;
    text_printf(text, "pid %d", pid);
    if (!proc_read(pid, &proc))
        return;
    text_printf(text, " (");
    if (with_user && stat(make_label("/proc/%d", pid).text, &info) == 0)
        text_printf(text, "user %s, ", user_name(info.st_uid).text);
    AUTO_FREE char *command = proc_command(&proc);
    text_printf(text, "%s)", command);
}
