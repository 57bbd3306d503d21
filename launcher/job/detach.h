/* --detach: the launcher runs in a session of its own, with its output in a file. What the shell
 * started shows that file, and passes on Ctrl-C, until the job has started, is queued, or fails. */
#pragma once

#include "base/common.h"
#include "launcher/process/subreaper.h"

/* As front_run. After a good start it prints the job's id, and gives 0. In the launcher, `to_shell`
 * becomes the pipe on which the shell's process waits. */
int detach_run(const struct supervision *supervision, const char *job_id, int *to_shell,
               struct error *err);
/* Lets the shell go on. */
void detach_release(int *to_shell);
