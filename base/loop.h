/* The supervisor's one event loop, on libuv, and the job's clock.
 *
 * Three things wake it: a descriptor, a timer, and another thread. Callbacks run on the
 * supervisor's thread, and must not wait. */
#pragma once

#include "base/common.h"

int loop_open(struct error *err);
/* Whether this process has a loop: only the supervisor does. */
bool loop_is_open(void);
/* Serves one batch of events, or returns at the deadline, or after a quarter of a second. */
void loop_turn(double deadline);
/* The same with no such limit, for a job that has no children and must cost nothing. */
void loop_sleep(double deadline);
/* Ends the present turn, or the next. Any thread may call it, also where there is no loop. */
void loop_wake(void);

/* Seconds for which the job has been able to run. It stops while the job is suspended or the
 * launcher is frozen (docker pause, scontrol suspend), so no deadline counts that time. */
double loop_now(void);
/* As loop_now, but it keeps running after Ctrl-Z, as the connections to other nodes do. */
double loop_awake(void);
void loop_pause_clock(bool paused);
bool loop_is_paused(void);

struct fd_watch;

/* Calls `ready` whenever `fd`, which is made non-blocking, can be read. NULL on failure. */
struct fd_watch *loop_watch(int fd, void (*ready)(void *), void *context);
/* Chooses whether `ready` is called when the descriptor can be read, and when it can be written. */
void loop_watch_for(struct fd_watch *watch, bool reading, bool writing);
/* Frees the watch's context after the turn in which it is unwatched, when no callback uses it. */
void loop_own_context(struct fd_watch *watch);
/* Call before closing the descriptor. `*watch` may be NULL. */
void loop_unwatch(struct fd_watch **watch);

/* Its owner sets the first three members. It must stay in place until it fires or is cancelled. */
struct loop_timer {
    void (*fire)(void *context); /* may be NULL, if ending the turn is enough */
    void *context;
    bool when_suspended; /* it runs by loop_awake, and not by loop_now */
    double due;
    bool is_set;
    bool is_due;
    struct loop_timer *next;
};

/* Fires once, after `seconds`; INFINITY cancels it. This replaces any earlier time. */
void loop_timer_set(struct loop_timer *timer, double seconds);
void loop_timer_cancel(struct loop_timer *timer);
