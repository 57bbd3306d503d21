/* Finds the change of NCCL's settings with which a failed all-reduce passes, by trying them. */
#pragma once

#include "health/probe/diagnosis.h"

/* A healthy first all-reduce takes a few seconds once NCCL has started, and this is far more. */
#define FIRST_ALLREDUCE_TIMEOUT 20

/* The variables, as diagnosis_probe takes them, with which the all-reduce really passed on all of
 * `gpus`; or NULL. Adds the advice. */
char *workaround_find(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                      const struct probe_result *failed, struct text *fix);
/* The same for a probe that has just hung in its first all-reduce, while a job waits. This ends
 * within 90 s of that all-reduce's start, unless NCCL itself takes most of that to start. */
char *workaround_find_quickly(struct diagnosis *diagnosis, const struct probe_result *hung,
                              struct text *fix);
