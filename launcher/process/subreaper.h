/* What the launcher's three processes (launcher/process/front.h) have in common. */
#pragma once

#include "base/common.h"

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
