#include "launcher/records/result_file.h"

#include "base/file.h"
#include "base/host.h"
#include "base/json.h"
#include "launcher/console/messages.h"
#include "launcher/process/file_task.h"

#include <sys/file.h>

#define SECONDS_TO_BEGIN 5
#define SECONDS_TO_WRITE 60

struct old_result {
    char *path;
    struct stat info;
};

struct result_file {
    const char *option;
    const char *path;
    int own_fd; /* our own descriptor that `path` refers to, or -1 */
    bool is_stream;
    char *target;       /* `path` with symbolic links resolved */
    struct stat before; /* zero if there was no file */
    struct old_result *earlier;
    size_t count;
    char step[96], task[32]; /* under srun, these identify the writer */
    struct task *removal;
    char *content;
    char *written_to;
    int cause;
};

static bool is_result(const char *path)
{
    AUTO_FREE char *start = file_read("%s", path);
    if (!start)
        return false;
    if (starts_with(start, "<?xml")) {
        const char *suite = strstr(start, "<testsuite ");
        return suite && starts_with(suite, "<testsuite name=\"gpulaunch check\"") &&
               !strstr(suite + 1, "<testsuite ") &&
               strcmp(last_lines(start, 1), "</testsuites>\n") == 0;
    }
    json_auto_t *report = strstr(start, "\"exit_code\"") ? json_load_file(path, 0, NULL) : NULL;
    return field_int(report, "schema") == 1 && field_int(report, "exit_code") >= 0 &&
           field_int(report, "attempts") >= 0 && json_is_array(json_object_get(report, "ranks"));
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* If we opened our own stdout's file again, it would get a separate offset. */
static int own_descriptor(const char *path, const struct stat *info)
{
    if (starts_with(path, "/dev/fd/") || starts_with(path, "/proc/self/fd/"))
        return (int)strtol(path_name(path), NULL, 10);
    int first = strcmp(path, "/dev/stderr") == 0 ? STDERR_FILENO : STDOUT_FILENO;
    for (int fd = first; fd <= STDERR_FILENO; fd++) {
        struct stat own;
        if (fstat(fd, &own) == 0 && is_same_file(&own, info))
            return fd;
    }
    return -1;
}

static const char *extension(const char *path)
{
    const char *dot = strrchr(path_name(path), '.');
    return dot && dot != path_name(path) ? dot : path + strlen(path);
}

static void note_earlier(struct result_file *file, const char *path, const struct stat *info)
{
    AUTO_FREE char *start = *file->step ? file_read("%s", path) : NULL;
    const char *mark = start ? strstr(start, file->step) : NULL;
    if (mark && !starts_with(mark + strlen(file->step), file->task))
        return; /* another task of this step has already written it */
    *APPEND(file->earlier, file->count) = (struct old_result){xstrdup(path), *info};
}

static void note_other_nodes_results(struct result_file *file)
{
    const char *name = path_name(file->target);
    AUTO_FREE char *folder = path_folder(file->target);
    AUTO_FREE char *prefix = xformat("%.*s.also-from-", (int)(extension(name) - name), name);
    AUTO_STRV struct strv names = file_list("%s", folder);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *path = xformat("%s/%s", folder, names.items[i]);
        struct stat info;
        if (starts_with(names.items[i], prefix) &&
            (!*extension(name) || strcmp(extension(path), extension(name)) == 0) &&
            lstat(path, &info) == 0 && S_ISREG(info.st_mode) && is_result(path))
            note_earlier(file, path, &info);
    }
}

/* Why the file cannot be written, or NULL. */
static const char *why_not_writable(struct result_file *file)
{
    const struct stat *info = &file->before;
    if (stat(file->path, &file->before) < 0) {
        AUTO_FREE char *folder = path_folder(file->target);
        if (errno != ENOENT || !*path_name(file->target) || access(folder, W_OK | X_OK) < 0)
            return strerror(errno);
        return NULL;
    }
    file->own_fd = own_descriptor(file->path, info);
    file->is_stream = file->own_fd >= 0 || !S_ISREG(info->st_mode);
    if (S_ISDIR(info->st_mode) || S_ISBLK(info->st_mode))
        return strerror(S_ISDIR(info->st_mode) ? EISDIR : EINVAL);
    return file->own_fd < 0 && access(file->path, W_OK) < 0 ? strerror(errno) : NULL;
}

