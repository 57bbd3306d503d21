/* All that is known of one rank, whether we started it or another launcher did. A rank has parts,
 * and each part has one writer, which is named beside it. As exceptions, a heartbeat clears
 * `sample.silent`, rank_settle corrects an exit status, and the reports amend their own decoded
 * copies. A rank owns all of its strings and JSON
 * values, also one that was decoded from a node's report. This module does no I/O.
 *
 * Every message of the hook has "rank", which is the local one, and "time", and some of:
 *     "group": {...}        it entered init_process_group with this "rank", "world_size", "host"
 *                           and "port"; "joined": true when that has ended
 *     "beat": {...}         alive, with the counters of health/ranks/evidence.h, their sum as
 *                           "collectives", and the name of an "uncounted" back end; null, with
 *                           "failure", if the hook gives up
 *     "watchdog": {...}     with a beat: the "timeout" of its last calls on NCCL, and torch's name
 *                           for the "error" of its groups, or null if this release does not tell
 *     "runs_python": BOOL   with a beat, on NCCL: its training thread has run Python code lately
 *     "stack": [...]        as an "answer", and while its counters do not change; "leaving" if its
 *                           script has ended, and then what it "awaits", with the "awaited_stack"
 *     "forming": {...}      with a beat: the number of its last "call" that forms a group, and
 *                           while it is inside, the "group": the call's "name", its "backend", and
 *                           its "ranks", which are null for all, or else a list of
 *                           [FIRST, LAST, STEP] that is empty if they are not known
 *     "work": {...}         with a beat and at its exit: its steps and batches, see struct work
 *     "looks": [...]        with a beat: see health/performance/straggler.h
 *     "threads": [...]      the ids of its Python threads
 *     "recorded": {...}     when asked, the flight recorder; see health/ranks/places.h
 *     "left": true          it destroys the world group, with its last "counters", and "exit_code"
 *                           if it is exiting
 *     "exception": {...}    "origin" is the first of a chain; "provisional" if it may be handled;
 *                           with the script's "local_rank_option", if it has one
 *     "handling": {...}     it entered a barrier or destroy_process_group with this exception; it
 *                           is "propagating" unless an except block has it; both false afterwards
 *     "async_barrier": true it is about to launch its first barrier with async_op
 *     "usage_error": TEXT   argparse rejected its arguments
 *     "exiting": true       with the code of its "last_exit" call
 *     "debugging": BOOL     with "prompt": {"keyboard": BOOL} if pdb uses the standard streams
 *     "cuda", "debugger": BOOL;  "visible": TEXT;  "longer_timeout": SECONDS
 * The hook's server adds "crash", from health/ranks/python_stack.h.
 *
 * To add a message, describe it here and note it in rank_note or noted_fields. Other nodes get the
 * latter, and the table of fields in rank.c. */
#pragma once

#include "base/spawn.h"
#include "health/known_errors.h"
#include "health/performance/samples.h"
#include "health/ranks/python_stack.h"

/* The thresholds of the rules on ranks, in seconds. */
#define SECONDS_IDLE 6 /* a rank does nothing for so long before a wait for it is a deadlock */
#define SECONDS_FOR_STACKS 2 /* a rank that has not answered by then is silent */
#define SECONDS_TO_EXIT 5    /* for a rank whose exit code will tell whether it has failed */
#define ANSWER_KEPT 4        /* so that a stack is still there when the other ranks have answered */

#define GAPS_KEPT 8

enum rank_phase {
    RANK_IN_SCRIPT = 0,
    RANK_JOINING, /* inside init_process_group, with nothing to count yet */
    RANK_LEAVING, /* its script has ended */
    RANK_EXITING, /* so have its threads and its exit handlers */
};

/* The arguments of init_process_group. A number that is not known is -1. */
struct group_arguments {
    int rank, world_size, port;
    bool on_loopback;
};

/* What the rank's Python has reported. Times are on the job's clock, unless marked. */
struct rank_hook {
    enum rank_phase phase;
    bool works;     /* a Python has loaded the hook, and the hook has not given up */
    char *failure;  /* why it has */
    pid_t python;   /* the last process that loaded the hook, or 0 */
    pid_t reporter; /* the last one that sent a report, or 0 */
    bool beating;
    double disconnected_at; /* by clock_now, when the reporter's connection ended; else 0 */

    /* Its process groups and its progress. */
    struct group_arguments group;
    bool formed_group; /* the present reporter has */
    bool ever_formed_group;
    json_t *forming;
    double forming_since;   /* when that last changed */
    json_int_t collectives; /* -1 if not counted */
    json_t *counters;
    json_t *last_counters;  /* as it destroyed the world group; else NULL */
    int64_t launches;       /* how many heartbeats have shown a change of `collectives` */
    double launched_at;     /* the last of them */
    bool launched_blocking; /* that was also on a back end such as gloo */
    bool async_barrier;     /* it has launched one at some time */
    double gaps[GAPS_KEPT]; /* between the last signs of progress; 0 if not filled */
    size_t gap_count;
    struct work work;

