/* What `gpulaunch clean` says of processes, and of memory that it cannot free. */
#pragma once

#include "launcher/cmd/gpu_usage.h"

/* Adds its user, age, GPUs and command, and why it has its fate. */
void cleanup_describe_process(struct text *text, const struct process *process);
/* Adds what only someone else can look into on this GPU, with the command for them: other users'
 * processes, and memory that is held from outside the container or by nothing. */
void cleanup_advise_others(struct text *text, const struct gpu_usage *usage, const struct gpu *gpu);
