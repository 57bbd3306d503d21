/* The all-reduce on this node, with the libraries that the ranks' torch will load. The check before
 * a launch and `gpulaunch check` both use it, and the check between nodes builds on it. */
#pragma once

#include "health/checks/rdma_ports.h"
#include "health/probe/diagnosis.h"
#include "launcher/check/probe_run.h"
#include "launcher/process/helper.h"
#include "launcher/ranks/hold.h"

struct local_check {
    const struct config *config;
    const struct check_config *options; /* that part of it */
    const struct inventory *inventory;
    const char *python; /* whose NCCL is tested; NULL for the system's */
    bool is_alone;      /* the job or the check has one node */
    bool is_whole;      /* the user has not chosen among its GPUs */
    struct strv env;    /* as the ranks would have it */
    /* For that environment. The files are read once for an attempt. */
    struct nccl_settings settings;
    struct libraries libraries;
    struct rdma_ports *ports; /* NULL unless they have been read */
    struct probe_plan plan;
    json_t *summary; /* the reports' "allreduce" object; NULL unless it has passed */

    /* Only before a launch. */
    const struct allocation *allocation;
    struct question *library_search; /* the job's, which may be open already */
    bool is_due;                     /* its all-reduce can run, and has not yet */
    double began;                    /* when the GPUs were read, by loop_now */
    struct error *err;               /* where preflight.c puts its verdict */
    int outcome;                     /* -1 once that is a failure */
    json_t *bad_nodes;               /* the job's list */
    bool probe_failed;               /* the all-reduce ran, and did not pass */
    const struct gpu *failed_on;     /* the one GPU that a failed all-reduce names, or NULL */
};

/* The option that makes a warning fatal, or NULL. `untested`: the warning is that the all-reduce
 * was not run, or not on all GPUs. */
const char *fatal_option(const struct check_config *config, bool untested);

/* Frees what `check` had, which may be zeroed. It must stay in place. */
void local_check_open(struct local_check *check, const struct config *config,
                      const struct inventory *inventory, const char *python);
/* Its environment becomes `env` with `changes`, as env_merge takes them. Reads NCCL's settings. */
void local_check_set_env(struct local_check *check, char *const *env, const struct strv *changes);
/* Adds it to the plan, unless NCCL cannot run on it or someone uses it. Returns whether it did. */
bool local_check_add_gpu(struct local_check *check, const struct gpu *gpu);
/* Where our own probe has not passed, tries through PyTorch. If that passes, the result is a pass
 * that keeps our probe's `failure`, and the plan goes through PyTorch from then on. */
void local_check_ask_torch(struct local_check *check, struct probe_result *result);
/* Its Python, if that has a torch with NCCL; or NULL. */
const char *local_check_torch(const struct local_check *check);
/* Takes ownership of the answer of find_libraries.py, which may be NULL. Options win over it. */
void local_check_set_libraries(struct local_check *check, json_t *answer);

/* Runs the probe, and again if something has disturbed it. */
struct probe_result allreduce_run(const struct probe_plan *plan);
/* The same, but returns PROBE_INTERRUPTED if another job has started on one of the GPUs. */
struct probe_result allreduce_run_again(const struct probe_plan *plan);
/* Adds the cause and the next step to the text of a known error. */
void allreduce_add_advice(const struct probe_plan *plan, struct probe_result *result);
/* Looks again: someone may have started work on one of the plan's GPUs since it was made. If one is
 * in use, it first ends the held ranks, since an import may have taken it. */
bool allreduce_gpus_taken(const struct probe_plan *plan);
/* For further probes like the plan's, which all end within ten timeouts of `began`. */
struct diagnosis allreduce_diagnosis(const struct probe_plan *plan, const struct strv *interfaces,
                                     double began);
