/* The one way to make a call that may block for ever, as on a dead file server, a name server or a
 * stuck driver. It runs on a thread of its own, which the caller can abandon. libuv's pool cannot
 * serve: it is small, and a call that is stuck in it cannot be abandoned.
 *
 * A call that repeats is the keeper of a file: it touches the file, or creates it again. Each
 * keeper has its own thread, so a dead home folder does not hold up a file in /tmp. */
#pragma once

#include "base/common.h"

#include <pthread.h>
#include <stdatomic.h>

/* The first member of a zeroed struct from xcalloc, which holds the arguments and the results. The
 * two functions get that struct. Its owner sets the first three members; only `work` is needed. */
struct blocking {
    void (*work)(void *call);    /* on the thread */
    void (*release)(void *call); /* frees the members, on either thread, once `work` has returned */
    double every; /* if not 0, `work` runs again after this pause, and may change it */

    pthread_t thread;
    pthread_cond_t changed;
    atomic_bool has_thread;
    bool is_watched; /* the end of the present run wakes the loop */
    bool is_working;
    bool is_dropped;
    uint64_t asked, completed; /* numbers of requests to run */
};

/* Has `work` run once more, as soon as its present run is over. Returns false, and does nothing, if
 * no thread can be started. */
bool blocking_start(struct blocking *call);
/* The same, but without a thread the caller runs `work` itself. */
void blocking_run(struct blocking *call);
/* Returns whether the runs that were asked for are over. It blocks for at most `seconds`, and
 * serves nothing meanwhile, so it suits callbacks, other threads, and a wait of 0. After a
 * result of false, the end of the run wakes the loop. */
bool blocking_wait(struct blocking *call, double seconds);
/* The same for the supervisor's sequential code: it serves the loop, and a stop signal shortens
 * the wait. In a callback or another process it is blocking_wait. */
bool blocking_await(struct blocking *call, double seconds);
/* Frees the whole struct: now, or when `work` returns. It never waits for that, and a run that
 * has not begun is left out. Takes NULL. */
void blocking_drop(void *call);

/* The short form, for a file: awaits `work` for a few seconds, and returns its result, which is
 * NULL or one block from malloc. `work` gets copies of `path` and of the `size` bytes at `args`,
 * which may be NULL. errno is that of the work, or ETIMEDOUT. */
void *blocking_call(void *(*work)(const char *path, const void *args), const char *path,
                    const void *args, size_t size);
/* As file_read. */
char *blocking_read(const char *path);

/* The supervisor sets this to supervisor_wait_until. */
extern bool (*blocking_waiter)(bool (*is_over)(void *), void *context, double seconds);