    /* Where it is while it makes no progress. */
    json_t *stack; /* NULL unless it is current */
    bool answered; /* since stacks were last asked for */
    double answered_at;
    char *awaits; /* a thread or a worker, or NULL */
    json_t *awaited_stack;
    json_t *threads;
    json_t *place; /* the stack at which it has stayed */
    bool left_place;
    double arrived_at; /* at that place, or in this process or phase */
    bool runs_python;
    double ran_python_at;
    bool debugging;
    bool has_debugger; /* debugpy or PyCharm's, which stop the hook's thread too */

    /* Its end. */
    json_t *exception;
    bool provisional;
    json_t *handling;
    bool propagating;
    json_t *crash;
    char *usage_error;
    double failed_at, left_at; /* by clock_now; 0 for never */
    bool destroyed; /* its script has destroyed the world group, with no error or exit under way */
    int exit_code;  /* of a sys.exit in progress; else -1 */
    int last_exit;  /* of its last sys.exit, which it may have caught */

    /* For warnings about common mistakes. */
    bool uses_torch, uses_cuda;
    bool has_prompted, has_keyboard;
    char *visible;
    char *local_rank_option;
    double longer_timeout;
};

/* What the launcher sees of the rank from outside. */
struct rank_sample {
    bool suspended; /* by SIGSTOP or the like */
    bool traced;
    bool in_kernel;        /* in uninterruptible sleep */
    bool silent;           /* it has had time to answer, and has not; a heartbeat ends that */
    bool is_measured;      /* `load` is being measured */
    unsigned touches;      /* of its heartbeat file */
    json_t *outside_stack; /* from py-spy */
    char *process;         /* without that, its state in /proc */
};

/* A rank may be both, in different groups. */
struct standing {
    bool ahead;  /* it has launched something that a peer has not */
    bool behind; /* a peer has launched something that it has not */
};

struct rank {
    /* Who it is, and its process. launcher/ranks/ranks.c writes these. For a rank that we started,
     * base/spawn.c fills in `process`, so the rank must stay in place. */
    int number;
    bool is_child;       /* its origin: another launcher started it */
    struct rank *parent; /* the rank that we started: this one, or its ancestor */
    int local;           /* the local rank of that one */
    char *name;          /* "rank 1 (pid 12, GPU 2)" */
    char *host;
    const struct gpu *gpu; /* NULL if we gave it none, and in a node's report */
    int gpu_index;         /* -1 if we gave it none */
    struct child process;
    bool stopped;        /* it was told to stop while it ran */
    bool status_unknown; /* only its own launcher saw it */

    /* rank.c writes these. The times are on the job's clock. */
    struct rank_hook hook;
    bool touched;    /* it has touched its heartbeat file */
    double heard_at; /* a message or a touch */
    double moved_at; /* its last progress */

    /* launcher/watch/rank_watch.c writes these. */
    struct rank_sample sample;
    struct idleness load;
    bool overdue; /* it has raised, and has had its time to exit */

    bool uses_gpu; /* launcher/watch/gpu_monitor.c has found it in NVML's list */

    /* health/ranks/heartbeat.c writes these. */
    double suspended_since, in_kernel_since;
    bool warned_silent;

    /* health/ranks/timeouts.c writes these. The times are on the job's clock. */
    double timeout;                  /* seconds; 0 if it has launched nothing on NCCL */
    bool watchdog_tells;             /* the hook can read the errors of torch's watchdog */
    enum secondary_error nccl_error; /* SECONDARY_TIMEOUT, or SECONDARY_CLOSED for any other */
    double nccl_error_at;
    double waited_at;                /* when it was last seen to wait at its timeout */
    enum secondary_error aborted_by; /* what it does now is a result of that */
    double aborted_at;
    json_t *remembered; /* rank_moment_fields, in its last stall of the length of a timeout */
    double remembered_at;
    int64_t remembered_launches;
    bool recorder_asked; /* whoever asks sets it */
    json_t *recorded;    /* NULL until it has answered that question */

    /* These are added for the node's report, since only the rank's own node knows them. */
    char *output; /* the end of it, if captured */
    char *advice;
    char *exec_failure;

    /* health/ranks/evidence.c writes these. They are valid for as long as its struct evidence. */
    bool alive;               /* it was running at the moment that is judged */
    const char *call;         /* the collective that it waits in, "backward", or NULL */
    bool in_call;             /* it surely waits there, and does not only compute */
    struct standing queued;   /* by "nccl", and in a job that has such groups, by "pairs" */
    struct standing blocking; /* by "blocking" */
    struct standing any;      /* by any of them */
    struct standing at_end;   /* the same, with the last counters of destroyed groups */
};

