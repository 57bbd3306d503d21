#include "launcher/console/writer.h"

#include "base/clock.h"
#include "base/file.h"
#include "launcher/console/messages.h"
#include "launcher/console/output_loss.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define KIB ((size_t)1024)
#define MOST_QUEUED (8192 * KIB)
#define RESERVE (1024 * KIB)
#define PIECE (4 * KIB)
#define LARGEST_CHUNK (64 * KIB)

struct chunk {
    struct chunk *next;
    struct text text;
    enum outlet_manner manner;
    bool after_ranks; /* which may have left a line unfinished */
};

struct lane {
    int fd;
    char *path; /* if it leads to a file */
    bool threaded;
    struct mixer mixer;
    struct chunk *first, *last;
    bool writing;
    size_t unwritten; /* with what the thread has taken */
    size_t only_copy;
    double moved_at;
    bool behind;
    bool shared_with_ranks, after_ranks;
};

static struct {
    bool started;
    bool one_lane; /* both streams lead to one file */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct lane lanes[2];
    bool has_log;
    struct log_file log; /* the writer thread's */
    struct strv spare_paths;
    struct strv files;
} outlet = {.lock = PTHREAD_MUTEX_INITIALIZER,
            .lanes = {{.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}}};

static struct lane *lane_of(int fd)
{
    return &outlet.lanes[outlet.one_lane || fd == STDERR_FILENO];
}

static bool is_only_copy(enum outlet_manner manner)
{
    return manner == OUTLET_ONLY_COPY || manner == OUTLET_ONLY_COPY_NOW;
}

static void await_change(double deadline)
{
    struct timespec until = clock_timespec(deadline);
    pthread_cond_timedwait(&outlet.changed, &outlet.lock, &until);
}

static int put(const struct lane *lane, const char *bytes, size_t length)
{
    if (!outlet.has_log)
        return file_write_all(lane->fd, bytes, length);
    log_file_check(&outlet.log);
    for (size_t at = 0; (at += log_file_write(&outlet.log, bytes + at, length - at)) < length;) {
        int cause = errno;
        AUTO_FREE char *full = xstrdup(outlet.log.path);
        if (log_file_move(&outlet.log, &outlet.spare_paths) < 0) {
            errno = cause;
            return -1;
        }
        say_warning("cannot write '%s': %s; the output goes on in '%s'", full, strerror(cause),
                    outlet.log.path);
        pthread_mutex_lock(&outlet.lock);
        strv_add(&outlet.files, outlet.log.path);
        pthread_mutex_unlock(&outlet.lock);
    }
    return 0;
}

/* Only a file can tell. */
static bool is_at_margin(const struct lane *lane)
{
    AUTO_FREE char *own = xformat("/proc/self/fd/%d", lane->fd);
    AUTO_CLOSE int fd = lane->path ? open(own, O_RDONLY | O_CLOEXEC) : -1;
    off_t end = fd < 0 ? -1 : lseek(fd, 0, SEEK_END);
    char last = 0;
    return end == 0 || (end > 0 && pread(fd, &last, 1, end - 1) == 1 && last == '\n');
}

/* Whole lines where possible: ranks that are not captured write to the same stream. */
static size_t next_piece(const char *bytes, size_t left)
{
    const char *newline = left > PIECE ? memchr(bytes + PIECE, '\n', left - PIECE) : NULL;
    return newline ? (size_t)(newline - bytes) + 1 : left;
}

static void write_chunk(struct lane *lane, const struct chunk *chunk)
{
    const struct text *text = &chunk->text;
    if (!text->length && outlet.has_log && log_file_open(&outlet.log) < 0)
        output_note_loss("'%s' was removed, and cannot be made again: %s", outlet.log.path,
                         strerror(errno));
    if (chunk->after_ranks && !is_at_margin(lane))
        put(lane, "\n", 1);
    for (size_t at = 0, piece; at < text->length; at += piece) {
        piece = lane->path ? text->length : next_piece(text->data + at, text->length - at);
        if (put(lane, text->data + at, piece) < 0 && is_only_copy(chunk->manner))
            output_note_loss("cannot write to %s: %s",
                             outlet.has_log ? outlet.log.path : "the console", strerror(errno));
        pthread_mutex_lock(&outlet.lock);
        lane->unwritten -= piece;
        lane->only_copy -= is_only_copy(chunk->manner) ? piece : 0;
        lane->moved_at = clock_now();
        pthread_mutex_unlock(&outlet.lock);
    }
}

