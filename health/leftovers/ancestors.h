/* Finds whether a rank's launcher is still alive, or another process has adopted the rank. The
 * parent need not be pid 1, since any subreaper adopts orphans. */
#pragma once

#include "health/leftovers/process_table.h"

/* The nearest ancestor that is a launcher, srun or mpirun by its name, and that does not itself
 * belong to the process's job; or NULL. */
const struct process *ancestor_launcher(const struct process_table *table,
                                        const struct process *process);
/* The tmux, screen or ssh master that a job started, and from which this process may merely have
 * inherited the job's mark; or NULL. */
const struct process *ancestor_server(const struct process_table *table,
                                      const struct process *process);
/* Why the process above its job might be a launcher by another name; NULL if it cannot be. */
const char *ancestor_may_be_launcher(const struct process_table *table,
                                     const struct process *process);
bool same_job(const struct process *a, const struct process *b);
