/* Turns what was read of a node into findings. Nothing here reads or starts anything. */
#pragma once

#include "health/checks/findings.h"
#include "health/probe/diagnosis.h"

#define FABRIC_FIX "sudo systemctl restart nvidia-fabricmanager  # its version must be the driver's"
#define LOST_FIX "sudo dmesg | grep -i xid  # then reboot the node"

/* Each document is a helper's answer; if the helper failed, it holds only "problem". */
struct facts {
    char *const *env;
    const struct inventory *inventory;
    const struct gpu_set *gpus; /* those under test */
    bool whole_node;            /* nothing narrows them down */
    bool forced;                /* busy ones are probed too */
    int expected_gpus;          /* 0 if not stated */
    const struct nccl_settings *settings;
    const struct strv *interfaces;
    const char *predicted_interface;   /* by NCCL's rules; NULL for none */
    const struct libraries *libraries; /* find_libraries.py */
    const json_t *torch;               /* torch_facts.py */
    const json_t *software;            /* software_helper.c */
    const json_t *host;                /* host_helper.c */
    const json_t *name;
};

void check_driver(struct findings *findings, const struct facts *facts);
void check_gpus(struct findings *findings, const struct facts *facts);
/* `ranks` holds the results of a probe on `gpus`, with readings taken under load. */
void check_gpus_under_load(struct findings *findings, const struct gpu_set *gpus,
                           const json_t *ranks);
/* Adds two lines for each fault that the driver reports of its memory or its fabric. */
void check_describe_faults(struct text *text, const struct gpu *gpu);
void check_software(struct findings *findings, const struct facts *facts);
/* Whether the answer of find_libraries.py is of a torch that cannot use a GPU. */
bool check_torch_lacks_cuda(const struct libraries *libraries);
void check_host(struct findings *findings, const struct facts *facts);
void check_settings(struct findings *findings, const struct facts *facts);

/* judge_links.c. `ranks` is as above. */
void check_nvlinks(struct findings *findings, const struct facts *facts);
void check_pcie(struct findings *findings, const struct gpu_set *gpus, const json_t *ranks);
/* The bus bandwidth at 256 MiB that these GPUs' links give at the least; 0 if unknown. */
double check_typical_busbw(const struct gpu_set *gpus, const json_t *ranks, const char **link);

/* `verdict` is the first probe's, on `gpus`. Further probes narrow down what is wrong. */
void check_allreduce(struct findings *findings, struct diagnosis *diagnosis,
                     const struct gpu_set *gpus, const struct probe_result *verdict, double floor);
void check_deep(struct findings *findings, struct diagnosis *diagnosis, const struct gpu_set *gpus);

/* The helpers that read what the inventory and the probe do not. */
int software_helper_main(void);
int host_helper_main(void);
int name_helper_main(void);
