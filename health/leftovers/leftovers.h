/* Which processes dead jobs have left on the GPUs. A leftover holds a GPU by its own device files,
 * not only by NVML's list, and either
 *
 *   - carries a gpulaunch job's mark, and that job's lock is free, and no tmux or screen that the
 *     job started has passed the mark on; or
 *   - carries torchrun's variables, has no living launcher above it, and a local rank of its job is
 *     missing or the whole job is idle.
 *
 * If in doubt, a process is not a leftover. */
#pragma once

#include "health/leftovers/process_table.h"

/* Sets each process's `kind`. Idleness needs `before`, a table read `seconds` earlier. If that is
 * NULL, returns whether a second table could change the result. */
bool leftovers_classify(struct process_table *table, const struct inventory *inventory,
                        const struct process_table *before, double seconds);
