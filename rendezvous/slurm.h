/* Reads the job's layout from srun's variables. No I/O. */
#pragma once

#include "base/strv.h"
#include "base/text.h"

enum slurm_role {
    SLURM_NONE = 0,  /* no step, or an interactive one */
    SLURM_WRAPPED,   /* started by one of srun's tasks, which may run many separate jobs */
    SLURM_LAUNCHER,  /* a task that starts ranks */
    SLURM_IDLE_TASK, /* a further task on a node whose GPUs the first task takes */
};

/* Another job on the node may have the first. */
#define SLURM_PORT_CHOICES 4

struct slurm_step {
    enum slurm_role role;
    struct label id;
    int launchers;
    int rank;
    char host[256];
    int port;
    bool crowded; /* it shares the node's CPUs with idle tasks */
};

int slurm_read(struct slurm_step *step, char *const *env, pid_t pid, struct error *err);

/* Whether this process is one of srun's own tasks. */
bool slurm_is_task(enum slurm_role role);

/* Expands a list of nodes, such as "gpu[01-03,07],rack[1-2]n[1-4]", since containers have no
 * scontrol. Fails on a list that is malformed, empty, or longer than `most`. */
bool hostlist_expand(const char *list, size_t most, struct strv *names);
