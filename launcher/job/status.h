/* Fills the view of a job (launcher/records/record.h) as the job goes on, and publishes it: in its
 * record, on its control socket, in the notice for --detach, and in --report. The nodes of a job
 * share their usage, so that each names the same bottleneck.
 *
 * A launch that fails before it is queued or has GPUs leaves a record only if it has a name. */
#pragma once

#include "launcher/job/state.h"

#define USAGE_KEY "usage"

/* Call it once the job has its GPUs. Fails if a rerun would have other numbers of nodes or ranks
 * than the job that it repeats. */
int job_status_check_rerun(const struct job *job, struct error *err);
void job_status_queued(struct job *job, const char *waits_for);
void job_status_starting(struct job *job);
/* Call it once the ranks have been started. */
void measured_begin_attempt(struct job *job, const struct plan *plan);
/* Call these three on every turn of the loop while the ranks run, and the last one once more after
 * that, with `is_last`. */
void job_status_running(struct job *job, const struct ranks *ranks);
void job_status_note_stall(struct job *job, const struct heartbeat *heartbeat);
void measured_share(struct job *job, bool is_last);
/* Call it once job->cause is that of the attempt. */
void measured_end_attempt(struct job *job);
/* Writes the record again, with what has been measured by now. */
void job_status_refresh(struct job *job);
/* With --hosts: take the news "view" and "end" of launcher/cluster/host_node.h. `end` may be NULL.
 */
void job_status_follow(struct job *job, const json_t *view);
void job_status_take_end(struct job *job, const json_t *end, bool is_leader);

/* Puts how it ended into job->record, from which the next ones take it. */
void job_status_conclude(struct job *job);
/* For a node of --hosts. */
void job_status_tell_end(const struct job *job);
/* If the report cannot be written, a job that has succeeded fails with lost output. */
void job_status_write_report(struct job *job);
/* One line, if the job ran for over a minute. */
void job_status_say_summary(const struct job *job);
void job_status_ended(struct job *job);
