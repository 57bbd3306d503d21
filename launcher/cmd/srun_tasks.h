/* Where srun has started several tasks on a node: which of them start ranks, and what the rest do.
 *
 * Tasks may have GPUs of their own, or share some, and Slurm's variables do not say which: under a
 * device cgroup, every task has the same numbers. So the tasks compare the UUIDs that they see. */
#pragma once

#include "launcher/config/config.h"

/* Meets all tasks of the step, and gives each GPU to the first task that sees it. Changes this
 * task's role, place and CUDA_VISIBLE_DEVICES. Gives 0, an exit code, or -1. */
int srun_tasks_divide(struct config *config, struct error *err);
/* For a task that starts ranks. The node's idle tasks wait until this descriptor is closed. */
int srun_task_announce(const struct config *config);
/* For a task that starts nothing; `have_met` is whether it was divided. Gives its exit code. */
int srun_task_wait(const struct config *config, bool have_met);
