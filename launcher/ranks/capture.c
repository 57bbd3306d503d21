#include "launcher/ranks/capture.h"

#include "base/blocking.h"
#include "base/file.h"
#include "base/host.h"
#include "base/spawn.h"
#include "launcher/console/console.h"
#include "launcher/records/folder.h"

#include <sys/eventfd.h>

/* How long the end of an attempt, and then the end of the job, waits for the log files' disk. */
#define SECONDS_BEFORE_A_RESTART 5
#define SECONDS_AT_THE_END 600
/* The start of a line waits this long for its end, because print() writes its text and its newline
 * separately. Then it is shown, because a prompt or a progress bar has no newline. */
#define HOLD_SECONDS 0.1
#define CHUNK ((size_t)65536) /* of one read; also the most of a line that is held or filtered */
#define TAIL ((size_t)8192)   /* of each stream, kept to explain a failure */
#define MOST_LAST_READS 64    /* a writer that could not be killed may go on for ever */

/* The folders */

bool logs_have_only_copy(const struct output_config *output, int ranks)
{
    for (int rank = 0; rank < ranks; rank++)
        if ((output->redirects[rank] & ~output->tee[rank]) ||
            (output->tee[rank] && output->hidden[rank]))
            return true;
    return output->duplicates[0].count || output->duplicates[1].count;
}

bool logs_are_discarded(const struct output_config *output)
{
    return same_text(output->log_dir, "/dev/null");
}

static void point_latest_at(const char *run_folder)
{
    AUTO_FREE char *latest = xformat("%s/../latest", run_folder);
    AUTO_FREE char *draft = xformat("%s/../.latest.%s", run_folder, path_name(run_folder));
    struct stat info;
    if (lstat(latest, &info) == 0 && !S_ISLNK(info.st_mode))
        return; /* it is the user's own file or folder */
    if (symlink(path_name(run_folder), draft) == 0 && rename(draft, latest) < 0)
        unlink(draft);
}

/* Returns its real path. */
static void *make_run_folder(const char *run_folder, const void *unused)
{
    (void)unused;
    bool is_new = access(run_folder, F_OK) < 0;
    if (file_make_folders_with(run_folder, run_folder) < 0)
        return NULL;
    if (is_new)
        point_latest_at(run_folder);
    return realpath(run_folder, NULL);
}

/* Returns the real path of the run's folder, which is the one above. */
static void *make_attempt_folder(const char *folder, const void *ranks)
{
    AUTO_FREE char *run_folder = path_folder(folder);
    char *made = make_run_folder(run_folder, NULL);
    if (made && file_make_numbered_folders(folder, *(const int *)ranks) < 0)
        free_at(&made);
    return made;
}

/* The path is absolute, since a rank may change its folder. */
static char *name_run_folder(const struct config *config, const char *run_id)
{
    AUTO_FREE char *state = record_state_folder(environ);
    AUTO_FREE char *fallback = state ? xformat("%s/logs", state) : xstrdup("gpulaunch-logs");
    const char *log_dir = text_or(config->output.log_dir, fallback);
    AUTO_FREE char *name = xformat("%.200s_%.8s", run_id, random_uuid().text);
    for (char *slash = name; (slash = strchr(slash, '/'));)
        *slash = '_';
    AUTO_FREE char *here = getcwd(NULL, 0);
    if (*log_dir == '/' || !here)
        return xformat("%s/%s", log_dir, name);
    return xformat("%s/%s/%s", here, log_dir, name);
}

/* A full or stalled disk may recover, so it does not fail the job. */
static int refuse_folder(const char *chosen, struct error *err)
{
    bool may_recover = errno == ENOSPC || errno == EDQUOT || errno == ETIMEDOUT;
    if (!chosen || may_recover)
        return 0;
    return FAIL(err, EXIT_USAGE, "--log-dir '%s': %s; name a folder that you can write to", chosen,
                strerror(errno));
}

