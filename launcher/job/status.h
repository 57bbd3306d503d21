/* What others see of a job: its record, its control socket, the start notice for --detach, and
 * --report. A launch that fails before it is queued or has GPUs leaves no record. */
#pragma once

#include "launcher/job/state.h"

void job_status_queued(struct job *job, const char *waits_for);
void job_status_starting(struct job *job);
/* On every turn of the loop while the ranks run. */
void job_status_running(struct job *job, const struct ranks *ranks);
/* Writes the record again, with what has been measured by now. */
void job_status_refresh(struct job *job);
/* The object of `show --json`, at this moment. */
json_t *job_status_show(struct job *job);
/* Puts how it ended into job->record, from which the next three take it. */
void job_status_conclude(struct job *job);
void job_status_write_report(const struct job *job);
/* One line, if the job ran for over a minute. */
void job_status_say_summary(const struct job *job);
void job_status_ended(struct job *job);
