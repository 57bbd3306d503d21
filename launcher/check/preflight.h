/* The check before the start. Unless forced, it loads no GPU that someone is using. It stops a job
 * only if NCCL cannot work on GPUs that the user chose, or a limit that the user stated is missed.
 */
#pragma once

#include "launcher/check/multinode.h"
#include "launcher/job/state.h"

/* Starts the search for the libraries, to run beside the reading of the GPUs. */
void precheck_prepare(struct job *job);
/* What the check between nodes builds on. */
struct precheck_result {
    struct site site;
    json_t *libraries;
};

#define AUTO_PRECHECK __attribute__((cleanup(precheck_result_free)))
int precheck_run(struct job *job, struct precheck_result *result, struct error *err);
/* Also for a zeroed result, where no check was run. */
const struct site *precheck_site(const struct job *job, struct precheck_result *result);
void precheck_result_free(struct precheck_result *result);