int logs_check_folder(const struct config *config, struct error *err)
{
    const char *chosen = config->output.log_dir;
    if (!chosen || config->dry_run || logs_are_discarded(&config->output))
        return 0;
    if (file_make_folders(chosen) == 0 && access(chosen, W_OK | X_OK) == 0)
        return 0;
    return refuse_folder(chosen, err);
}

int logs_make_run_folder(char **folder, const struct config *config, int ranks, const char *run_id,
                         struct error *err)
{
    const struct output_config *output = &config->output;
    *folder = NULL;
    if (logs_are_discarded(output) || !(output->log_dir || logs_have_only_copy(output, ranks)))
        return 0;
    AUTO_FREE char *path = name_run_folder(config, run_id);
    *folder = blocking_call(make_run_folder, path, NULL, 0);
    if (!*folder) {
        if (refuse_folder(output->log_dir, err) < 0)
            return -1;
        say_warning("cannot make the logs' folder '%s' for now: %s", path, strerror(errno));
        *folder = xstrdup(path);
        return 0;
    }
    say("logs: %s", *folder);
    for (int rank = 0; rank < ranks; rank++)
        if (output->redirects[rank] || output->tee[rank])
            return 0;
    say("--log-dir alone writes no output to files; add --tee 3 (files and console) or "
        "--redirects 3 (files only)");
    return 0;
}

bool logs_make_rank_folders(const char *folder, int ranks)
{
    AUTO_FREE char *made = blocking_call(make_attempt_folder, folder, &ranks, sizeof ranks);
    return made != NULL;
}

/* The thread that copies the streams */

/* Lines that contain one of the texts are copied to filtered_stdout.log or filtered_stderr.log. */
struct filter {
    const struct strv *texts;
    struct log_file file;
};

struct stream {
    struct capture *capture;
    int rank;    /* -1 for the one that all ranks share; it is passed on as it comes */
    int console; /* STDOUT_FILENO or STDERR_FILENO */
    int pipe;    /* -1 once it has ended */
    struct log_file file;
    struct filter *filter;
    bool is_teed;
    bool unstored; /* part of `held` is not in any file */
    struct source source;
    struct text held; /* the start of a line */
    double release_at;
    struct text line; /* for the filter */
    struct text tail;
};

/* The thread may outlive the attempt, so it uses only this, and what lasts as long as the job. */
struct capture {
    struct blocking call;
    const struct plan *plan; /* not for the thread */
    struct filter filters[2];
    int shared_pipe; /* the ranks' end of the stream that they share */
    int wake;
    atomic_bool is_finishing;
    bool file_failed;
    size_t dropped;       /* from the console, but not from the files */
    struct text tail;     /* the result of capture_tail */
    struct capture *next; /* in the list of unfinished captures */
    size_t count;
    struct stream streams[];
};

/* Warns only about the first failure among all of an attempt's files. */
static void warn_of_failed_file(struct capture *capture, const struct log_file *file)
{
    if (!capture->file_failed)
        say_warning("cannot write '%s': %s; the job continues, and output that cannot be written "
                    "to the log files goes to the console",
                    file->path, strerror(errno));
    capture->file_failed = true;
}

/* Returns how much is stored. Every write is tried, since space may come back. */
static size_t store(struct capture *capture, struct log_file *file, const char *bytes,
                    size_t length)
{
    size_t stored = log_file_write(file, bytes, length);
    if (file->path && stored < length)
        warn_of_failed_file(capture, file);
    return stored;
}

static void end_line(struct text *text)
{
    if (text->length && text->data[text->length - 1] != '\n')
        text_add(text, "\n", 1);
}

static void filter_line(struct stream *stream)
{
    struct text *line = &stream->line;
    bool matches = false;
    FOR_EACH (text, *stream->filter->texts)
        matches |= line->length && memmem(line->data, line->length, *text, strlen(*text));
    if (matches) {
        AUTO_TEXT struct text copy = {0};
        text_printf(&copy, "%s", stream->source.prefix);
        text_add(&copy, line->data, line->length);
        end_line(&copy);
        store(stream->capture, &stream->filter->file, copy.data, copy.length);
    }
    line->length = 0;
}

