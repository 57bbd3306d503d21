/* The node's GPUs at one moment, as NVML shows them. A number that could not be read is -1. */
#pragma once

#include "base/json.h"
#include "base/text.h"

#define AUTO_INVENTORY __attribute__((cleanup(inventory_free)))

#define LEAST_CONTEXT (200LL << 20) /* no CUDA context takes less memory */

enum driver_state { DRIVER_ABSENT, DRIVER_BROKEN, DRIVER_READY };

struct gpu {
    int index;       /* nvidia-smi's; a MIG slice has its card's */
    int pci_ordinal; /* CUDA's under CUDA_DEVICE_ORDER=PCI_BUS_ID; -1 if CUDA does not count it */
    int default_ordinal; /* CUDA's without that variable */
    const char *uuid;
    const char *name;
    const char *bus_id;
    const char *fault; /* "" or NVML's words on why it cannot be used */
    bool mig_enabled;
    bool is_slice;
    int64_t memory_total;
    int64_t memory_used;
    /* Of {"pid", "bytes"}. In a container such a pid may be the host's: never signal it. */
    const json_t *processes;
    const json_t *readings; /* the whole record */
};

struct inventory {
    enum driver_state driver;
    const char *problem; /* why the driver is absent or broken */
    struct gpu *gpus;    /* each card, followed by its slices */
    size_t count;
    json_t *document; /* owns the strings */
};

/* Some of an inventory's GPUs, in the order of the local ranks. */
struct gpu_set {
    const struct gpu **gpus;
    size_t count;
};

#define AUTO_GPU_SET __attribute__((cleanup(gpu_set_free)))

/* Takes the document over. */
void inventory_from_json(struct inventory *inventory, json_t *document);
void inventory_set_broken(struct inventory *inventory, const char *problem);
const struct gpu *inventory_find(const struct inventory *inventory, const char *uuid);
/* Adds a line for each GPU, as `nvidia-smi -L` does. */
void inventory_describe(struct text *text, const struct inventory *inventory);
void inventory_free(struct inventory *inventory);

/* It has a compute process, or memory in use that no display server explains: in a container NVML
 * may not list the processes of others. */
bool gpu_is_busy(const struct gpu *gpu);
/* Adds "pid 12 (user ann, python train.py), 3 GiB in use". */
void gpu_describe_users(struct text *text, const struct gpu *gpu);
/* NVML writes 00000000:1A:00.0, sysfs 0000:1a:00.0. */
struct label pci_sysfs_name(const char *bus_id);
/* "GPU 1", or a slice's UUID. */
struct label gpu_label(const struct gpu *gpu);

void gpu_set_add(struct gpu_set *set, const struct gpu *gpu);
/* -1 if it is not in the set. */
int gpu_set_position(const struct gpu_set *set, const struct gpu *gpu);
/* Adds "GPU 1" or "GPUs 1,2,3". */
void gpu_set_describe(struct text *text, const struct gpu_set *set);
json_t *gpu_set_indices(const struct gpu_set *set);
json_t *gpu_set_uuids(const struct gpu_set *set);
void gpu_set_free(struct gpu_set *set);

/* The helper that reads NVML. It sends {"stage"} before each step, then {"inventory"}. */
int inventory_helper_main(void);