static long slurm_number(char *const *env, const char *name)
{
    return env_get(env, name) ? strtol(env_get(env, name), NULL, 10) : 0;
}

static void note_slurm_task(struct result_file *file, char *const *env)
{
    if (!env_get(env, "SLURM_STEP_ID"))
        return;
    snprintf(file->step, sizeof file->step, "job %ld, restart %ld, step %ld, task ",
             slurm_number(env, "SLURM_JOB_ID"), slurm_number(env, "SLURM_RESTART_COUNT"),
             slurm_number(env, "SLURM_STEP_ID"));
    snprintf(file->task, sizeof file->task, "%ld\"", slurm_number(env, "SLURM_PROCID"));
}

/* In both JSON and XML, the Slurm mark becomes the second line. */
static char *with_mark(const struct result_file *file, const char *content)
{
    if (!*file->step)
        return xstrdup(content);
    int first = (int)strcspn(content, "\n") + 1;
    bool xml = *content == '<';
    return xformat("%.*s%s\"%s%s%s\n%s", first, content,
                   xml ? "<!-- slurm: " : "  \"slurm\": ", file->step, file->task,
                   xml ? " -->" : ",", content + first);
}

static int inspect(struct result_file *file, struct error *err)
{
    const char *option = file->option;
    const char *problem = why_not_writable(file);
    if (problem)
        return FAIL(err, EXIT_USAGE, "%s '%s': %s; name a file in a folder that you can write to",
                    option, file->path, problem);
    if (file->is_stream)
        return 0;
    if (file->before.st_size > 0 && !is_result(file->path))
        return FAIL(err, EXIT_USAGE,
                    "%s '%s': this file is not an earlier report of gpulaunch, so it is not "
                    "replaced; %s takes the name of the file to write, as in %s result.%s",
                    option, file->path, option, option, strcmp(option, "--junit") ? "json" : "xml");
    if (file->before.st_size > 0) /* an empty one may be open, as the log of a tee */
        note_earlier(file, file->target, &file->before);
    note_other_nodes_results(file);
    return 0;
}

struct result_file *result_file_check(const char *option, const char *path, char *const *env,
                                      struct error *err)
{
    struct result_file *file = xcalloc(1, sizeof *file);
    *file = (struct result_file){
        .option = option, .path = path, .own_fd = -1, .target = path_behind_links(path)};
    note_slurm_task(file, env);
    if (inspect(file, err) < 0)
        result_file_free(&file);
    return file;
}

static void remove_earlier(void *context)
{
    const struct result_file *file = context;
    for (size_t i = 0; i < file->count; i++) {
        const struct old_result *earlier = &file->earlier[i];
        struct stat now;
        if (stat(earlier->path, &now) < 0 || !is_same_file(&now, &earlier->info) ||
            memcmp(&now.st_mtim, &earlier->info.st_mtim, sizeof now.st_mtim) != 0)
            continue;
        /* One with hard links, or that is mounted into a container, must stay the same file. */
        if (now.st_nlink > 1 || unlink(earlier->path) < 0)
            file_write(earlier->path, O_TRUNC, "");
    }
}

void result_file_begin(struct result_file *file)
{
    if (!file || file->removal)
        return;
    file->removal = task_start_or_run(remove_earlier, file);
    file_task_await(file->removal, SECONDS_TO_BEGIN);
}

bool result_file_has_begun(const struct result_file *file)
{
    return file->removal != NULL;
}