/* Some adjacent ranks of an array. */
struct rank_list {
    struct rank *first, *end;
};

/* Declares `rank`, and points it at each rank of a struct rank_list or a struct evidence. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define FOR_RANKS(rank, list)                                                                      \
    for (__typeof__(&*(list).first) rank = (list).first, rank##_end = (list).end;                  \
         rank < rank##_end; rank++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The members that say what it does at one moment. */
extern const struct field rank_moment_fields[];

void rank_init(struct rank *rank, int number);
void rank_free(struct rank *rank);
/* What the failure and hang reports need. The shifts are added to its times on the job's clock, and
 * to those by clock_now. */
json_t *rank_to_json(struct rank rank, double job_shift, double shift);
struct rank rank_from_json(const json_t *record);
/* Replaces a JSON value that a rank owns. `value` may be NULL. */
void rank_keep(json_t **kept, json_t *value);

/* Returns false if it ignores the message, because another process reports for the rank. */
bool rank_note(struct rank *rank, const json_t *message, pid_t sender, double now);
/* The first Python of the rank's command has loaded the hook. */
void rank_note_python(struct rank *rank, pid_t pid);
/* The reporter has exited, or exec'd, so no more heartbeats are expected. */
void rank_disconnect(struct rank *rank);
void rank_touch(struct rank *rank, double now);
/* Counts something else than a report as progress. */
void rank_note_move(struct rank *rank, double when);
/* Stacks have been asked for. */
void rank_forget_answer(struct rank *rank);
void rank_set_awaited(struct rank *rank, const char *name, json_t *stack);
/* Forgets a reported exception or exit, when the rank turns out to have survived it. */
void rank_forget_end(struct rank *rank);
/* Its exception then counts only if the rank ends with an error. */
void rank_doubt_exception(struct rank *rank);
/* Once its process has ended, resolves what its status and its reports disagree on. */
void rank_settle(struct rank *rank);
/* Counts an exception as its end, though Python has not reported it. `when` is by clock_now, or 0
 * if it is not known. */
void rank_raise(struct rank *rank, json_t *exception, double when);

/* The process that reports for it, or else the one that we started. */
pid_t rank_pid(const struct rank *rank);
/* The signal that has ended it, or 0. */
int rank_signal(const struct rank *rank);
/* Whether it has ended with an error, without being told to stop. */
bool rank_has_died(const struct rank *rank);
/* The same, or it has reported an error with which it would have ended. */
bool rank_has_failed(const struct rank *rank);
/* Whether it has exited with 0, without being told to stop. */
bool rank_has_finished(const struct rank *rank);
/* Whether it has destroyed the world group or is exiting, and has not failed. */
bool rank_has_left(const struct rank *rank);
/* The rank that died first, or else one that is overdue; or NULL. */
const struct rank *rank_first_failed(struct rank_list ranks);
/* Whether its script has ended. */
bool rank_is_leaving(const struct rank *rank);
/* Whether it is forming a process group, or has one. */
bool rank_has_group(const struct rank *rank);
/* Whether its present reporter has formed a process group, or made steps. */
bool rank_trains(const struct rank *rank);
/* The number of the call in which it waits to form a group; 0 if it is in none. */
int rank_forming_call(const struct rank *rank);
/* Those of one kind, as health/ranks/evidence.h lists them; or NULL. */
json_t *rank_counters(const struct rank *rank, const char *kind);
/* How many collectives it has launched in NCCL groups; -1 if it has no such group. */
json_int_t rank_queued(const struct rank *rank);
/* Whether it may be waiting for its GPU, as far as its training thread shows. */
bool rank_may_wait_for_gpu(const struct rank *rank);
/* Whether it spins in one native call, as CUDA does while it waits. */
bool rank_spins(const struct rank *rank);
/* Whether it has an exception that nothing handled. */
bool rank_raised(const struct rank *rank);
/* Whether it waits in a barrier or in destroy_process_group while its own error propagates. */
bool rank_hides_error(const struct rank *rank);
/* Whether it has left the call that it waited in with an error, whose frames show that call. */
bool rank_failed_in_call(const struct rank *rank);
/* The exception to show: the last of its chain, or the first if the last is a secondary error. */
const json_t *rank_exception(const struct rank *rank);
/* The known error in the last lines of its output, or NULL. */
const struct known_error *rank_printed_error(const struct rank *rank);
enum secondary_error exception_secondary_error(const json_t *exception);
enum secondary_error rank_secondary_error(const struct rank *rank);
