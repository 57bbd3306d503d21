/* The job's processes that hold a GPU and are not ranks: the trainers that the command of `exec`
 * starts, and those under a shared server. */
#pragma once

#include "launcher/watch/gpu_monitor.h"

struct gpu_holders {
    double next_scan;
    double command_ended_at; /* 0 while it runs */
    bool any;                /* whether an orphan held a GPU at the last scan */
    char *failure;           /* owned: of the first trainer in the background that failed */
    int exit_code;
};

enum holder_end { HOLDER_FINE, HOLDER_DOUBTFUL, HOLDER_FAILED };

/* Guesses whether a process that the command left in the background has failed by itself, or was
 * stopped on purpose. A doubtful end gets only a warning. */
enum holder_end gpu_holders_judge(const struct holder_notes *ended, int status, bool by_oom_killer,
                                  double since_command);
/* For exec, on every turn until the job is told to stop. `holders` must stay in place. */
void gpu_holders_step(struct gpu_holders *holders, struct gpu_monitor *monitor, bool command_runs);
/* At the end of the job: lists the servers left running, and the GPU holders under them. */
void gpu_holders_list_servers(void);
