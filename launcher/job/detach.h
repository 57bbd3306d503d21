/* --detach: the launcher runs in a session of its own, with its output in a file. The process that
 * the shell started shows that file, and passes on Ctrl-C, until the job has started, is queued, or
 * fails. */
#pragma once

#include "launcher/console/console.h"
#include "launcher/process/supervisor.h"

/* The output goes beside the job's record, or else, now or later, to the first folder with space.
 */
const struct log_file *detach_create_log(char *const *env, const char *job_id);
/* As front_run. After a good start it prints the job's id, and returns 0. In the launcher,
 * `to_shell` becomes the pipe on which that process waits for one byte. */
int detach_run(const struct supervision *supervision, const char *job_id, int *to_shell,
               struct error *err);
/* Whether the end of some job would end this process: no server such as tmux is between them. */
bool is_inside_a_job(void);
