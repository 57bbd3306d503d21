/* Sends the stop signal to each process of an attempt once, and at the right time:
 *
 *   - A process group that is saving something, or has such a process below it, is not signalled
 *     until that is done. Only its processes that handle the signal get it at once.
 *   - A failed rank's child that may be about to save gets a few seconds to begin.
 *   - A DataLoader worker gets it when its parent has exited, or its death would raise there.
 *   - The jobs of an interactive shell get it, and the shell gets SIGHUP when they are gone.
 *   - A filter such as tee never gets it. It exits at the end of its input.
 *
 * The ranks get the job's signal, and whatever they leave behind gets SIGTERM. */
#pragma once

#include "launcher/job/shutdown.h"
#include "launcher/watch/rank_watch.h"

/* Its owner sets the first three members. */
struct stop_signals {
    const struct shutdown *shutdown;
    const struct rank_watch *watch;
    struct cut_off *cut_off; /* gets each process that is signalled while it saves */

    struct saving saving;
    struct numbers addressed; /* the groups that need no further signal as a whole */
    bool said_saving;
    /* These are as of the last step. */
    struct job_snapshot *job;
    int signal;                 /* 0 before the first */
    const struct save *awaited; /* one that delays a signal, or NULL */
    struct numbers spared;      /* the groups of the orphans that may be about to save */
};

/* Call on every turn of the loop while the ranks are being stopped. */
void stop_signals_step(struct stop_signals *stop);
void stop_signals_free(struct stop_signals *stop);
