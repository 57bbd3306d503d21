#include "base/blocking.h"

#include "base/file.h"
#include "base/loop.h"

#define SECONDS_FOR_A_FILE 5
/* Nearly all calls are over by then, and need no turn of the loop. */
#define SECONDS_FOR_A_QUICK_CALL 0.02

bool (*blocking_waiter)(bool (*is_over)(void *), void *context, double seconds);

/* A process has few calls at a time, so they share one lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Returns false at the deadline. */
static bool await_change(struct blocking *call, double deadline)
{
    struct timespec until = clock_timespec(fmin(deadline, INT_MAX));
    return clock_now() < deadline && pthread_cond_timedwait(&call->changed, &lock, &until) == 0;
}

static void destroy(struct blocking *call)
{
    if (call->release)
        call->release(call);
    free(call);
}

static void *serve(void *context)
{
    struct blocking *call = context;
    pthread_mutex_lock(&lock);
    for (double due = 0; !call->is_dropped;) {
        if (call->completed == call->asked && clock_now() < due) {
            await_change(call, due);
            continue;
        }
        uint64_t asked = call->asked;
        call->is_working = true;
        pthread_mutex_unlock(&lock);
        call->work(call);
        pthread_mutex_lock(&lock);
        call->is_working = false;
        call->completed = asked;
        pthread_cond_broadcast(&call->changed);
        /* The console runs for every write, and a turn of the loop for each would cost too much. */
        if (call->is_watched)
            loop_wake();
        call->is_watched = false;
        due = call->every > 0 ? clock_now() + call->every : INFINITY;
    }
    bool is_abandoned = !call->has_thread;
    pthread_mutex_unlock(&lock);
    if (is_abandoned)
        destroy(call);
    return NULL;
}

bool blocking_start(struct blocking *call)
{
    pthread_mutex_lock(&lock);
    if (!call->has_thread && pthread_create(&call->thread, NULL, serve, call) == 0) {
        call->has_thread = true;
        pthread_condattr_t monotonic; /* the default is the wall clock, which can be set back */
        pthread_condattr_init(&monotonic);
        pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
        pthread_cond_init(&call->changed, &monotonic);
    }
    if (call->has_thread) {
        call->asked++;
        pthread_cond_broadcast(&call->changed);
    }
    pthread_mutex_unlock(&lock);
    return call->has_thread;
}

void blocking_run(struct blocking *call)
{
    if (!blocking_start(call))
        call->work(call);
}

bool blocking_wait(struct blocking *call, double seconds)
{
    double deadline = clock_now() + seconds;
    pthread_mutex_lock(&lock);
    while (call->completed != call->asked && await_change(call, deadline))
        ;
    bool is_over = call->completed == call->asked;
    call->is_watched |= !is_over;
    pthread_mutex_unlock(&lock);
    return is_over;
}

static bool is_over(void *call)
{
    return blocking_wait(call, 0);
}

bool blocking_await(struct blocking *call, double seconds)
{
    if (!blocking_waiter)
        return blocking_wait(call, seconds);
    return blocking_wait(call, SECONDS_FOR_A_QUICK_CALL) || blocking_waiter(is_over, call, seconds);
}

void blocking_drop(void *dropped)
{
    struct blocking *call = dropped;
    if (!call)
        return;
    pthread_mutex_lock(&lock);
    call->is_dropped = true;
    bool is_abandoned = call->is_working;
    if (is_abandoned) {
        pthread_detach(call->thread);
        call->has_thread = false;
    }
    pthread_cond_broadcast(&call->changed);
    pthread_mutex_unlock(&lock);
    if (is_abandoned)
        return;
    if (call->has_thread) /* a thread that is still exiting may hold a lock when the caller forks */
        pthread_join(call->thread, NULL);
    destroy(call);
}

struct file_call {
    struct blocking call;
    void *(*work)(const char *path, const void *args);
    char *path;
    void *args;
    void *result;
    int cause;
};

static void call_on_file(void *context)
{
    struct file_call *file = context;
    file->result = file->work(file->path, file->args);
    file->cause = errno;
}

static void release_file_call(void *context)
{
    struct file_call *file = context;
    free(file->path);
    free(file->args);
    free(file->result);
}

void *blocking_call(void *(*work)(const char *path, const void *args), const char *path,
                    const void *args, size_t size)
{
    struct file_call *file = xcalloc(1, sizeof *file);
    *file = (struct file_call){
        {.work = call_on_file, .release = release_file_call}, work, .path = xstrdup(path)};
    if (args)
        file->args = memcpy(xcalloc(1, size), args, size);
    blocking_run(&file->call);
    void *result = NULL;
    int cause = ETIMEDOUT;
    if (blocking_await(&file->call, SECONDS_FOR_A_FILE)) {
        result = file->result;
        file->result = NULL;
        cause = file->cause;
    }
    blocking_drop(file);
    errno = cause;
    return result;
}

static void *read_file(const char *path, const void *unused)
{
    (void)unused;
    return file_read("%s", path);
}

char *blocking_read(const char *path)
{
    return blocking_call(read_file, path, NULL, 0);
}
