/* One of srun's further tasks on a node. It starts nothing, and ends with the node's first task,
 * since Slurm may be set to end a step soon after any of its tasks has. */
#pragma once

#include "launcher/config/config.h"

int idle_task_run(const struct config *config);
