/* The check between nodes, after each node's own. Every node gets the same findings. */
#pragma once

#include "health/checks/findings.h"
#include "health/probe/narrow_nodes.h"
#include "health/probe/probe.h"
#include "launcher/cluster/cluster.h"

/* What this node's own check has left. */
struct site {
    struct probe_plan plan; /* with no GPUs unless its all-reduce has passed */
    char *const *env;
    const char *driver;
    const json_t *allreduce; /* probe_summary's */
    const char *python;      /* if it has a torch with NCCL */
    bool must_pass;          /* a failed all-reduce is to keep the job from starting */
    bool strict;             /* so is a warning */
    bool needs_sums;         /* and so is an all-reduce that could not be run */
    bool thorough;           /* look for a slow node even without --min-busbw */
    const char *faults;      /* the ids of its own failed findings; NULL before a launch */
};

/* The demands of any one node hold for all, so that all decide alike. */
struct cluster_result {
    bool must_pass;
    bool strict;
    bool needs_sums;
    int at_fault; /* a node rank, or -1 */
};

/* Fills in the cluster findings and findings->cluster, and sets cluster->variables. Fails only
 * if the round is stopped meanwhile. */
int cluster_check(struct cluster *cluster, const struct site *site, struct findings *findings,
                  struct cluster_result *result, struct error *err);

/* For the command `check`: joins, checks and parts. A failure to meet is a finding too. */
void cluster_diagnose(struct cluster *cluster, const struct site *site, struct findings *findings);

/* cluster_facts.c: what the nodes have, and where they differ. */
json_t *cluster_facts(const struct cluster *cluster, const struct site *site);
json_t *cluster_judge_facts(const json_t *posts);

/* cluster_network.c: the interfaces for NCCL and gloo. */
int cluster_choose_interfaces(struct cluster *cluster, char *const *env, struct findings *findings,
                              struct error *err);
/* Has NCCL use the interface of this node's link, unless the user chose. Says whether that is new.
 */
bool cluster_follow_link(struct cluster *cluster, char *const *env);
json_t *cluster_judge_doors(const json_t *posts);
json_t *cluster_judge_reach(const json_t *posts);

/* cluster_probe.c: one all-reduce on the GPUs of some nodes. All nodes make the same calls. */
struct multinode_probe {
    struct cluster *cluster;
    const struct site *site;
    const json_t *facts; /* the answer */
    bool through_torch;
    int probes;
    struct error *err;
};
struct probe_result cluster_probe(struct multinode_probe *multinode_probe, struct node_set nodes);
json_t *cluster_judge_offers(const json_t *posts);
json_t *cluster_judge_probe(const json_t *posts);
