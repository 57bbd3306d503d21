/* What a job tells the outside as it goes: its record, its lock and control socket, and the word
 * for which --detach waits. A launch that fails before it is queued or has GPUs leaves no record.
 */
#pragma once

#include "launcher/job/state.h"

void job_status_queued(struct job *job, const char *need);
void job_status_starting(const struct job *job);
/* On every turn of the loop while the ranks run. */
void job_status_step(const struct job *job, struct rank_watch *watch);
void job_status_ended(const struct job *job);
