/* Finds out why an all-reduce fails: which GPU or node is at fault, by probing subsets, and which
 * change of NCCL's settings makes it pass, by trying them. It only plans probes, and its caller
 * runs them, so unit tests reach every search. */
#pragma once

#include "health/advice_rules.h"
#include "health/probe/probe.h"

/* A healthy first all-reduce takes a few seconds once NCCL has started, and this is far more. */
#define FIRST_ALLREDUCE_TIMEOUT 20

struct diagnosis {
    struct probe_plan plan; /* what every probe starts from */
    struct probe_result (*run)(const struct probe_plan *plan);
    double (*now)(void);
    double deadline;               /* for all of it */
    const struct strv *interfaces; /* those that NCCL could use */
    const char *fixed_setting; /* one that an option sets, so that it cannot be left out; or NULL */
    bool direct_p2p;           /* it is known that neither ACS nor an IOMMU is in the way */
    bool files_last;           /* prefer a fix that needs no change to an nccl.conf */
    double setup; /* seconds before a probe's first all-reduce; used if that has its own limit */

    double slowest_pass;  /* seconds for each GPU, used to shorten later probes' timeouts */
    bool reproduced;      /* some probe has failed again without a workaround */
    double healthy_busbw; /* the best of any subset */
};

/* `variables` is "NAME=VALUE ...", where a NAME alone leaves that setting out. With no time left,
 * or a GPU taken meanwhile, the status is PROBE_INTERRUPTED. */
struct probe_result diagnosis_probe(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                    const char *variables, enum probe_depth depth);
/* The GPU, the pair, or else all of `gpus`, which together fail or stay under `least_busbw`.
 * Adds a line that says which. */
struct gpu_set diagnosis_narrow(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                double least_busbw, struct text *report);

/* The variables, as diagnosis_probe takes them, with which the all-reduce really passed on all of
 * the plan's GPUs; or NULL. Adds the advice. */
char *workaround_find(struct diagnosis *diagnosis, const struct probe_result *failed,
                      struct text *fix);
/* The same for a probe that has just hung in its first all-reduce, while a job waits. This ends
 * within 90 s of that all-reduce's start, unless NCCL itself takes most of that to start. */
char *workaround_find_quickly(struct diagnosis *diagnosis, const struct probe_result *hung,
                              struct text *fix);

/* The facts of this machine and of the plan, for health/advice_rules.h. */
struct strv probe_facts(const struct probe_plan *plan);
/* Empty if the text is not known, or may be a result of another rank's failure. */
struct advice probe_advice(const struct probe_plan *plan, const char *failure);

/* The nodes from `first` to before `end`, without `except`, which may be -1. */
struct node_set {
    int first;
    int end;
    int except;
};

static inline bool node_set_has(struct node_set set, int node)
{
    return node >= set.first && node < set.end && node != set.except;
}

/* Given that all `nodes` together fail, returns the one without which the rest pass, or -1. Every
 * set that it tests has two nodes or more. */
int narrow_nodes(int nodes, bool (*is_bad)(void *context, struct node_set set), void *context);
