#include "launcher/records/result_file.h"

#include "base/blocking.h"
#include "base/file.h"
#include "base/host.h"
#include "base/json.h"
#include "launcher/console/console.h"

#include <sys/file.h>

#define SECONDS_TO_BEGIN 5
#define SECONDS_TO_WRITE 60
#define SECONDS_FOR_A_READER 5 /* of a pipe or a terminal */

struct result_file {
    struct blocking call;
    const char *option, *path;
    int own_fd; /* our own descriptor that `path` refers to, or -1 */
    bool is_stream;
    char *target;       /* `path` with symbolic links resolved */
    struct stat before; /* zero if there was no file */
    json_t *earlier;    /* the checksum of each result that is to be removed, by its path */
    char *step;         /* under srun, this and `task` identify the writer; else NULL */
    long task;
    _Atomic(char *) pending; /* the result, until the thread takes it as its `content` */
    char *content;
    char *written_to;
    int cause;
};

static bool is_result(const char *text)
{
    if (starts_with(text, "<?xml")) {
        const char *suite = strstr(text, "<testsuite ");
        bool is_ours = suite;
        for (; suite; suite = strstr(suite + 1, "<testsuite "))
            is_ours &= starts_with(suite, "<testsuite name=\"gpulaunch check\"");
        return is_ours && same_text(last_lines(text, 1), "</testsuites>\n");
    }
    if (!strstr(text, "\"exit_code\"")) /* a large data file is not worth parsing */
        return false;
    json_auto_t *report = json_loads(text, 0, NULL);
    return field_int(report, "schema") == 1 && field_int(report, "exit_code") >= 0 &&
           field_int(report, "attempts") >= 0 && json_is_array(json_object_get(report, "ranks"));
}

/* If we opened our own stdout's file again, it would get a separate offset. */
static int own_descriptor(const char *path, const struct stat *info)
{
    if (is_one_of(path, "/dev/fd/* /proc/self/fd/*"))
        return (int)strtol(path_name(path), NULL, 10);
    if (!same_text(path, "/dev/stderr") && file_is_open_as(info, STDOUT_FILENO))
        return STDOUT_FILENO;
    if (file_is_open_as(info, STDERR_FILENO))
        return STDERR_FILENO;
    return -1;
}

static const char *extension(const char *path)
{
    const char *dot = strrchr(path_name(path), '.');
    return dot && dot != path_name(path) ? dot : path + strlen(path);
}

/* Returns whether it is a result of ours. One that another task of this step has written stays. */
static bool note_earlier(struct result_file *file, const char *path)
{
    AUTO_FREE char *text = file_read("%s", path);
    if (!is_result(or_empty(text)))
        return false;
    const char *mark = file->step ? strstr(text, file->step) : NULL;
    if (!mark || strtol(mark + strlen(file->step), NULL, 10) == file->task)
        json_object_set_new_nocheck(file->earlier, path, json_integer(text_checksum(text)));
    return true;
}

static void note_other_nodes_results(struct result_file *file)
{
    const char *name = path_name(file->target);
    const char *end = extension(name);
    AUTO_FREE char *folder = path_folder(file->target);
    AUTO_FREE char *prefix = xformat("%.*s.also-from-", (int)(end - name), name);
    AUTO_STRV struct strv paths = file_glob(folder, "*.also-from-*");
    struct stat info;
    FOR_EACH (path, paths)
        if (starts_with(path_name(*path), prefix) && (!*end || same_text(extension(*path), end)) &&
            lstat(*path, &info) == 0 && S_ISREG(info.st_mode))
            note_earlier(file, *path);
}

/* Returns 0, or the errno that says why the file cannot be written. */
static int why_not_writable(struct result_file *file)
{
    const struct stat *info = &file->before;
    if (stat(file->path, &file->before) < 0) {
        AUTO_FREE char *folder = path_folder(file->target);
        if (errno != ENOENT || !*path_name(file->target) || access(folder, W_OK | X_OK) < 0)
            return errno;
        return 0;
    }
    file->own_fd = own_descriptor(file->path, info);
    file->is_stream = file->own_fd >= 0 || !S_ISREG(info->st_mode);
    if (S_ISDIR(info->st_mode))
        return EISDIR;
    if (S_ISBLK(info->st_mode))
        return EINVAL;
    if (file->own_fd < 0 && access(file->path, W_OK) < 0)
        return errno;
    return 0;
}

static long slurm_number(char *const *env, const char *name)
{
    return strtol(or_empty(env_get(env, name)), NULL, 10);
}

struct result_file *result_file_check(const char *option, const char *path, char *const *env,
                                      struct error *err)
{
    static struct result_file file; /* its thread may use it until exit */
    file = (struct result_file){.option = option,
                                .path = path,
                                .own_fd = -1,
                                .target = path_behind_links(path),
                                .earlier = json_object(),
                                .task = slurm_number(env, "SLURM_PROCID")};
    if (env_get(env, "SLURM_STEP_ID"))
        file.step =
            xformat("job %ld, restart %ld, step %ld, task ", slurm_number(env, "SLURM_JOB_ID"),
                    slurm_number(env, "SLURM_RESTART_COUNT"), slurm_number(env, "SLURM_STEP_ID"));
    int problem = why_not_writable(&file);
    if (problem) {
        error_set(err, EXIT_USAGE, "%s '%s': %s; name a file in a folder that you can write to",
                  option, path, strerror(problem));
        return NULL;
    }
    if (file.is_stream)
        return &file;
    /* An empty file stays, since it may be open, as the log of a tee. */
    if (file.before.st_size && !note_earlier(&file, file.target)) {
        error_set(err, EXIT_USAGE,
                  "%s '%s': this file is not an earlier report of gpulaunch, so it is not "
                  "replaced; %s takes the name of the file to write",
                  option, path, option);
        return NULL;
    }
    note_other_nodes_results(&file);
    return &file;
}

