/* The check before the start. Unless forced, it loads no GPU that someone is using. It stops a job
 * only if NCCL cannot work on GPUs that the user chose, or a limit that the user stated is missed.
 */
#pragma once

#include "launcher/check/multinode.h"
#include "launcher/job/state.h"

/* Starts the search for the libraries, to run beside the reading of the GPUs. */
void preflight_prepare(struct job *job);
/* What the check between nodes builds on. */
struct preflight_result {
    struct site site;
    json_t *libraries;
};

#define AUTO_PRECHECK __attribute__((cleanup(preflight_result_free)))
int preflight_run(struct job *job, struct preflight_result *result, struct error *err);
/* Also for a zeroed result, where no check was run. */
const struct site *preflight_site(const struct job *job, struct preflight_result *result);
void preflight_result_free(struct preflight_result *result);
