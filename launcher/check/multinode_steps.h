/* The steps of the check between nodes. All nodes make the same calls. Each step's posts are turned
 * into their answer by a reducer, on the endpoint. */
#pragma once

#include "health/checks/findings.h"
#include "health/probe/bisect.h"
#include "launcher/check/local_check.h"
#include "launcher/cluster/cluster.h"

/* One node's; and in the answer, those of all nodes together. */
struct node_facts {
    const char *host;
    json_t *versions; /* and NCCL settings, by name */
    int gpus;         /* that have passed the node's own check */
    bool torch, needs_torch;
    bool must_pass;     /* a failed all-reduce prevents the launch */
    bool must_be_right; /* wrong sums do */
    bool strict;        /* a warning does */
    bool needs_sums;    /* an all-reduce that could not be run does */
    bool thorough;      /* look for a slow node even without --min-busbw */
    double min_busbw;
    const char *faults; /* the ids of failed findings */
    /* Only in the answer. */
    json_t *gpu_counts;
    json_t *host_numbers; /* for each node, from 0; srun's tasks on one host are several nodes */
    int hosts;
    const char *differences;
    const char *lacking; /* the nodes without such GPUs */
};

struct multinode_check {
    struct cluster *cluster;
    const struct local_check *local;
    struct strv *interfaces; /* the variables that we chose */
    struct node_facts facts;
    json_t *answer; /* owns the facts */
    bool through_torch;
    int probes;
    bool wrong_sums;
    double least_busbw; /* while a slow node is looked for */
    int at_fault;       /* a host's number, or -1 */
    struct error *err;
};

/* multinode_compare.c. Adds this node's versions and GPUs to its facts, and exchanges them. */
int multinode_compare(struct multinode_check *check);
json_t *multinode_reduce_facts(const json_t *posts);
int multinode_host_of(const struct multinode_check *check, int node);

/* multinode_interfaces.c: the interfaces for NCCL and gloo. */
int multinode_choose_interfaces(struct multinode_check *check, struct findings *findings);
/* Makes NCCL use the rendezvous link's interface, unless one is set. Returns whether it did. */
bool multinode_use_link_interface(struct multinode_check *check);
json_t *multinode_reduce_addresses(const json_t *posts);
json_t *multinode_reduce_reach(const json_t *posts);

/* multinode_probe.c: one all-reduce on the GPUs of some hosts. */
struct probe_result multinode_probe(struct multinode_check *check, struct node_set hosts);
json_t *multinode_reduce_offers(const json_t *posts);
json_t *multinode_reduce_probe(const json_t *posts);