static void free_chunk(struct chunk *chunk)
{
    text_free(&chunk->text);
    free(chunk);
}

static struct chunk *take_chunk(struct lane *lane)
{
    struct chunk *chunk = lane->first;
    lane->first = chunk ? chunk->next : NULL;
    lane->last = lane->first ? lane->last : NULL;
    return chunk;
}

static void add_chunk(struct lane *lane, struct chunk *chunk)
{
    chunk->next = NULL;
    *(lane->last ? &lane->last->next : &lane->first) = chunk;
    lane->last = chunk;
}

static void *write_lane(void *context)
{
    struct lane *lane = context;
    pthread_mutex_lock(&outlet.lock);
    for (;;) {
        if (!lane->first)
            await_change(clock_now() + (outlet.has_log ? LOG_FILE_CHECK_EVERY : 86400));
        struct chunk *chunk = take_chunk(lane);
        lane->writing = chunk != NULL;
        pthread_mutex_unlock(&outlet.lock);
        if (chunk) {
            write_chunk(lane, chunk);
            free_chunk(chunk);
        } else if (outlet.has_log) {
            log_file_check(&outlet.log);
        }
        pthread_mutex_lock(&outlet.lock);
        lane->writing = false;
        if (chunk)
            pthread_cond_broadcast(&outlet.changed);
    }
    return NULL;
}

static void hand_over(struct lane *lane)
{
    pthread_t writer;
    if (outlet.started && !lane->threaded && pthread_create(&writer, NULL, write_lane, lane) == 0) {
        pthread_detach(writer);
        lane->threaded = true;
    }
    if (lane->threaded) {
        pthread_cond_broadcast(&outlet.changed);
        return;
    }
    for (struct chunk *chunk; (chunk = take_chunk(lane)); free_chunk(chunk))
        if (is_only_copy(chunk->manner) ||
            poll(&(struct pollfd){.fd = lane->fd, .events = POLLOUT}, 1, 1000) == 1)
            file_write_all(lane->fd, chunk->text.data, chunk->text.length);
    lane->unwritten = lane->only_copy = 0;
}

void outlet_use_log(struct log_file log, struct strv spare_paths)
{
    outlet.has_log = true;
    outlet.log = log;
    outlet.spare_paths = spare_paths;
}

bool outlet_has_log(void)
{
    return outlet.has_log;
}

void outlet_inspect(void)
{
    struct stat streams[2] = {0};
    for (int i = 0; i < 2; i++) {
        struct lane *lane = &outlet.lanes[i];
        if (fstat(lane->fd, &streams[i]) == 0 && S_ISREG(streams[i].st_mode) && streams[i].st_nlink)
            lane->path = file_link("/proc/self/fd/%d", lane->fd);
        if (lane->path && !strv_has(&outlet.files, lane->path))
            strv_add(&outlet.files, lane->path);
    }
    outlet.one_lane =
        streams[0].st_dev == streams[1].st_dev && streams[0].st_ino == streams[1].st_ino;
}

bool outlet_is_file(int fd)
{
    return outlet.lanes[fd == STDERR_FILENO].path != NULL;
}

struct strv outlet_files(void)
{
    pthread_mutex_lock(&outlet.lock);
    struct strv files = strv_copy(outlet.files.items);
    pthread_mutex_unlock(&outlet.lock);
    return files;
}

void outlet_start(void)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&outlet.changed, &monotonic);
    outlet.started = true;
    outlet_check_log();
}

void outlet_share(int fd)
{
    pthread_mutex_lock(&outlet.lock);
    if (fd >= 0)
        lane_of(fd)->shared_with_ranks = lane_of(fd)->after_ranks = true;
    else
        outlet.lanes[0].shared_with_ranks = outlet.lanes[1].shared_with_ranks = false;
    pthread_mutex_unlock(&outlet.lock);
}

static bool wait_until_below(const struct lane *lane, size_t size, double seconds)
{
    for (double deadline = clock_now() + seconds;
         lane->unwritten >= size && clock_now() < deadline;)
        await_change(deadline);
    return lane->unwritten < size;
}