static void filter(struct stream *stream, const char *bytes, size_t length)
{
    while (length && stream->filter->texts->count) {
        const char *newline = memchr(bytes, '\n', length);
        size_t piece = newline ? (size_t)(newline - bytes) + 1 : length;
        text_add(&stream->line, bytes, piece);
        if (newline || stream->line.length >= CHUNK)
            filter_line(stream);
        bytes += piece;
        length -= piece;
    }
}

/* If the console gets the only copy, a slow console blocks the rank, as without capture. */
static void show(struct stream *stream, size_t length)
{
    struct capture *capture = stream->capture;
    while (length) {
        enum write_mode mode = WRITE_COPY;
        if (stream->unstored)
            mode = capture->is_finishing ? WRITE_ONLY_COPY_NOW : WRITE_ONLY_COPY;
        if (writer_write(stream->console, &stream->source, stream->held.data, length, mode))
            break;
        if (mode == WRITE_COPY) {
            if (!capture->dropped)
                say_warning("the console is too slow, so some teed output is left out of it; the "
                            "log files get everything");
            capture->dropped += length;
            break;
        }
    }
    text_drop_front(&stream->held, length);
    if (!stream->held.length)
        stream->unstored = false;
}

/* Shows the whole lines, and holds the rest. */
static void tee_bytes(struct stream *stream, const char *bytes, size_t length)
{
    const char *newline = memrchr(bytes, '\n', length);
    if (newline || !stream->held.length)
        stream->release_at = clock_now() + HOLD_SECONDS;
    text_add(&stream->held, bytes, length);
    size_t rest = newline ? (size_t)(bytes + length - newline) - 1 : stream->held.length;
    if (rest >= CHUNK || stream->rank < 0)
        rest = 0;
    show(stream, stream->held.length - rest);
}

/* Reads once, and returns whether there was any data. */
static bool stream_read(struct stream *stream)
{
    char bytes[CHUNK];
    ssize_t result = read(stream->pipe, bytes, sizeof bytes);
    if (result == 0)
        close_at(&stream->pipe);
    if (result <= 0)
        return false;
    size_t length = (size_t)result;
    size_t stored = store(stream->capture, &stream->file, bytes, length);
    stream->unstored |= stored < length;
    if (stream->is_teed) {
        tee_bytes(stream, bytes, length);
        filter(stream, bytes, length);
    } else if (stored < length) {
        tee_bytes(stream, bytes + stored, length - stored);
    }
    size_t last = MIN(length, TAIL);
    text_add(&stream->tail, bytes + length - last, last);
    if (stream->tail.length > 2 * TAIL)
        text_drop_front(&stream->tail, stream->tail.length - TAIL);
    return true;
}

static void stream_end(struct stream *stream)
{
    for (int reads = 0; reads < MOST_LAST_READS && stream_read(stream); reads++)
        ;
    if (stream->rank >= 0 && (stream->held.length || stream->source.mid_line))
        text_add(&stream->held, "\n", 1);
    stream->unstored |= !stream->file.path;
    show(stream, stream->held.length);
    filter_line(stream);
    if (log_file_close(&stream->file) == 0)
        return;
    if (stream->is_teed && !stream->capture->dropped)
        warn_of_failed_file(stream->capture, &stream->file);
    else
        output_note_loss("cannot keep '%s': %s", stream->file.path, strerror(errno));
}

