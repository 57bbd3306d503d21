/* When the ranks are told to stop, killed, or given up on. Pure: it is shown what is alive, and
 * answers with what to do.
 *
 *     RUNNING -> LINGERING -> STOPPING -> KILLING -> DONE      (any may be skipped)
 *
 * Every phase but the first has a deadline, which a command's own trainers put off, and
 * within a limit so does data that is being written. */
#pragma once

#include <stdbool.h>

enum phase { PHASE_RUNNING, PHASE_LINGERING, PHASE_STOPPING, PHASE_KILLING, PHASE_DONE };

/* Why the attempt ended. */
enum ending { ENDING_SUCCESS, ENDING_FAILURE, ENDING_SIGNAL };

enum action {
    ACTION_STOP_RANKS = 1 << 0, /* with lifecycle.signal */
    ACTION_STOP_ORPHANS = 1 << 1,
    ACTION_KILL_GPU_HOLDERS = 1 << 2,
    ACTION_KILL = 1 << 3,
    ACTION_ABANDON = 1 << 4,
    ACTION_SAY_LINGERING = 1 << 5,
    ACTION_SAY_LINGER_OVER = 1 << 6,
    ACTION_SAY_WAITING = 1 << 7,
    ACTION_SAY_KILLING = 1 << 8,
    ACTION_SAY_WRITING = 1 << 9,
    ACTION_STOP_DESCENDANTS = 1 << 10, /* the strays that stopped ranks have left */
};

struct observation {
    double now;
    int ranks;            /* still running */
    int rank_descendants; /* see struct census */
    int orphans;
    bool runnable;           /* a stray is, so it may have output to pass on */
    bool writing, computing; /* see struct activity */
    bool training;           /* a stray holds a GPU; only looked at with `adopts` */
    bool elsewhere;          /* other nodes' ranks run, and may need this node's store */
    bool anything;           /* any child at all, helpers too */
    bool failed;             /* a rank failed, or the job was condemned */
    int signal;              /* the latest by which the launcher was told to stop, or 0 */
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
    bool told_of_writing;
    double began;   /* this phase */
    double latest;  /* that the deadline can be put off to */
    double busy_at; /* when the strays of a success last did anything */
    bool orphans_told;
    double deadline;
    double next_notice;
};

/* Returns a set of actions. */
unsigned shutdown_step(struct shutdown *shutdown, const struct observation *seen);
/* When to look again if nothing happens. */
double shutdown_wake(const struct shutdown *shutdown, double now);
