/* Turns what was read of a node into findings. Nothing here starts anything, or waits. */
#pragma once

#include "health/checks/findings.h"
#include "health/checks/rdma_ports.h"
#include "health/probe/diagnosis.h"

#define FABRIC_FIX "sudo systemctl restart nvidia-fabricmanager  # its version must be the driver's"
#define SEE_XIDS "sudo dmesg | grep -i xid"
#define LOST_FIX SEE_XIDS "  # then reboot the node"

/* The helpers' answers. If a helper failed, only its `problem` is set. An unknown text is "", and
 * an unknown number is -1. */

struct torch_facts { /* torch_facts.py */
    const char *problem;
    const char *error; /* of `import torch` */
    const char *architectures;
    bool nccl;
};

struct software_facts {
    const char *problem;
    struct library_facts {
        const char *path, *problem;
        bool is_named; /* if not, we searched for it */
    } cudart, nccl;
    const char *nccl_version;
    int cudart_version, driver_cuda_version;
    const char *interface, *bootstrap_problem;
    struct strv names_in_library; /* the unknown NCCL_* names that the library contains */
};

struct host_facts {
    const char *problem;
    struct strv machine;           /* those of machine_facts.h */
    int64_t memlock, files, stack; /* a limit of -1 is unlimited */
    bool has_devices;              /* there is a /dev/nvidiactl */
    struct pci_bus {
        bool found, acs_read;
        const char *iommu;
        struct strv acs_bridges; /* those that redirect traffic */
    } *buses;                    /* one for each GPU under test */
    size_t bus_count;
};

struct facts {
    char *const *env;
    const struct inventory *inventory;
    const struct gpu_set *gpus; /* those under test */
    bool whole_node;            /* neither --gpus nor CUDA_VISIBLE_DEVICES is set */
    bool is_alone;              /* no other node is checked with it */
    bool forced;                /* busy ones are probed too */
    int expected_gpus;          /* 0 if not stated */
    const struct nccl_settings *settings;
    struct rdma_ports *ports; /* NULL if they could not be read */
    struct strv interfaces;
    const char *predicted_interface; /* by NCCL's rules; NULL for none */
    struct label address;            /* to which this host's name resolves, or "" */
    const char *why_no_address;
    const struct libraries *libraries; /* find_libraries.py */
    struct torch_facts torch;          /* read only if `libraries` has a torch */
    struct software_facts software;
    struct host_facts host;
};

/* Reads the last three members from an object that has each helper's answer under its name. */
extern const struct field facts_fields[];

/* "12.4" for 12040. */
struct label show_cuda_version(int version);

void check_driver(struct findings *findings, const struct facts *facts);
void check_gpus(struct findings *findings, const struct facts *facts);
/* `reasons` are NVML's, of the idle GPU or under load. */
void check_slowdown(struct findings *findings, const struct gpu *gpu, int64_t reasons);
/* Adds two lines for each fault that the driver reports of its memory or its fabric. Returns the id
 * of a finding by which the card itself fails, or NULL. */
const char *check_describe_faults(struct text *text, const struct gpu *gpu);
void check_software(struct findings *findings, const struct facts *facts);
/* Whether find_libraries.py found a torch that was built without CUDA. */
bool check_torch_lacks_cuda(const struct libraries *libraries);
void check_host(struct findings *findings, const struct facts *facts);
void check_settings(struct findings *findings, const struct facts *facts);

/* The bus bandwidth below which a probe that passed on `gpus` is too slow. It is 0 for one GPU, a
 * small buffer, or links that were not read (INVENTORY_ALL reads them). Otherwise `why` gets "below
 * the 270 GB/s or more that such NVLink links give". */
double check_least_busbw(const struct gpu_set *gpus, const struct probe_result *result,
                         struct text *why);
/* How many of its NVLinks are known to lead to a switch, or to one of `peers`. */
int check_links_between(const struct gpu *gpu, const struct gpu_set *peers);
/* `result` is the first probe's. Further probes confirm it, and narrow down what is wrong. */
void check_allreduce(struct findings *findings, struct diagnosis *diagnosis,
                     struct probe_result *result, double floor);
void check_deep(struct findings *findings, struct diagnosis *diagnosis,
                const struct rdma_ports *ports);

/* The helpers that read what the inventory and the probe do not. The first is sent
 * {"cudart": FILE, "nccl": FILE, "names": [...]}, and the second {"buses": [BUS_ID...]}. */
int software_helper_main(void);
int host_helper_main(void);
