/* Reads the files of /proc/PID that come from the process's memory. Such a read can block for ever,
 * if a thread of that process is stuck in a driver or file system with the memory lock. */
#include "base/file.h"
#include "base/host.h"
#include "base/proc.h"
#include "base/secret.h"
#include "base/task.h"

#define SECONDS_BEHIND_A_STUCK_THREAD 0.1
#define SECONDS_AT_MOST 3

struct reading {
    pid_t pid;
    const char *file;
    struct text content;
    struct task *task;
};

/* Reads that timed out and still block. We start no second thread for the same process. */
static struct {
    struct reading **items;
    size_t count;
} blocked;

static void read_file(void *context)
{
    struct reading *reading = context;
    char bytes[16384];
    AUTO_FREE char *path = xformat("/proc/%d/%s", reading->pid, reading->file);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    for (ssize_t length; fd >= 0 && (length = read(fd, bytes, sizeof bytes)) > 0;)
        text_add(&reading->content, bytes, (size_t)length);
}

static void free_reading(struct reading *reading)
{
    task_drop(&reading->task, NULL);
    text_free(&reading->content);
    free(reading);
}

bool proc_has_thread_in_kernel(pid_t pid)
{
    AUTO_STRV struct strv threads = file_list("/proc/%d/task", pid);
    for (size_t i = 0; i < threads.count; i++) {
        AUTO_FREE char *line = file_read("/proc/%d/task/%s/stat", pid, threads.items[i]);
        struct proc thread;
        if (line && proc_parse_stat(line, &thread) && thread.state == 'D')
            return true;
    }
    return false;
}

bool proc_is_stuck(const struct proc *proc)
{
    bool stuck = proc->state == 'D';
    for (size_t i = blocked.count; i-- > 0;) {
        if (task_wait(blocked.items[i]->task, 0)) {
            free_reading(blocked.items[i]);
            blocked.items[i] = blocked.items[--blocked.count];
        } else {
            stuck |= blocked.items[i]->pid == proc->pid;
        }
    }
    return stuck;
}

static bool read_on_a_thread(struct reading *reading)
{
    reading->task = task_start_or_run(read_file, reading);
    for (double deadline = clock_now() + SECONDS_AT_MOST;
         !task_wait(reading->task, SECONDS_BEHIND_A_STUCK_THREAD);)
        if (clock_now() >= deadline || proc_has_thread_in_kernel(reading->pid))
            return false;
    return true;
}

bool proc_read_memory(const struct proc *proc, const char *file, struct text *content)
{
    if (proc_is_stuck(proc))
        return false;
    struct reading *reading = xcalloc(1, sizeof *reading);
    *reading = (struct reading){.pid = proc->pid, .file = file};
    if (proc->threads <= 1) {
        read_file(reading);
    } else if (!read_on_a_thread(reading)) {
        *APPEND(blocked.items, blocked.count) = reading;
        return false;
    }
    text_add(content, text_get(&reading->content), reading->content.length);
    free_reading(reading);
    return content->length > 0;
}

static struct strv read_list(const struct proc *proc, const char *file)
{
    AUTO_TEXT struct text content = {0};
    proc_read_memory(proc, file, &content);
    return proc_split(&content);
}

struct strv proc_words(const struct proc *proc)
{
    return read_list(proc, "cmdline");
}

struct strv proc_environment(const struct proc *proc)
{
    return read_list(proc, "environ");
}

struct strv proc_mapped_devices(const struct proc *proc)
{
    AUTO_TEXT struct text maps = {0};
    struct strv devices = {0};
    proc_read_memory(proc, "maps", &maps);
    for (char *rest = maps.data, *line; (line = strsep(&rest, "\n"));) {
        const char *path = strchrnul(line, '/');
        if (starts_with(path, "/dev/") && !starts_with(path, "/dev/shm/") &&
            !strv_has(&devices, path))
            strv_add(&devices, path);
    }
    return devices;
}

char *proc_command(const struct proc *proc)
{
    enum { SHOWN = 100 };
    AUTO_STRV struct strv typed = proc_words(proc);
    AUTO_STRV struct strv words = secret_hide_in_words(typed.items);
    AUTO_TEXT struct text all = {0};
    for (size_t i = 0; i < words.count && all.length <= SHOWN; i++)
        if (*words.items[i])
            text_item(&all, " ", "%s",
                      i || strchr(words.items[0], ' ') ? words.items[i]
                                                       : path_name(words.items[0]));
    for (char *c = all.data; c && (c = strchr(c, '\n'));)
        *c = ' ';
    return xformat("%.*s%s", SHOWN, all.length ? all.data : proc->name,
                   all.length > SHOWN ? "..." : "");
}

void proc_describe(struct text *text, pid_t pid, bool with_user)
{
    struct proc proc;
    struct stat info;
    AUTO_FREE char *folder = xformat("/proc/%d", pid);
    text_printf(text, "pid %d", pid);
    if (!proc_read(pid, &proc))
        return;
    text_printf(text, " (");
    if (with_user && stat(folder, &info) == 0)
        text_printf(text, "user %s, ", user_name(info.st_uid).text);
    AUTO_FREE char *command = proc_command(&proc);
    text_printf(text, "%s)", command);
}
