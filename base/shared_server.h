/* tmux, screen and ssh's connection masters. A job may happen to start one, but the user's other
 * work then runs through it, so neither it nor anything that came from it is part of the job. */
#pragma once

#include "base/proc.h"

bool is_shared_server(const struct proc *proc);
/* The tmux or screen server that has set these variables, or 0. */
pid_t shared_server_named_in(char *const *env);

/* A session that this process has started is always the job's. */
void job_note_session(pid_t session);
void job_forget_session(pid_t session);
/* Our children that belong to the job. The others are added to `spared`, unless it is NULL. */
struct pids job_children(struct pids *spared);
/* Our descendants that belong to the job, parents first. */
struct procs job_descendants(void);
/* Whether the two calls above found a process in this group that is not the job's. */
bool job_group_is_shared(pid_t group);