static void remove_earlier(struct result_file *file)
{
    const char *path;
    json_t *checksum;
    json_object_foreach (file->earlier, path, checksum) {
        AUTO_FREE char *text = file_read("%s", path);
        struct stat info;
        if (!text || text_checksum(text) != json_integer_value(checksum) || stat(path, &info) < 0)
            continue;
        /* One with hard links, or that is mounted into a container, must stay the same file. */
        if (info.st_nlink > 1 || unlink(path) < 0)
            file_write(path, O_TRUNC, "");
    }
    json_object_clear(file->earlier);
}

/* The functions that write return 0, or an errno. This one also closes `fd`, which may be -1. */
static int write_content(const struct result_file *file, int fd)
{
    AUTO_CLOSE int own = fd;
    bool is_written = fd >= 0 && file_write_all(fd, file->content, strlen(file->content)) == 0;
    if (is_written && close(take_fd(&own)) == 0)
        return 0;
    return errno;
}

static int create(const struct result_file *file, const char *path)
{
    const struct stat *before = &file->before;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, before->st_nlink ? 0600 : 0666);
    if (fd < 0)
        return errno;
    if (before->st_nlink) {
        bool owned = fchown(fd, before->st_uid, before->st_gid) == 0 ||
                     fchown(fd, (uid_t)-1, before->st_gid) == 0;
        fchmod(fd, before->st_mode & (owned ? 0777U : 0707U));
    }
    int cause = write_content(file, fd);
    if (cause)
        unlink(path);
    return cause;
}

/* With link, readers see all of it or nothing, and one of two writers gets EEXIST, also on NFS. So
 * nodes that share a folder need no lock, and no knowledge of each other's paths. */
static int publish(const struct result_file *file, const char *path)
{
    AUTO_FREE char *folder = path_folder(path);
    AUTO_FREE char *draft = xformat("%s/.gpulaunch-%.8s.tmp", folder, random_uuid().text);
    file_make_folders(folder);
    int cause = create(file, draft);
    if (cause)
        return cause;
    /* Some file systems have no hard links. If the file exists, this fails in the same way. */
    if (link(draft, path) < 0)
        cause = create(file, path);
    unlink(draft);
    return cause;
}

static int fill_if_empty(const struct result_file *file)
{
    AUTO_CLOSE int fd = open(file->target, O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return errno == ENOENT ? publish(file, file->target) : errno;
    flock(fd, LOCK_EX);
    if (lseek(fd, 0, SEEK_END))
        return EEXIST;
    return write_content(file, take_fd(&fd));
}

static int write_result(struct result_file *file)
{
    if (file->own_fd >= 0)
        return write_content(file, fcntl(file->own_fd, F_DUPFD_CLOEXEC, 0));
    if (file->is_stream)
        return write_content(
            file, open(file->path, O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
    int cause = fill_if_empty(file);
    const char *end = extension(file->target);
    struct label count = {""};
    for (int next = 2; cause == EEXIST; next++) {
        free(file->written_to);
        file->written_to = xformat("%.*s.also-from-%s%s%s", (int)(end - file->target), file->target,
                                   host_name(), count.text, end);
        count = make_label("-%d", next);
        cause = publish(file, file->written_to);
    }
    return cause;
}

/* It runs on the thread, once at the start and once with the result. */
static void update(void *context)
{
    struct result_file *file = context;
    remove_earlier(file);
    AUTO_FREE char *content = atomic_exchange(&file->pending, NULL);
    file->content = content;
    if (content)
        file->cause = write_result(file);
}

void result_file_begin(struct result_file *file)
{
    if (!file || result_file_has_begun(file))
        return;
    file->call.work = update;
    blocking_run(&file->call);
    blocking_await(&file->call, SECONDS_TO_BEGIN);
}

bool result_file_has_begun(const struct result_file *file)
{
    return file->call.work != NULL;
}

int result_file_write(struct result_file *file, const char *content, struct error *err)
{
    result_file_begin(file);
    /* In both JSON and XML, the Slurm mark becomes the second line. */
    int first = (int)strcspn(content, "\n") + 1;
    if (file->step)
        file->pending = xformat(*content == '<' ? "%.*s<!-- slurm: \"%s%ld\" -->\n%s"
                                                : "%.*s  \"slurm\": \"%s%ld\",\n%s",
                                first, content, file->step, file->task, content + first);
    else
        file->pending = xstrdup(content);
    blocking_run(&file->call);
    double seconds = file->is_stream ? SECONDS_FOR_A_READER : SECONDS_TO_WRITE;
    int cause = blocking_await(&file->call, seconds) ? file->cause : ETIMEDOUT;
    if (cause)
        return FAIL(err, EXIT_SETUP, "cannot write the report '%s': %s", file->path,
                    strerror(cause));
    if (file->written_to)
        say_always("%s '%s' has been written by another node or program, so this one is in '%s'",
                   file->option, file->path, file->written_to);
    return 0;
}
