/* --detach: the launcher runs in a session of its own, with its output in a file. What the shell
 * started shows that file, and passes on Ctrl-C, until the job has started, is queued, or fails. */
#pragma once

#include "launcher/process/front.h"

/* As front_run. After a good start it prints the job's id, and gives 0. */
int detach_run(const struct config *config, supervised_work *work, struct error *err);
/* The id of this launch's job, the same in all of the launcher's processes. */
struct label detach_job_id(void);
/* For the supervisor: whether the shell is still waiting, and the word that lets it go on. */
bool detach_is_awaited(void);
void detach_release(void);
