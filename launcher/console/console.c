#include "launcher/console/console.h"

#include "base/blocking.h"
#include "base/file.h"
#include "base/loop.h"
#include "base/secret.h"
#include "launcher/console/table.h"

/* Sizes are in bytes and for each stream, and times are in seconds. */
#define MIB ((size_t)1 << 20)
#define MOST_QUEUED (8 * MIB) /* our own lines may take one MiB more */
#define LARGEST_CHUNK 65536   /* short writes share a chunk, or they would take far more memory */
#define PIECE 4096            /* of one write to a terminal or pipe, so that its progress shows */
#define WAIT_FOR_A_READER 0.1 /* when the queue is full */
#define WAIT_FOR_A_FILE 1     /* the same, if the stream leads to a file */
#define PROGRESS_AFTER 3
#define IDLE_LOG_CHECK_EVERY 60
#define MICROSECONDS_FOR_RM 200000 /* to remove the folders too, before a log is created again */

struct chunk {
    struct text text;
    enum write_mode mode;
    bool after_ranks; /* they may have left a line unfinished */
};

/* Standard output or standard error. */
struct target {
    struct blocking call;
    int fd;
    char *path; /* if it leads to a file */
    /* The bytes that are queued or being written, indexed by is_only_copy. */
    atomic_size_t unwritten[2];
    _Atomic double written_at;
    atomic_bool is_behind; /* copies are dropped until half of the queue is free */
    atomic_bool shows_progress;

    /* The lock guards these. */
    struct line_merge line_merge;
    struct chunk *chunks;
    size_t count;
    bool is_writing;
    bool shared_with_ranks, after_ranks;
};

static void write_queue(void *context);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct target targets[] = {{.call.work = write_queue, .fd = STDOUT_FILENO},
                                  {.call.work = write_queue, .fd = STDERR_FILENO}};
static struct target *const out = &targets[0], *const err = &targets[1];

static struct {
    bool one_target;   /* both streams go to the same file */
    struct strv files; /* the lock guards it */
    char *_Atomic loss;
    bool stdout_was_closed;
    int print_error; /* of output_print */
} console;

/* The file of --detach. */
static struct {
    bool is_used;
    atomic_bool is_idle;
    double check_at;
    struct log_file file;
    struct strv paths;
    const char *private_folder;
} detached;

/* Our own messages */

static struct {
    atomic_bool is_on;
    double began;
    char *step;
    bool was_said; /* as an ordinary line */
    struct loop_timer timer;
} progress;

enum verbosity messages_verbosity = VERBOSITY_NORMAL;
void (*messages_sink)(enum style style, const char *text);

void say_as(enum verbosity least, enum style style, const char *text)
{
    if (messages_verbosity < least)
        return;
    AUTO_FREE char *public = secret_hide(text);
    if (messages_sink) {
        messages_sink(style, public);
        return;
    }
    AUTO_FREE char *safe = printable(public);
    AUTO_STRV struct strv lines = strv_split(safe, "\n");
    AUTO_TEXT struct text all = {0};
    const char *plain = terminal_style(STDERR_FILENO, STYLE_PLAIN);
    FOR_EACH (line, lines) {
        text_printf(&all, "%sgpulaunch:%s ", terminal_style(STDERR_FILENO, style), plain);
        if (line > lines.items)
            text_printf(&all, "  ");
        else if (style != STYLE_BOLD) /* a verdict */
            text_printf(&all, "%s%s", terminal_style(STDERR_FILENO, STYLE_BOLD),
                        style == STYLE_WARNING ? "warning: " : "");
        text_printf(&all, "%s%s\n", *line, plain);
    }
    writer_write(STDERR_FILENO, &(struct source){.prefix = ""}, all.data, all.length,
                 WRITE_OWN_LINE);
}

#define DEFINE_SAY(name, least, style)                                                             \
    void name(const char *format, ...)                                                             \
    {                                                                                              \
        FORMAT_ARGUMENTS(text, format);                                                            \
        say_as(least, style, text);                                                                \
    }

