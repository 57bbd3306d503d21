/* Kills everything below a subreaper, and never an unrelated process.
 *
 * Only unreaped children and their process groups get signals. The pid of such a child cannot be
 * reused, and its group is in a session that one of our descendants made. Orphans become our
 * children, so repeating this reaches every process. When no child is left, all are gone. */
#pragma once

#include "base/proc.h"

/* Signals an unreaped child's whole process group. */
void signal_child_group(pid_t child, int signal);
/* False where the kernel has no subreapers, as in older releases of gVisor. */
bool is_subreaper(void);
bool has_children(void);
/* Blocks while it kills and reaps the job's children. False if some are left after `seconds`. */
bool kill_all_children(double seconds);
/* Adds a line for each process: what it is, its state, and why SIGKILL has not ended it. */
void describe_survivors(struct text *text, const struct pids *survivors);
