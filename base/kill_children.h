/* Ending what a subreaper holds, without ever touching a stranger.
 *
 * Only unreaped children are signalled, and the groups that they are in. Such a pid cannot be
 * recycled, and such a group lies in a session that one of our descendants made. Orphans become
 * children, so repeating this reaches everything; having no child left is the proof. */
#pragma once

#include "base/proc.h"

/* Signals an unreaped child's whole process group. */
void signal_child_group(pid_t child, int signal);
/* False where the kernel has no subreapers, as in older releases of gVisor. */
bool is_subreaper(void);
bool has_children(void);
/* Kills and reaps until no child of the job is left. False if some outlast `seconds`. Blocks
 * meanwhile. */
bool kill_all_children(double seconds);
/* Adds a line for each: who it is, its state, and why that defies SIGKILL. */
void describe_survivors(struct text *text, const struct pids *survivors);
