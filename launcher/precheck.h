/* The check before the start. It never loads a GPU that someone is using, and it stops a job only
 * if NCCL cannot work on GPUs that the user chose, or a limit that the user stated is missed. */
#pragma once

#include "launcher/job.h"

/* Refuses an --nccl-lib or --cudart-lib that is not there. */
int precheck_library_files(const struct check_config *config, struct error *err);
int precheck_run(struct job *job, struct error *err);
