/* One run of the ranks: start them, watch until nothing of them is left, and find out why. */
#pragma once

#include "launcher/job/state.h"
#include "launcher/job/stop_signals.h"
#include "launcher/watch/file_timer.h"
#include "launcher/watch/gpu_holders.h"
#include "launcher/watch/hang_check.h"

struct attempt {
    struct job *job; /* NULL before its start, and once it is closed */
    struct plan plan;
    char *log_dir;
    struct store store;
    struct ranks ranks;
    struct capture *capture;
    struct file_timer *timer;
    struct rank_watch watch;
    struct hang_check hang_check;
    struct gpu_holders holders;
    struct activity activity;
    struct shutdown shutdown;
    struct stop_signals stop;
    double finished_at; /* when this node's ranks finished, while other nodes' still run */
    bool failed;
    bool failed_before_signal;
};

/* `attempt` begins zeroed, and must stay in place. If either of these two fails, cancel it. */

/* Starts the ranks for their imports, if they can be held for certain. The check calls `dismiss` if
 * they must start again. */
int attempt_start_held(struct attempt *attempt, struct job *job, void (*dismiss)(void *attempt),
                       struct error *err);
/* Releases the ranks, or starts them if none is held. */
int attempt_start(struct attempt *attempt, struct job *job, struct error *err);
/* This and the next return when no process of the attempt is left. They are in attempt_watch.c. */
void attempt_watch(struct attempt *attempt);
/* Ends and closes an attempt whose script has not run, which then does not count. Ranks that still
 * import get `seconds` to finish that. */
void attempt_cancel(struct attempt *attempt, double seconds);
/* Fills job->cause, from this node's ranks or from those of all nodes. */
void attempt_find_cause(struct attempt *attempt);
void attempt_close(struct attempt *attempt);
/* For --dry-run: one shell line for each rank, on standard output. */
void attempt_print_plan(struct job *job);
