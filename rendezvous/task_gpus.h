/* Chooses the launchers among the tasks of a Slurm step, so that each GPU gets one rank. No I/O. */
#pragma once

#include "base/json.h"

/* Each of `posts` is {"node", "task", "gpus", "allocated"}: equal items of "gpus" on one node are
 * the same GPU, and the last is that node's count, or 0. Gives {"launchers", "unused", "each"},
 * where "unused" counts the GPUs that no task sees. For each post, "each" has its "rank" among the
 * launchers, or null, and in "kept" the positions of the GPUs that it takes. The ranks follow the
 * nodes' order. A node without GPUs gets one launcher. */
json_t *task_gpus_divide(const json_t *posts);