static void pump(void *context)
{
    struct capture *capture = context;
    struct stream *streams = capture->streams;
    size_t count = capture->count;
    AUTO_FREE struct pollfd *sources = xcalloc(count + 1, sizeof *sources);
    sources[count] = (struct pollfd){.fd = capture->wake, .events = POLLIN};
    for (double check_at = 0; !capture->is_finishing;) {
        if (clock_now() >= check_at) {
            log_file_check(&capture->filters[0].file);
            log_file_check(&capture->filters[1].file);
            FOR_ARRAY (each_stream, streams, count)
                log_file_check(&each_stream->file);
            check_at = clock_now() + LOG_FILE_CHECK_EVERY;
        }
        double wake_at = check_at;
        for (size_t i = 0; i < count; i++) {
            sources[i] = (struct pollfd){.fd = streams[i].pipe, .events = POLLIN};
            if (streams[i].held.length)
                wake_at = fmin(wake_at, streams[i].release_at);
        }
        poll(sources, count + 1, (int)(fmax(0, wake_at - clock_now()) * 1000) + 1);
        double now = clock_now();
        for (size_t i = 0; i < count; i++) {
            /* Read first: the rest of a held line may already be in the pipe. */
            if (sources[i].revents || (streams[i].held.length && now >= streams[i].release_at))
                stream_read(&streams[i]);
            if (now >= streams[i].release_at)
                show(&streams[i], streams[i].held.length);
        }
    }
    FOR_ARRAY (stream, streams, count)
        stream_end(stream);
    log_file_close(&capture->filters[0].file);
    log_file_close(&capture->filters[1].file);
    if (capture->dropped)
        say_warning("%s of teed output was left out of the console",
                    show_size(capture->dropped).text);
}

/* The supervisor's side */

static const char *const stream_names[] = {"stdout", "stderr"};

static void release(void *context)
{
    struct capture *capture = context;
    FOR_ARRAY (stream, capture->streams, capture->count) {
        close_at(&stream->pipe);
        free(stream->file.path);
        free((char *)stream->source.prefix);
        text_free(&stream->held);
        text_free(&stream->line);
        text_free(&stream->tail);
    }
    FOR_ARRAY (filter, capture->filters, 2)
        free(filter->file.path);
    text_free(&capture->tail);
    close_at(&capture->wake);
}

struct capture *capture_new(const struct plan *plan)
{
    size_t most_streams = (2 * (size_t)plan->membership.local_ranks) + 1;
    struct capture *capture = xcalloc(1, sizeof *capture + (most_streams * sizeof(struct stream)));
    *capture = (struct capture){{.work = pump, .release = release},
                                plan,
                                .shared_pipe = -1,
                                .wake = eventfd(0, EFD_CLOEXEC)};
    for (int i = 0; i < 2; i++) {
        struct filter *own = &capture->filters[i];
        own->texts = &plan->config->output.duplicates[i];
        own->file = (struct log_file){.private_folder = plan->run_folder, .fd = -1};
        if (own->texts->count && plan->log_dir)
            own->file.path = xformat("%s/filtered_%s.log", plan->log_dir, stream_names[i]);
    }
    return capture;
}

/* `fd` gets the end of the pipe that is written to, or -1. */
static struct stream *add_stream(struct capture *capture, int rank, int console, bool has_prefix,
                                 int *fd)
{
    int ends[2] = {-1, -1};
    if (pipe2(ends, O_CLOEXEC) == 0)
        fcntl(ends[0], F_SETFL, O_NONBLOCK);
    *fd = ends[1];
    struct stream *stream = &capture->streams[capture->count++];
    *stream = (struct stream){
        capture,
        rank,
        console,
        .pipe = ends[0],
        .file = {.private_folder = capture->plan->run_folder, .fd = -1},
        .filter = &capture->filters[console - 1],
        .source.prefix = has_prefix ? plan_prefix(capture->plan, rank) : xstrdup(""),
    };
    return stream;
}