static bool has_room(struct lane *lane, enum outlet_manner manner)
{
    if (manner == OUTLET_OWN_LINE)
        return lane->unwritten - lane->only_copy < MOST_QUEUED + RESERVE;
    if (is_only_copy(manner))
        return manner == OUTLET_ONLY_COPY_NOW || wait_until_below(lane, MOST_QUEUED, 0.1);
    /* Only a reader that keeps up with a disk is worth waiting for. */
    lane->behind &= lane->unwritten > MOST_QUEUED / 2;
    if (!lane->behind && lane->unwritten >= MOST_QUEUED)
        lane->behind = !wait_until_below(lane, MOST_QUEUED - (1024 * KIB), lane->path ? 1 : 0.1);
    return !lane->behind;
}

/* Short writes share a chunk, or the queue would take many times their size. */
static struct chunk *chunk_for(struct lane *lane, enum outlet_manner manner)
{
    struct chunk *last = lane->last;
    if (last && last->manner == manner && last->text.length && last->text.length < LARGEST_CHUNK)
        return last;
    struct chunk *chunk = xcalloc(1, sizeof *chunk);
    chunk->manner = manner;
    if (manner == OUTLET_OWN_LINE) {
        chunk->after_ranks = lane->after_ranks;
        lane->after_ranks = lane->shared_with_ranks;
    }
    add_chunk(lane, chunk);
    return chunk;
}

bool outlet_write(int fd, struct source *source, const char *bytes, size_t length,
                  enum outlet_manner manner)
{
    struct lane *lane = lane_of(fd);
    pthread_mutex_lock(&outlet.lock);
    bool room = has_room(lane, manner);
    if (room) {
        if (!lane->unwritten)
            lane->moved_at = clock_now();
        struct text *queue = &chunk_for(lane, manner)->text;
        size_t before = queue->length;
        mixer_add(&lane->mixer, queue, source, bytes, length);
        lane->unwritten += queue->length - before;
        lane->only_copy += is_only_copy(manner) ? queue->length - before : 0;
        hand_over(lane);
    }
    pthread_mutex_unlock(&outlet.lock);
    return room;
}

void outlet_check_log(void)
{
    pthread_mutex_lock(&outlet.lock);
    if (outlet.has_log) {
        add_chunk(lane_of(STDERR_FILENO), xcalloc(1, sizeof(struct chunk)));
        hand_over(lane_of(STDERR_FILENO));
    }
    pthread_mutex_unlock(&outlet.lock);
}

static bool is_idle(void)
{
    const struct lane *lanes = outlet.lanes;
    return !lanes[0].first && !lanes[0].writing && !lanes[1].first && !lanes[1].writing;
}

bool outlet_flush(double seconds)
{
    pthread_mutex_lock(&outlet.lock);
    for (double deadline = clock_now() + seconds; !is_idle() && clock_now() < deadline;)
        await_change(deadline);
    bool done = is_idle();
    pthread_mutex_unlock(&outlet.lock);
    return done;
}

struct backlog outlet_backlog(void)
{
    struct backlog backlog = {.still_for = INFINITY};
    pthread_mutex_lock(&outlet.lock);
    for (const struct lane *lane = outlet.lanes; lane < outlet.lanes + 2; lane++) {
        backlog.bytes += lane->unwritten;
        backlog.only_copy += lane->only_copy;
        if (lane->unwritten)
            backlog.still_for = earlier(backlog.still_for, clock_now() - lane->moved_at);
    }
    pthread_mutex_unlock(&outlet.lock);
    return backlog;
}

void outlet_discard(void)
{
    pthread_mutex_lock(&outlet.lock);
    for (struct lane *lane = outlet.lanes; lane < outlet.lanes + 2; lane++) {
        struct lane old = *lane;
        lane->first = lane->last = NULL;
        for (struct chunk *chunk; (chunk = take_chunk(&old));) {
            if (chunk->manner == OUTLET_OWN_LINE) {
                chunk->after_ranks = true;
                add_chunk(lane, chunk);
                continue;
            }
            lane->unwritten -= chunk->text.length;
            lane->only_copy -= is_only_copy(chunk->manner) ? chunk->text.length : 0;
            lane->after_ranks = true;
            free_chunk(chunk);
        }
    }
    pthread_mutex_unlock(&outlet.lock);
}
