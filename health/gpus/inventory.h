/* The node's GPUs at one moment, as NVML shows them. A number that could not be read is -1. */
#pragma once

#include "base/json.h"
#include "base/text.h"

#define AUTO_INVENTORY __attribute__((cleanup(inventory_free)))

#define LEAST_CONTEXT (80LL << 20) /* a T4's context takes 100 MiB, and an MPS server up to 60 */
#define BUSY_LOAD 60               /* percent; a desktop at its idle clocks is well above 0 */

/* Each also reads what those before it do. */
enum inventory_depth { INVENTORY_USERS, INVENTORY_USE, INVENTORY_FAULTS, INVENTORY_ALL };

enum driver_state { DRIVER_ABSENT, DRIVER_BROKEN, DRIVER_READY };

struct gpu {
    int index;       /* nvidia-smi's; a MIG slice has its card's */
    int pci_ordinal; /* CUDA's under CUDA_DEVICE_ORDER=PCI_BUS_ID; -1 if CUDA does not count it */
    int default_ordinal; /* CUDA's without that variable */
    bool needs_uuid;     /* CUDA may give its number to another card */
    const char *uuid;
    const char *name;
    const char *bus_id;
    const char *fault; /* "" or NVML's words on why it cannot be used */
    bool mig_enabled;
    bool is_slice;
    int64_t memory_total;
    int64_t memory_used;
    /* Its jobs, as {"pid", "bytes"}. In a container such a pid may be the host's: never signal it.
     */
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
/* `order` holds the bus id of each of CUDA's devices, none if CUDA failed, or is null without CUDA.
 * It stays in the document, as "cuda_order". */
void inventory_set_order(struct inventory *inventory, json_t *order);
const struct gpu *inventory_find(const struct inventory *inventory, const char *uuid);
/* Adds a line for each GPU, as `nvidia-smi -L` does. */
void inventory_describe(struct text *text, const struct inventory *inventory);
void inventory_free(struct inventory *inventory);

/* NVML lists a job on it; or its memory or its load shows one, since in a container NVML may not
 * list the processes of others. */
bool gpu_is_busy(const struct gpu *gpu);
/* The same without the load, which may still be that of a probe that has just been killed. */
bool gpu_holds_job(const struct gpu *gpu);
/* Only one process can use it. Under MPS that one is the server, which any number share. */
bool gpu_is_exclusive(const struct gpu *gpu);
/* The fabric manager has yet to set it up. */
bool gpu_awaits_fabric(const struct gpu *gpu);
/* Memory in use that is not the driver's, a desktop's or the MPS server's. */
int64_t gpu_job_memory(const struct gpu *gpu);
/* How much of that can be there with no job. */
int64_t gpu_idle_memory_limit(const struct gpu *gpu);
/* Whether a reading that has a bit for each GPU has the peer's. */
bool gpu_has_peer(const struct gpu *gpu, const char *reading, const struct gpu *peer);
/* Adds "pid 12 (user ann, python train.py), 3 GiB in use". */
void gpu_describe_users(struct text *text, const struct gpu *gpu);
/* NVML writes 00000000:1A:00.0, sysfs 0000:1a:00.0. */
struct label pci_sysfs_name(const char *bus_id);
bool same_bus_id(const char *a, const char *b);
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

/* The helper that reads NVML. It is sent {"depth", "patience"}, and sends {"stage"} before each
 * step, then {"inventory"}. A message with no depth is answered with CUDA's {"order"}: of the
 * visible cards, or with "all_cards" of all. */
int inventory_helper_main(void);
