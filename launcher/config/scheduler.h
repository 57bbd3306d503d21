/* Decides whether Slurm places the job's nodes, and says so if the job is not what was allocated.
 */
#pragma once

#include "launcher/config/option_values.h"

/* The defaults of the rendezvous options. */
struct placement {
    int nodes;
    bool has_nnodes; /* --nnodes only repeats Slurm's count, so `nodes` stands */
    int node_rank;   /* -1 for the backend's own default */
    const char *host;
    int port;           /* 0 for the backend's own default */
    const char *run_id; /* NULL for none */

    bool ignores_slurm; /* --scheduler none */
    bool wrapped;       /* srun's task is another program, which may start several jobs */
    const char *option; /* the first that kept --scheduler auto from using Slurm, or NULL */
};

/* Also fills in the Slurm members of config->meeting. */
struct placement scheduler_place(struct config *config, struct reader *reader);
/* Call once config->meeting is complete. */
void scheduler_warn(const struct config *config, const struct placement *placement,
                    const struct reader *reader);