DEFINE_SAY(say, VERBOSITY_NORMAL, STYLE_BOLD)
DEFINE_SAY(say_always, VERBOSITY_QUIET, STYLE_BOLD)
DEFINE_SAY(say_warning, VERBOSITY_QUIET, STYLE_WARNING)
DEFINE_SAY(say_verbose, VERBOSITY_VERBOSE, STYLE_BOLD)
DEFINE_SAY(say_success, VERBOSITY_NORMAL, STYLE_GOOD)
DEFINE_SAY(say_failure, VERBOSITY_QUIET, STYLE_BAD)

static void show_progress(void *unused)
{
    (void)unused;
    double seconds = floor(clock_now() - progress.began);
    if (!progress.is_on || progress.was_said)
        return;
    if (loop_is_open())
        loop_timer_set(&progress.timer, 1);
    if (seconds < PROGRESS_AFTER)
        return;
    /* Erasing a line that others write to would erase their output too. */
    if (err->shared_with_ranks || !terminal_is_ours()) {
        say("%s", progress.step);
        progress.was_said = true;
        return;
    }
    AUTO_FREE char *whole =
        xformat("gpulaunch: [%s] %s", show_duration(seconds).text, progress.step);
    AUTO_FREE char *line = line_cut(whole, terminal_size(STDERR_FILENO, 80).columns - 1, true);
    /* A line with no source is erased by the next write. */
    writer_write(STDERR_FILENO, NULL, line, strlen(line), WRITE_OWN_LINE);
}

void say_progress(const char *format, ...)
{
    FORMAT_ARGUMENTS(text, format);
    AUTO_FREE char *step = line_make(text);
    if (!same_text(step, progress.step)) {
        say_verbose("%s", step);
        set_text(&progress.step, step);
        progress.was_said = false;
    }
    if (messages_verbosity != VERBOSITY_NORMAL || !is_terminal(STDERR_FILENO))
        return;
    if (!atomic_exchange(&progress.is_on, true))
        progress.began = clock_now();
    progress.timer.fire = show_progress;
    show_progress(NULL);
}

/* Before others write to the terminal. */
static void erase_progress(void)
{
    if (err->shows_progress) {
        writer_write(STDERR_FILENO, NULL, "", 0, WRITE_OWN_LINE);
        writer_flush(1);
    }
}

void say_warning_once(const char *format, ...)
{
    static struct strv said;
    FORMAT_ARGUMENTS(text, format);
    if (strv_has(&said, format))
        return;
    strv_add(&said, format);
    say_warning("%s", text);
}

/* Log files */

/* Whether no name leads to this open file, so that its content is of no use to anyone. */
static bool is_removed(int fd)
{
    struct stat info;
    AUTO_FREE char *path = file_link("/proc/self/fd/%d", fd);
    if (fstat(fd, &info) < 0 || !path)
        return errno == ESTALE; /* another client of NFS has removed it */
    /* NFS renames a file that is removed while it is open. */
    if (starts_with(path_name(path), ".nfs"))
        return info.st_nlink <= 1;
    return !info.st_nlink && access(path, F_OK) < 0; /* some file systems do not count links */
}

static void close_removed(struct log_file *file)
{
    static _Atomic double noticed_at[2]; /* indexed by is_console */
    double before = atomic_exchange(&noticed_at[file->is_console], clock_now());
    if (before == 0)
        say_warning("'%s' was removed; later output goes to a new file", file->path);
    close_at(&file->fd);
    /* A new file would make `rm -r` fail. One pause serves all the files that it removes. */
    if (clock_now() > before + LOG_FILE_CHECK_EVERY)
        usleep(MICROSECONDS_FOR_RM);
}

/* If that fails, a file that was only renamed stays in use. */
static void open_log(struct log_file *file)
{
    AUTO_FREE char *folder = path_folder(file->path);
    if (file_make_folders_with(folder, file->private_folder) < 0)
        return;
    /* The file of --detach may be in /tmp, where another user could have put a file or a link. */
    bool was_open = file->opened.st_mode;
    int flags = O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC;
    if (file->is_console)
        flags |= was_open ? O_NOFOLLOW | O_NONBLOCK : O_EXCL;
    AUTO_CLOSE int fd = open(file->path, flags, file->is_console ? 0600 : 0666);
    struct stat info;
    if (fd < 0 || fstat(fd, &info) < 0)
        return;
    if (file->is_console && was_open && info.st_uid != file->opened.st_uid) {
        errno = EACCES;
        return;
    }
    close_at(&file->fd);
    file->fd = take_fd(&fd);
    file->opened = info;
}

