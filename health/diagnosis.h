/* Finds the part at fault by probing subsets of the GPUs, and a workaround by trying them. It only
 * plans probes: its caller runs them. */
#pragma once

#include "base/strv.h"
#include "health/probe.h"

struct diagnosis {
    struct probe_plan plan; /* what every probe starts from */
    struct probe_verdict (*run)(const struct probe_plan *plan);
    double (*now)(void);
    double deadline;               /* for all of it */
    const struct strv *interfaces; /* those that NCCL could use */

    double slowest_pass;  /* seconds for each GPU, from which later probes learn their deadline */
    bool reproduced;      /* some probe has failed again without a workaround */
    double healthy_busbw; /* the best that any subset gave */
};

/* `variables` is "NAME=VALUE ...". With no time left, or a GPU taken meanwhile, the verdict is
 * PROBE_INTERRUPTED. */
struct probe_verdict diagnosis_probe(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                     const char *variables, enum probe_depth depth);
/* The GPU, the pair, or else all of `gpus`, which together fail or stay under `least_busbw`.
 * Adds a line that says which. */
struct gpu_set diagnosis_narrow(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                double least_busbw, struct text *story);
/* The variables with which the all-reduce really passed on all of `gpus`, or NULL. Adds the advice.
 */
char *diagnosis_find_workaround(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                const struct probe_verdict *failed, struct text *fix);
