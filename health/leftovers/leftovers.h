/* Which processes dead jobs have left on the GPUs. A leftover holds a GPU by its own device files,
 * never by NVML's word alone, and either
 *
 *   - carries a gpulaunch job's mark, and that job's lock is free, and no tmux or screen that the
 * job started has passed the mark on; or
 *   - carries torchrun's variables, has no living launcher above it, and a local rank of its job is
 *     missing or the whole job is idle.
 *
 * Every doubt falls on the side of leaving it alone. */
#pragma once

#include "health/leftovers/process_table.h"

/* Sets each process's fate. Idleness shows only beside an earlier roster, taken `seconds` before;
 * with NULL for that, it returns whether a second look could change a fate. */
bool leftovers_classify(struct process_table *table, const struct inventory *inventory,
                        const struct process_table *before, double seconds);
