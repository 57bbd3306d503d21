/* What NVML says of the job's GPUs while the ranks run: Xid events, and who takes memory where. */
#pragma once

#include "base/proc.h"
#include "launcher/helper.h"
#include "launcher/watch.h"

struct gpu_monitor {
    struct helper helper;
    const struct allocation *allocation;
    struct strv xids; /* a line for each kind of event on each GPU */
    json_t *jobs;     /* for each GPU, what NVML last listed */
    bool warned;
};

/* A monitor that cannot start, or dies, costs only its warnings. */
void gpu_monitor_start(struct gpu_monitor *monitor, const struct allocation *allocation,
                       char *const *env);
void gpu_monitor_step(struct gpu_monitor *monitor, struct watch_state *watch);
/* The pids that NVML last listed on the GPUs. */
struct pids gpu_monitor_pids(const struct gpu_monitor *monitor);
/* Takes a zeroed monitor. */
void gpu_monitor_close(struct gpu_monitor *monitor);