static int connect_stream(struct capture *capture, int rank, int console, int *fd,
                          struct error *err)
{
    const struct plan *plan = capture->plan;
    const struct output_config *output = &plan->config->output;
    bool teed = output->tee[rank] & console;
    bool filed = plan->log_dir && (teed || (output->redirects[rank] & console));
    if (output->hidden[rank] && !filed) {
        *fd = SPAWN_NULL;
        return 0;
    }
    /* On its way over ssh, one rank's line must not be split by another's. */
    if (teed || filed || plan->config->is_host_node) {
        struct stream *stream = add_stream(capture, rank, console, teed || filed, fd);
        stream->is_teed = teed && !output->hidden[rank];
        if (filed)
            stream->file.path =
                xformat("%s/%d/%s.log", plan->log_dir, rank, stream_names[console - 1]);
    } else if (writer_has_log()) {
        /* If the ranks wrote directly to the file of --detach, a full disk would make them fail. */
        if (capture->shared_pipe < 0)
            add_stream(capture, -1, STDERR_FILENO, false, &capture->shared_pipe);
        *fd = capture->shared_pipe < 0 ? -1 : fcntl(capture->shared_pipe, F_DUPFD_CLOEXEC, 0);
    } else {
        *fd = SPAWN_INHERIT;
        writer_share(console);
    }
    if (*fd < 0)
        return FAIL(err, EXIT_SETUP, "cannot capture rank %d's output: %s; see ulimit -n", rank,
                    strerror(errno));
    return 0;
}

int capture_connect(struct capture *capture, int local_rank, int *fds, struct error *err)
{
    int reader = capture->plan->config->output.stdin_rank;
    fds[0] = reader < 0 || reader == local_rank ? SPAWN_INHERIT : SPAWN_NULL;
    if (connect_stream(capture, local_rank, STREAM_OUT, &fds[1], err) < 0)
        return -1;
    return connect_stream(capture, local_rank, STREAM_ERR, &fds[2], err);
}

int capture_start(struct capture *capture, struct error *err)
{
    close_at(&capture->shared_pipe);
    if (!capture->count || capture->call.has_thread)
        return 0;
    if (capture->wake < 0 || !blocking_start(&capture->call))
        return FAIL(err, EXIT_SETUP,
                    "cannot start a thread for the ranks' output; see ulimit -u and ulimit -n");
    return 0;
}

void capture_finish(struct capture *capture)
{
    writer_share(-1);
    capture_start(capture, &(struct error){0}); /* if only some ranks could be started */
    capture->is_finishing = true;
    eventfd_write(capture->wake, 1);
    blocking_await(&capture->call, SECONDS_BEFORE_A_RESTART);
}

const char *capture_tail(struct capture *capture, int local_rank)
{
    if (!blocking_wait(&capture->call, 0))
        return NULL;
    text_free(&capture->tail);
    /* NCCL logs to stdout, but the final error is usually on stderr, so that comes last. */
    FOR_ARRAY (stream, capture->streams, capture->count) {
        if (stream->rank != local_rank)
            continue;
        for (size_t at = 0; at < stream->tail.length; at++) {
            const char *byte = &stream->tail.data[at];
            text_add(&capture->tail, *byte && *byte != '\r' ? byte : "\n", 1);
        }
        end_line(&capture->tail);
        if (stream->console == STDERR_FILENO)
            return text_get(&capture->tail);
    }
    return NULL;
}

void capture_free(struct capture *capture, struct capture **unfinished)
{
    if (!capture || blocking_wait(&capture->call, 0)) {
        blocking_drop(capture);
        return;
    }
    capture->next = *unfinished;
    *unfinished = capture;
}

void capture_await_files(struct capture *unfinished)
{
    for (; unfinished && !output_loss(); unfinished = unfinished->next) {
        if (blocking_wait(&unfinished->call, 0))
            continue;
        say_always(
            "waiting up to %s for the last output to be written to the log files; Ctrl-C ends "
            "the wait",
            show_duration(SECONDS_AT_THE_END).text);
        if (!blocking_await(&unfinished->call, SECONDS_AT_THE_END))
            output_note_loss("the log files' disk does not answer");
    }
}
