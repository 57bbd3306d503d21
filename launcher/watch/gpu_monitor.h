/* What NVML says of the job's GPUs while the ranks run: Xid events, how busy each is, and
 * who takes memory where. It also keeps the errors of the GPUs' links and of the network ports. */
#pragma once

#include "launcher/process/helper.h"
#include "launcher/ranks/ranks.h"

/* One of the job's GPUs. A number that could not be read is -1. */
struct watched_gpu {
    const struct gpu *gpu;
    double read_at; /* by clock_now; 0 for never */
    int64_t load, memory_used, memory_total, slowdown;
    struct gpu_processes listed; /* by NVML's last answer */
    const char *finding;         /* that of an Xid which shows it to be faulty, or NULL */
};

/* Its owner sets the first three members. */
struct gpu_monitor {
    const struct plan *plan;
    struct ranks *ranks;
    char *const *env;

    struct watched_gpu *items; /* one for each GPU that the job uses */
    size_t count;
    /* The GPUs that CUDA_VISIBLE_DEVICES hides. It is emptied after a warning about one. */
    struct gpu_set others;
    struct text xids;    /* a line for each kind of event on each GPU; each begins with a newline */
    bool has_gpu_fault;  /* an Xid that a script cannot cause */
    json_t *link_errors; /* for each counter, how much it has "grown", and "at" what time */

    struct helper helper;
    double started_at;
};

/* If the monitor cannot start, the job only loses its warnings. */
void gpu_monitor_start(struct gpu_monitor *monitor, const struct inventory *inventory);
void gpu_monitor_step(struct gpu_monitor *monitor);
/* Starts it again if it was killed. Call only while the job runs. */
void gpu_monitor_restart_if_killed(struct gpu_monitor *monitor);
/* Warns if the process uses a GPU outside the job's. In a container NVML cannot show that. */
void gpu_monitor_review_mappings(struct gpu_monitor *monitor, const struct proc *holder);
/* The job's GPU on which NVML last listed most of this pid's memory, or NULL. */
const struct watched_gpu *gpu_monitor_find(const struct gpu_monitor *monitor, pid_t pid);
/* A line for each error counter that has grown. Each begins with a newline. */
char *gpu_monitor_link_errors(const struct gpu_monitor *monitor);
/* Takes a zeroed monitor. */
void gpu_monitor_close(struct gpu_monitor *monitor);
