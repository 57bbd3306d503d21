/* The third of the three processes of launcher/process/front.h, and what it shares with the others.
 *
 * Its work is plain sequential code, so that a diagnosis or a restart reads from top to bottom.
 * That code waits through supervisor_wait, which meanwhile reaps children, passes signals on, and
 * watches the front and the warden. It uses files only through base/blocking.h. */
#pragma once

#include "launcher/process/children.h"

#define EMERGENCY_KILL_SECONDS 30

struct supervision {
    int (*work)(void *, struct error *); /* runs in the supervisor; the exit code, or -1 */
    void *context;
    sigset_t stop_signals;
    double longest_shutdown; /* the most time that the ranks get after a stop signal */
    char *const *env;
    pid_t slurmstepd; /* may signal all our processes, and the ranks too; 0 outside Slurm */
};

/* The signals that the launcher acts on. One that was ignored at the start (nohup) is left out. */
sigset_t supervision_signals(const struct supervision *supervision);
bool supervision_stops_on(const struct supervision *supervision, int signal);
/* Makes this process a subreaper in a session of its own, woken when its parent dies. */
void subreaper_become(const char *name);
/* Kills and reaps everything of the job below this process. */
void subreaper_kill_all(void);

/* How the launcher has been told to stop. */
struct stop_requests {
    int first; /* the signal, or 0 */
    int latest;
    int count;
    int ctrl_cs;
    double began;    /* when the first came, by loop_now */
    bool from_slurm; /* Slurm has sent one to every process of the job */
};

int supervisor_main(const struct supervision *supervision, int commands, int warden_pipe);
/* Unless it is NULL, it is called after Ctrl-Z and when the job is continued. */
extern void (*supervisor_on_pause)(void);
/* The same, after each request to stop. */
extern void (*supervisor_on_stop)(void);
/* Gets each other signal that is meant for the ranks, such as SIGUSR1. If it is NULL, they are
 * dropped, as while the check holds ranks whose scripts have set no handlers yet. */
extern void (*supervisor_signal_ranks)(int signal);

/* Returns when something may have happened, and by `deadline` (of loop_now) at the latest. */
void supervisor_wait(double deadline);
/* Waits until `is_over` returns true, and returns false if it gives up: after `seconds`, or much
 * sooner once the launcher is told to stop. */
bool supervisor_wait_until(bool (*is_over)(void *), void *context, double seconds);
/* For a loop that a stop signal ends at once. Waits as supervisor_wait does, or returns false if
 * the deadline has passed or the launcher has been told to stop. */
bool supervisor_keep_waiting(double deadline);
/* Waits for all of `seconds`, unless a stop signal comes. */
void supervisor_pause(double seconds);
/* As if SIGTERM had come. */
void supervisor_request_stop(void);
const struct stop_requests *supervisor_stop_requests(void);
/* If the launcher has been told to stop, fails with that signal's exit code. After Ctrl-Z it
 * first waits, so that nothing new is started. */
int supervisor_check_stop(struct error *err);
/* Waits for the console. If some output is in no file, it gives up only after a stop signal. */
void supervisor_flush_output(void);
/* Kills the children of that scope and waits. Warns about those left after `seconds`. */
void supervisor_kill_children(enum scope scope, double seconds);