void log_file_check(struct log_file *file)
{
    if (!file->path)
        return;
    if (file->fd >= 0) {
        /* This runs before every write. With a plain stat, NFS would flush the file each time. */
        struct statx named;
        if (statx(AT_FDCWD, file->path, AT_STATX_DONT_SYNC, STATX_INO, &named) == 0 &&
            named.stx_ino == file->opened.st_ino)
            return;
        if (is_removed(file->fd))
            close_removed(file);
    }
    open_log(file);
}

size_t log_file_write(struct log_file *file, const char *bytes, size_t length)
{
    log_file_check(file);
    size_t written = 0;
    while (file->fd >= 0 && written < length) {
        ssize_t more = write(file->fd, bytes + written, length - written);
        if (more <= 0)
            break;
        written += (size_t)more;
    }
    return written;
}

int log_file_close(struct log_file *file)
{
    log_file_check(file);
    return file->fd < 0 ? 0 : close(take_fd(&file->fd));
}

/* A full disk often still takes an empty file, so one block is written as a test. */
static bool start_new_log(void)
{
    static const char block[4096];
    FOR_EACH (path, detached.paths) {
        struct log_file file = {*path, detached.private_folder, .is_console = true, .fd = -1};
        if (log_file_write(&file, block, sizeof block) == sizeof block &&
            ftruncate(file.fd, 0) == 0) {
            close_at(&detached.file.fd);
            detached.file = file;
            return true;
        }
        if (file.fd >= 0) {
            int cause = errno;
            unlink(file.path);
            close(file.fd);
            errno = cause;
        }
    }
    return false;
}

const struct log_file *writer_create_log(struct strv paths, const char *private_folder)
{
    detached.paths = paths;
    detached.private_folder = private_folder;
    detached.file.fd = -1;
    return start_new_log() ? &detached.file : NULL;
}

void writer_use_log(void)
{
    detached.is_used = true;
    dup2(detached.file.fd, STDOUT_FILENO);
    dup2(detached.file.fd, STDERR_FILENO);
    terminal_inspect();
}

bool writer_has_log(void)
{
    return detached.is_used;
}

void writer_set_idle(bool idle)
{
    detached.is_idle = idle;
    if (detached.is_used)
        blocking_start(&err->call);
}

static void note_file(const char *path)
{
    pthread_mutex_lock(&lock);
    if (!strv_has(&console.files, path))
        strv_add(&console.files, path);
    pthread_mutex_unlock(&lock);
}

/* Writing the queues */

static bool is_only_copy(enum write_mode mode)
{
    return mode >= WRITE_ONLY_COPY;
}

static int put(const struct target *target, const char *bytes, size_t length)
{
    if (!detached.is_used)
        return file_write_all(target->fd, bytes, length);
    for (size_t at = 0; (at += log_file_write(&detached.file, bytes + at, length - at)) < length;) {
        int cause = errno;
        const char *full = detached.file.path;
        if (!start_new_log()) {
            errno = cause;
            return -1;
        }
        say_warning("cannot write '%s': %s; the output continues in '%s'", full, strerror(cause),
                    detached.file.path);
        note_file(detached.file.path);
    }
    return 0;
}

