#include "launcher/outlet.h"

#include "base/clock.h"
#include "base/file.h"

#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define KIB ((size_t)1024)
#define PACE_ABOVE (256 * KIB)
#define DROP_ABOVE (8192 * KIB)
#define RESERVE (1024 * KIB)
#define PIECE (16 * KIB)
#define STUCK_AFTER 1

struct lane {
    int fd;
    bool threaded;
    struct mixer mixer;
    struct text queue;
    size_t unwritten; /* the queue, and what the thread has taken from it */
    double moved_at;
};

static struct {
    bool started;
    bool shared; /* both streams lead to one file, and so take one lane */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct lane lanes[2];
} outlet = {.lock = PTHREAD_MUTEX_INITIALIZER,
            .lanes = {{.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}}};

/* Whole lines where possible: ranks that are not captured write to the same stream. */
static size_t next_piece(const char *bytes, size_t left)
{
    const char *newline = left > PIECE ? memrchr(bytes, '\n', PIECE) : NULL;
    if (newline)
        return (size_t)(newline - bytes) + 1;
    return left > PIECE ? PIECE : left;
}

static void *write_lane(void *context)
{
    struct lane *lane = context;
    struct text batch = {0};
    pthread_mutex_lock(&outlet.lock);
    for (;;) {
        while (!lane->queue.length)
            pthread_cond_wait(&outlet.changed, &outlet.lock);
        struct text full = lane->queue;
        lane->queue = (struct text){batch.data, 0, batch.capacity};
        batch = full;
        for (size_t at = 0, piece; at < batch.length; at += piece) {
            piece = next_piece(batch.data + at, batch.length - at);
            pthread_mutex_unlock(&outlet.lock);
            file_write_all(lane->fd, batch.data + at, piece);
            pthread_mutex_lock(&outlet.lock);
            lane->unwritten -= piece;
            lane->moved_at = clock_now();
            pthread_cond_broadcast(&outlet.changed);
        }
    }
    return NULL;
}

void outlet_start(void)
{
    struct stat out;
    struct stat err;
    outlet.shared = fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
                    out.st_dev == err.st_dev && out.st_ino == err.st_ino;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&outlet.changed, &monotonic);
    outlet.started = true;
}

static void wait_until_below(struct lane *lane, size_t size, double patience)
{
    while (lane->unwritten > size && clock_now() < lane->moved_at + patience) {
        struct timespec deadline = clock_timespec(lane->moved_at + patience);
        pthread_cond_timedwait(&outlet.changed, &outlet.lock, &deadline);
    }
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
    if (poll(&(struct pollfd){.fd = lane->fd, .events = POLLOUT}, 1, 1000) == 1)
        file_write_all(lane->fd, lane->queue.data, lane->queue.length);
    text_free(&lane->queue);
    lane->unwritten = 0;
}

bool outlet_write(int fd, struct source *source, const char *bytes, size_t length,
                  enum outlet_manner manner)
{
    struct lane *lane = &outlet.lanes[outlet.shared || fd == STDERR_FILENO];
    pthread_mutex_lock(&outlet.lock);
    if (manner == OUTLET_PATIENT)
        wait_until_below(lane, PACE_ABOVE, STUCK_AFTER);
    bool room = lane->unwritten < DROP_ABOVE + (manner == OUTLET_RESERVE ? RESERVE : 0);
    if (room) {
        if (!lane->unwritten)
            lane->moved_at = clock_now();
        size_t before = lane->queue.length;
        mixer_add(&lane->mixer, &lane->queue, source, bytes, length);
        lane->unwritten += lane->queue.length - before;
        hand_over(lane);
    }
    pthread_mutex_unlock(&outlet.lock);
    return room;
}

bool outlet_flush(double patience)
{
    bool done = true;
    pthread_mutex_lock(&outlet.lock);
    for (size_t i = 0; i < COUNT_OF(outlet.lanes); i++) {
        outlet.lanes[i].moved_at = clock_now();
        wait_until_below(&outlet.lanes[i], 0, patience);
        done &= !outlet.lanes[i].unwritten;
    }
    pthread_mutex_unlock(&outlet.lock);
    return done;
}
