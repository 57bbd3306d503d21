/* What `gpulaunch show` and --report say of how a job ran: its attempts, its time, its speed and
 * what holds it back. The nodes of a job share their usage, so that each has the same verdict. */
#pragma once

#include "launcher/job/state.h"

#define USAGE_KEY "usage"

/* Once the ranks have been started. */
void measured_begin_attempt(struct job *job, const struct plan *plan);
/* On every turn of the attempt's loop; with `is_last`, once after it. */
void measured_share(struct job *job, bool is_last);
/* Once job->cause is that of the attempt. */
void measured_end_attempt(struct job *job);
/* {"performance", "usage", "time"} at this moment. */
json_t *measured_now(const struct job *job, bool is_live);
/* As "cause" in the report. */
json_t *measured_cause(const struct cause *cause);