static int write_stream(const struct result_file *file)
{
    AUTO_CLOSE int fd =
        file->own_fd >= 0
            ? fcntl(file->own_fd, F_DUPFD_CLOEXEC, 0)
            : open(file->path, O_WRONLY | O_CLOEXEC | O_NOCTTY | O_APPEND | O_NONBLOCK);
    const char *rest = file->content;
    for (size_t piece; fd >= 0 && (piece = strnlen(rest, PIPE_BUF)); rest += piece) {
        errno = ETIMEDOUT;
        if (poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 5000) < 1 ||
            file_write_all(fd, rest, piece) < 0)
            return -1;
    }
    return fd < 0 ? -1 : 0;
}

static int create(const struct result_file *file, const char *path)
{
    const struct stat *before = &file->before;
    AUTO_CLOSE int fd =
        open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, before->st_nlink ? 0600 : 0666);
    if (fd < 0)
        return -1;
    if (before->st_nlink) {
        bool owned = fchown(fd, before->st_uid, before->st_gid) == 0 ||
                     fchown(fd, (uid_t)-1, before->st_gid) == 0;
        fchmod(fd, before->st_mode & (owned ? 0777U : 0707U));
    }
    if (file_write_all(fd, file->content, strlen(file->content)) == 0 && close(take_fd(&fd)) == 0)
        return 0;
    int cause = errno;
    unlink(path);
    errno = cause;
    return -1;
}

/* Readers see all of it or nothing, and of two writers one gets EEXIST, also on NFS. */
static int publish(const struct result_file *file, const char *path)
{
    AUTO_FREE char *folder = path_folder(path);
    AUTO_FREE char *draft = xformat("%s/.gpulaunch-%.8s.tmp", folder, random_uuid().text);
    if (create(file, draft) < 0)
        return -1;
    int result = link(draft, path);
    int cause = errno;
    unlink(draft);
    errno = cause;
    /* Some file systems have no hard links. */
    return result == 0 || cause == EEXIST ? result : create(file, path);
}

static int fill_if_empty(const struct result_file *file)
{
    AUTO_CLOSE int fd = open(file->target, O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return -1;
    flock(fd, LOCK_EX);
    if (lseek(fd, 0, SEEK_END) != 0) {
        errno = EEXIST;
        return -1;
    }
    return file_write_all(fd, file->content, strlen(file->content)) < 0 ? -1 : close(take_fd(&fd));
}

static int write_beside(struct result_file *file)
{
    const char *end = extension(file->target);
    for (int number = 1;; number++) {
        AUTO_FREE char *count = number > 1 ? xformat("-%d", number) : xstrdup("");
        free(file->written_to);
        file->written_to = xformat("%.*s.also-from-%s%s%s", (int)(end - file->target), file->target,
                                   host_name(), count, end);
        int result = publish(file, file->written_to);
        if (result == 0 || errno != EEXIST)
            return result;
    }
}

static void write_result(void *context)
{
    struct result_file *file = context;
    task_wait(file->removal, SECONDS_TO_WRITE);
    int result = file->is_stream ? write_stream(file) : fill_if_empty(file);
    if (!file->is_stream && result < 0 && errno == ENOENT) {
        AUTO_FREE char *folder = path_folder(file->target);
        file_make_folders(folder);
        result = publish(file, file->target);
    }
    if (!file->is_stream && result < 0 && errno == EEXIST)
        result = write_beside(file);
    file->cause = result < 0 ? errno : 0;
}

int result_file_write(struct result_file *file, const char *content, struct error *err)
{
    result_file_begin(file);
    file->content = with_mark(file, content);
    struct task *task = task_start_or_run(write_result, file);
    int cause = file_task_await(task, SECONDS_TO_WRITE) ? file->cause : ETIMEDOUT;
    task_drop(&task, NULL);
    if (cause)
        return FAIL(err, EXIT_SETUP, "cannot write the report '%s': %s", file->path,
                    strerror(cause));
    if (file->written_to)
        say_always("%s '%s' has been written by another node or program, so this one is in '%s'",
                   file->option, file->path, file->written_to);
    return 0;
}

void result_file_free(struct result_file **file)
{
    if (!*file)
        return;
    for (size_t i = 0; i < (*file)->count; i++)
        free((*file)->earlier[i].path);
    free((*file)->earlier);
    free((*file)->target);
    free_at(file);
}