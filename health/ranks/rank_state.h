/* All that is known of one rank, from its hook, its heartbeat file and its process.
 *
 * Every message of the hook has "rank" and "time", and some of:
 *     "group": true         it entered init_process_group; "joined": true when that has ended
 *     "beat": {...}         alive; with "collectives" if countable, and under "nccl" the count of
 *                           each NCCL group; null if the hook gives up
 *     "stack": [...]        when asked, and while its counters do not change
 *     "left": true          it destroyed the world group, with "exit_code" if it is exiting
 *     "exception": {...}    "origin" is the first of a chain; "provisional" if it may be handled
 *     "usage_error": TEXT   argparse rejected its arguments
 *     "exiting", "cuda", "debugging": BOOL;  "visible": TEXT;  "longer_timeout": SECONDS */
#pragma once

#include "base/json.h"
#include "health/known_errors.h"

struct rank_state {
    int rank;

    /* Its process. */
    bool running;
    bool stopped; /* we told it to stop while it ran */
    int status;
    double ended_at;
    bool suspended; /* by SIGSTOP or the like */
    bool traced;
    bool in_kernel;     /* in uninterruptible sleep */
    const char *output; /* the end of it, if captured */

    /* Liveness and progress. These times are on the job's clock. */
    pid_t reporter;
    bool beating;
    bool touched;
    double heard_at;
    double moved_at;
    double suspended_since;
    double in_kernel_since;
    bool warned_silent;
    json_int_t collectives; /* -1 if not counted */
    bool joining;           /* inside init_process_group, with nothing to count yet */
    json_t *nccl;           /* collectives launched, by NCCL group */
    bool debugging;
    json_t *stack; /* NULL unless it is current */
    bool answered; /* since stacks were last asked for */

    /* Its end. These times are clock_now's, and 0 for never. */
    json_t *exception;
    bool provisional;
    double disconnected_at; /* when the reporter's connection ended */
    const char *usage_error;
    double failed_at;
    double left_at;
    bool exiting;
    int exit_code; /* of a sys.exit in progress; else -1 */

    /* For warnings about common mistakes. */
    bool formed_group;
    bool uses_gpu;
    const char *visible;
    double longer_timeout;

    /* Only in a node's report, since only its own node knows them. */
    const char *name; /* "rank 1 (pid 12, GPU 2)" */
    const char *host;
    int gpu;
    const char *advice;
    const char *exec_failure;
};

void rank_state_init(struct rank_state *state, int rank);
void rank_state_note(struct rank_state *state, const json_t *message, pid_t sender, double now);
/* The reporter has exited, or exec'd, so no more heartbeats are expected. */
void rank_state_disconnect(struct rank_state *state);
void rank_state_touch(struct rank_state *state, double now);
/* Forgets a reported exception or exit, when the rank turns out to be still running. */
void rank_state_forget_end(struct rank_state *state);
void rank_state_free(struct rank_state *state);
/* What the failure and hang reports need. The shifts are added to its times of either clock. */
json_t *rank_state_to_json(struct rank_state state, double job_shift, double shift);
/* It points into the record, and is not to be freed. */
struct rank_state rank_state_from_json(const json_t *record);
/* The rank that ended first with an error, without being told to stop; or NULL. */
const struct rank_state *rank_state_first_failed(const struct rank_state *all, size_t count);

enum secondary_error exception_secondary_error(const json_t *exception);
/* Whether it has an exception that nothing handled. */
bool rank_state_raised(const struct rank_state *state);
/* The exception to show: the last of its chain, or the first if the last is a secondary error. */
const json_t *rank_state_exception(const struct rank_state *state);
/* By NCCL group, the fewest collectives that any of its ranks has launched. */
json_t *rank_state_fewest_launched(const struct rank_state *all, size_t count);
/* What it waits in, or NULL if it is elsewhere or its stack is unknown. */
const char *rank_state_waits_in(const struct rank_state *state, const json_t *fewest);
