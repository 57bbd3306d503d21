/* Decides when the ranks are told to stop, killed, or given up on. It makes no system calls: it
 * gets what is alive, and returns what to do. So seeded tests cover histories that would take
 * hours.
 *
 *     RUNNING -> LINGERING -> STOPPING -> KILLING -> DONE      (any may be skipped)
 *
 * Every phase but the first has a deadline. It is extended while trainers of an exec command run,
 * and up to a limit while data is being written. */
#pragma once

#include <stdbool.h>

enum phase { PHASE_RUNNING, PHASE_LINGERING, PHASE_STOPPING, PHASE_KILLING, PHASE_DONE };

/* Why the attempt ended. */
enum ending { ENDING_SUCCESS, ENDING_FAILURE, ENDING_SIGNAL };

enum action {
    ACTION_BEGIN_STOP = 1 << 0,
    ACTION_SIGNAL = 1 << 1, /* as launcher/job/stop_signals.h has it */
    ACTION_KILL = 1 << 2,
    ACTION_ABANDON = 1 << 3,
    /* The messages come last. */
    ACTION_SAY_LINGERING = 1 << 4,
    ACTION_SAY_LINGER_OVER = 1 << 5,
    ACTION_SAY_WAITING = 1 << 6,
    ACTION_SAY_KILLING = 1 << 7,
    ACTION_SAY_WRITING = 1 << 8,
};

struct observation {
    double now;
    int ranks; /* still running */
    int orphans;
    bool writing, computing; /* see struct activity */
    bool saving;             /* a process has not got its signal yet, since a save goes on */
    bool training;           /* an orphan holds a GPU; used only with `adopts` */
    bool elsewhere;          /* other nodes' ranks run, and may need this node's store */
    bool anything;           /* any child at all, helpers too */
    bool failed;             /* a rank failed, or there is an abort_reason */
    int signal;              /* the last stop signal that the launcher got, or 0 */
    int ctrl_cs;
};

struct shutdown {
    double grace, longest_grace;
    double linger, longest_linger;
    bool adopts; /* a command may leave its trainers in the background, and they become the job */

    enum phase phase;
    enum ending ending;
    int signal;
    int ctrl_cs;
    bool adopted;
    bool said_writing;
    double latest;       /* the deadline is never extended past this */
    bool is_out_of_time; /* and not killed on request */
    bool waits_for_saves;
    bool spares_orphans; /* a rank has just failed, and its children may be about to save */
    double spares_until;
    double deadline;
    double next_notice;
};

/* Returns a set of actions. */
unsigned shutdown_step(struct shutdown *shutdown, const struct observation *seen);
/* When to look again if nothing happens. */
double shutdown_wake(const struct shutdown *shutdown, double now);
