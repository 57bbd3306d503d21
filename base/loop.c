#include "base/loop.h"

#include <stdatomic.h>
#include <uv.h>

/* In seconds. The clock learns of a freeze from a late turn, so it can be wrong by one turn. */
#define LONGEST_TURN 0.25
#define LONGEST_SLEEP 60
#define FROZEN_AFTER 0.75 /* a turn this late means that we were frozen, not just slow */

struct fd_watch {
    uv_poll_t poll;
    int events;
    void (*ready)(void *);
    void *context;
    bool owns_context;
};

static struct {
    uv_loop_t uv;
    uv_timer_t end_of_turn;
    uv_async_t wake_up;
    atomic_bool is_open;
    struct loop_timer *timers;

    double now;
    double awake;
    bool paused;
    bool is_waiting; /* this turn has not advanced the clock yet */
    double planned;  /* the longest that this turn was meant to wait */
    double woke;     /* when the clock was last advanced, by clock_now */
    double worked;   /* this thread's CPU time at that moment */
} loop;

/* Once in each turn, before its first callback. Time that neither the wait nor our own work
 * explains was spent frozen, and does not count. */
static void advance_clock(void)
{
    if (!loop.is_waiting)
        return;
    double woke = clock_now();
    double worked = clock_read(CLOCK_THREAD_CPUTIME_ID);
    double elapsed = woke - loop.woke;
    double explained = loop.planned + (worked - loop.worked);
    if (elapsed > explained + FROZEN_AFTER)
        elapsed = explained;
    loop.awake += elapsed;
    if (!loop.paused)
        loop.now += elapsed;
    loop.woke = woke;
    loop.worked = worked;
    loop.is_waiting = false;
}

/* libuv aborts if, after its epoll and io_uring descriptors, it cannot open a pipe. */
static bool has_descriptors(void)
{
    int fds[4];
    FOR_ARRAY (fd, fds, COUNT_OF(fds))
        *fd = dup(STDERR_FILENO);
    bool enough = fds[COUNT_OF(fds) - 1] >= 0;
    FOR_ARRAY (fd, fds, COUNT_OF(fds))
        close_at(fd);
    return enough;
}

int loop_open(struct error *err)
{
    int result = has_descriptors() ? uv_loop_init(&loop.uv) : UV_EMFILE;
    if (result == 0)
        result = uv_async_init(&loop.uv, &loop.wake_up, NULL);
    if (result < 0)
        return FAIL(err, EXIT_SETUP, "cannot create an event loop: %s; see ulimit -n",
                    uv_strerror(result));
    uv_timer_init(&loop.uv, &loop.end_of_turn);
    loop.woke = clock_now();
    loop.is_open = true;
    return 0;
}

bool loop_is_open(void)
{
    return loop.is_open;
}

void loop_wake(void)
{
    if (loop.is_open)
        uv_async_send(&loop.wake_up);
}

double loop_now(void)
{
    return loop.now;
}

double loop_awake(void)
{
    return loop.awake;
}

void loop_pause_clock(bool paused)
{
    loop.paused = paused;
}

bool loop_is_paused(void)
{
    return loop.paused;
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    (void)events;
    const struct fd_watch *watch = poll->data;
    /* libuv stops at a socket's error, but the callback only sees it after any remaining data. */
    if (status < 0)
        uv_poll_start(poll, watch->events, on_ready);
    advance_clock();
    watch->ready(watch->context);
}

struct fd_watch *loop_watch(int fd, void (*ready)(void *), void *context)
{
    struct fd_watch *watch = xcalloc(1, sizeof *watch);
    if (uv_poll_init(&loop.uv, &watch->poll, fd) < 0) {
        free(watch);
        return NULL;
    }
    watch->poll.data = watch;
    watch->ready = ready;
    watch->context = context;
    loop_watch_for(watch, true, false);
    return watch;
}

void loop_watch_for(struct fd_watch *watch, bool reading, bool writing)
{
    int events = (reading * UV_READABLE) | (writing * UV_WRITABLE);
    if (events != watch->events)
        uv_poll_start(&watch->poll, events, on_ready); /* with no events, this stops it */
    watch->events = events;
}

void loop_own_context(struct fd_watch *watch)
{
    watch->owns_context = true;
}

static void on_closed(uv_handle_t *handle)
{
    struct fd_watch *watch = handle->data;
    if (watch->owns_context)
        free(watch->context);
    free(watch);
}

void loop_unwatch(struct fd_watch **watch)
{
    if (*watch)
        uv_close((uv_handle_t *)&(*watch)->poll, on_closed);
    *watch = NULL;
}

static double clock_of(const struct loop_timer *timer)
{
    return timer->when_suspended ? loop.awake : loop.now;
}

void loop_timer_set(struct loop_timer *timer, double seconds)
{
    loop_timer_cancel(timer);
    if (isinf(seconds))
        return;
    timer->due = clock_of(timer) + seconds;
    timer->is_set = true;
    timer->next = loop.timers;
    loop.timers = timer;
}

void loop_timer_cancel(struct loop_timer *timer)
{
    if (!timer->is_set)
        return;
    struct loop_timer **place = &loop.timers;
    while (*place != timer)
        place = &(*place)->next;
    *place = timer->next;
    timer->is_set = timer->is_due = false;
}

/* A callback may set or cancel any timer. One that it sets waits for the next turn. */
static void fire_timers(void)
{
    for (struct loop_timer *timer = loop.timers; timer; timer = timer->next)
        timer->is_due = timer->due <= clock_of(timer);
    struct loop_timer *timer = loop.timers;
    while (timer) {
        if (!timer->is_due) {
            timer = timer->next;
            continue;
        }
        loop_timer_cancel(timer);
        if (timer->fire)
            timer->fire(timer->context);
        timer = loop.timers;
    }
}

static void on_end_of_turn(uv_timer_t *timer)
{
    uv_stop(timer->loop); /* older libuv runs timers first, and would then block */
}

static void turn(double deadline, double longest)
{
    double seconds = longest;
    if (!loop.paused)
        seconds = fmin(seconds, deadline - loop.now);
    for (const struct loop_timer *timer = loop.timers; timer; timer = timer->next)
        if (!loop.paused || timer->when_suspended)
            seconds = fmin(seconds, timer->due - clock_of(timer));
    loop.planned = fmax(0, seconds);
    loop.is_waiting = true;
    uv_update_time(&loop.uv);
    uv_timer_start(&loop.end_of_turn, on_end_of_turn, (uint64_t)ceil(loop.planned * 1000), 0);
    uv_run(&loop.uv, UV_RUN_ONCE);
    advance_clock();
    fire_timers();
}

void loop_turn(double deadline)
{
    turn(deadline, LONGEST_TURN);
}

void loop_sleep(double deadline)
{
    turn(deadline, LONGEST_SLEEP);
}
