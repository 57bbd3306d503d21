/* The check between nodes. Every node gets the same findings, and one node's requirements apply to
 * all, so all make the same decision.
 *
 * All nodes make the same calls: they choose interfaces, compare their facts, and run all-reduces.
 * Starting NCCL takes seconds, so at a launch a node's own all-reduce runs only if the one across
 * the nodes has not passed. In a cluster of one, nothing is checked. */
#pragma once

#include "launcher/check/local_check.h"
#include "launcher/cluster/network.h"

#define AUTO_MULTINODE __attribute__((cleanup(multinode_free)))

/* Its owner sets the first five members. */
struct multinode {
    struct local_check *local;
    struct strv *interfaces; /* keeps the variables that we chose, from round to round */
    /* Runs the node's own all-reduce if it is due, which may change `local`. It is NULL for
     * `gpulaunch check`. */
    int (*test_gpus)(void *context, struct error *err);
    void *context;
    struct error *err;

    struct findings findings;
    int nodes, node;           /* how many there are, and which this is */
    int gpus;                  /* that have passed this node's own all-reduce, or are due for it */
    bool has_changed;          /* since the first all-reduce across the nodes: another may pass */
    struct label nccl_version; /* as this node's part of an all-reduce has found it */
    json_t *demands;           /* this node's */
    json_t *facts;             /* of all nodes */
    int hosts;                 /* among which a fault is looked for; -1 if some node has no GPU */
    int exchanges, probes;     /* so far */
    bool through_torch;
    json_t *result;     /* of the all-reduce on all nodes; NULL if it could not run */
    double least_busbw; /* while a slow node is looked for */
    bool others_leave;  /* an elastic job, if the check fails */
};

/* Before an attempt, these two check by the rules of launcher/check/preflight.h. The ranks can
 * start between them. `summary` is replaced by the report's "cluster" object. */
int multinode_choose_interfaces(struct multinode *check);
int multinode_check_launch(struct multinode *check, json_t **summary);
void multinode_free(struct multinode *check);
/* For `gpulaunch check`: joins, checks and leaves. A failure to join is a finding too. */
void multinode_check_full(struct local_check *local, struct findings *findings);

/* The endpoint's reducers for those steps. */
json_t *multinode_reduce_facts(const json_t *posts);
json_t *multinode_reduce_probe(const json_t *posts);