/* Whether the output ends with a whole line. False unless it is a regular file. */
static bool is_at_line_start(const struct target *target)
{
    if (!target->path)
        return false;
    AUTO_CLOSE int fd = open(make_label("/proc/self/fd/%d", target->fd).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    off_t end = lseek(fd, 0, SEEK_END);
    char last;
    return end == 0 || (pread(fd, &last, 1, end - 1) == 1 && last == '\n');
}

static void write_chunk(struct target *target, const struct chunk *chunk)
{
    const struct text *text = &chunk->text;
    bool is_needed = is_only_copy(chunk->mode);
    /* A process with no thread for this must not hang for the sake of a message. */
    if (!target->call.has_thread && !is_needed &&
        poll(&(struct pollfd){.fd = target->fd, .events = POLLOUT}, 1, 1000) != 1) {
        target->unwritten[is_needed] -= text->length;
        return;
    }
    if (chunk->after_ranks && !is_at_line_start(target))
        put(target, "\n", 1);
    for (size_t at = 0, piece; at < text->length; at += piece) {
        piece = text->length - at;
        /* A piece ends with a whole line, since ranks that are not captured write here too. */
        size_t least = MIN(piece, PIECE);
        const char *newline = memchr(text->data + at + least, '\n', piece - least);
        if (newline && !target->path)
            piece = (size_t)(newline - text->data) + 1 - at;
        if (put(target, text->data + at, piece) < 0 && is_needed)
            output_note_loss("cannot write to %s: %s", text_or(detached.file.path, "the console"),
                             strerror(errno));
        target->unwritten[is_needed] -= piece;
        target->written_at = clock_now();
    }
}

static void keep_log(struct target *target)
{
    target->call.every = detached.is_idle ? IDLE_LOG_CHECK_EVERY : LOG_FILE_CHECK_EVERY;
    if (clock_now() < detached.check_at)
        return;
    detached.check_at = clock_now() + LOG_FILE_CHECK_EVERY;
    log_file_check(&detached.file);
    /* All three of our processes keep the first file open, also after the output has moved on. So
     * only emptying it frees its space. */
    if (is_removed(target->fd)) {
        int unused = ftruncate(target->fd, 0);
        (void)unused;
    }
}

static void write_queue(void *context)
{
    struct target *target = context;
    if (detached.is_used && target->call.has_thread)
        keep_log(target);
    pthread_mutex_lock(&lock);
    /* Without a thread, a warning about a failed write comes back here. */
    while (target->count && !target->is_writing) {
        struct chunk chunk = target->chunks[0];
        memmove(target->chunks, target->chunks + 1, --target->count * sizeof chunk);
        target->is_writing = true;
        pthread_mutex_unlock(&lock);
        write_chunk(target, &chunk);
        text_free(&chunk.text);
        pthread_mutex_lock(&lock);
        target->is_writing = false;
    }
    pthread_mutex_unlock(&lock);
}

/* Filling the queues */

static struct target *target_of(int fd)
{
    return console.one_target || fd == STDERR_FILENO ? err : out;
}

void writer_inspect(void)
{
    struct stat info = {0};
    FOR_ARRAY (target, targets, 2) {
        free_at(&target->path);
        if (fstat(target->fd, &info) == 0 && S_ISREG(info.st_mode) && info.st_nlink)
            target->path = file_link("/proc/self/fd/%d", target->fd);
        if (target->path)
            note_file(target->path);
    }
    console.one_target = file_is_open_as(&info, STDOUT_FILENO);
}

bool writer_is_file(int fd)
{
    return target_of(fd)->path != NULL;
}

struct strv writer_files(void)
{
    pthread_mutex_lock(&lock);
    struct strv files = strv_copy(console.files.items);
    pthread_mutex_unlock(&lock);
    return files;
}

void writer_share(int fd)
{
    erase_progress();
    pthread_mutex_lock(&lock);
    if (fd >= 0)
        target_of(fd)->shared_with_ranks = target_of(fd)->after_ranks = true;
    else
        out->shared_with_ranks = err->shared_with_ranks = false;
    pthread_mutex_unlock(&lock);
}

static size_t queued(const struct target *target)
{
    return target->unwritten[false] + target->unwritten[true];
}

static bool has_room(struct target *target, enum write_mode mode)
{
    if (mode == WRITE_OWN_LINE)
        return target->unwritten[false] < MOST_QUEUED + MIB;
    if (queued(target) <= MOST_QUEUED / 2)
        target->is_behind = false;
    if (mode == WRITE_COPY && target->is_behind)
        return false;
    if (mode == WRITE_ONLY_COPY_NOW || queued(target) < MOST_QUEUED)
        return true;
    blocking_wait(&target->call, target->path ? WAIT_FOR_A_FILE : WAIT_FOR_A_READER);
    if (mode == WRITE_ONLY_COPY)
        return queued(target) < MOST_QUEUED;
    /* A file has this output too, so a slow reader must not hold up the ranks. */
    target->is_behind = queued(target) >= MOST_QUEUED - MIB;
    return !target->is_behind;
}

static struct text *chunk_for(struct target *target, enum write_mode mode)
{
    if (target->count) {
        struct chunk *last = &target->chunks[target->count - 1];
        if (last->mode == mode && last->text.length < LARGEST_CHUNK)
            return &last->text;
    }
    struct chunk *chunk = APPEND(target->chunks, target->count);
    chunk->mode = mode;
    if (mode == WRITE_OWN_LINE) {
        chunk->after_ranks = target->after_ranks;
        target->after_ranks = target->shared_with_ranks;
    }
    return &chunk->text;
}

bool writer_write(int fd, struct source *source, const char *bytes, size_t length,
                  enum write_mode mode)
{
    struct target *target = target_of(fd);
    if (source) /* any other output ends the progress line */
        progress.is_on = false;
    if (!has_room(target, mode))
        return false;
    pthread_mutex_lock(&lock);
    if (!queued(target))
        target->written_at = clock_now();
    struct text *text = chunk_for(target, mode);
    size_t before = text->length;
    if (atomic_exchange(&target->shows_progress, false))
        text_printf(text, "\r\033[K");
    if (source) {
        line_merge_add(&target->line_merge, text, source, bytes, length);
    } else if (length && !target->line_merge.open) {
        text_add(text, bytes, length);
        target->shows_progress = true;
    }
    target->unwritten[is_only_copy(mode)] += text->length - before;
    pthread_mutex_unlock(&lock);
    /* Only the supervisor has a loop. Other processes may fork, or exit without a flush. */
    if (!loop_is_open() || !blocking_start(&target->call))
        target->call.work(target); /* is_writing keeps this from nesting */
    return true;
}

bool writer_flush(double seconds)
{
    double deadline = clock_now() + seconds;
    return blocking_wait(&out->call, seconds) && blocking_wait(&err->call, deadline - clock_now());
}

struct backlog writer_backlog(void)
{
    struct backlog backlog = {out->unwritten[true] + err->unwritten[true], INFINITY};
    FOR_ARRAY (target, targets, 2)
        if (queued(target))
            backlog.stalled_for = fmin(backlog.stalled_for, clock_now() - target->written_at);
    return backlog;
}

void writer_discard(void)
{
    pthread_mutex_lock(&lock);
    FOR_ARRAY (target, targets, 2) {
        FOR_ARRAY (chunk, target->chunks, target->count) {
            if (chunk->mode == WRITE_OWN_LINE) {
                chunk->after_ranks = true;
            } else {
                target->unwritten[is_only_copy(chunk->mode)] -= chunk->text.length;
                text_free(&chunk->text);
                target->after_ranks = true;
            }
        }
    }
    pthread_mutex_unlock(&lock);
}

/* Lost output, and the exit code */

void output_note_loss(const char *format, ...)
{
    FORMAT_ARGUMENTS(text, format);
    if (!atomic_compare_exchange_strong(&console.loss, &(char *){NULL}, text))
        return;
    text = NULL;
    say_warning(
        "some output is lost: %s\nnothing is stopped for this, but the exit code will not be 0",
        console.loss);
}

const char *output_loss(void)
{
    return console.loss;
}

int output_print(const char *text)
{
    erase_progress();
    writer_flush(1);
    if (file_write_all(STDOUT_FILENO, text, strlen(text)) == 0)
        return 0;
    console.print_error = errno;
    return -1;
}

static void check_at_exit(int exit_code, void *unused)
{
    (void)unused;
    erase_progress();
    int cause = console.print_error;
    if (!cause && fflush(stdout) != 0)
        cause = errno;
    if (!cause && ferror(stdout))
        cause = EIO;
    if (cause && cause != EPIPE) { /* a reader such as head has left on purpose */
        say_always("cannot write to standard output: %s", strerror(cause));
        writer_flush(1);
    }
    if (exit_code == 0 && (cause || console.loss))
        _exit(EXIT_SETUP);
}

void output_check_at_exit(void)
{
    /* Otherwise a file of ours would take a closed stream's number, and get the ranks' output. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) >= 0)
            continue;
        console.stdout_was_closed |= fd == STDOUT_FILENO;
        open("/dev/null", fd == STDERR_FILENO ? O_RDWR : O_RDONLY); /* writes to stdout must fail */
    }
    terminal_inspect();
    on_exit(check_at_exit, NULL);
}

void output_discard_if_closed(void)
{
    if (console.stdout_was_closed && close(STDOUT_FILENO) == 0)
        open("/dev/null", O_RDWR);
}
