/* The node's GPUs at one moment, as NVML shows them, and which of them CUDA shows to a process.
 * A number that could not be read is -1. */
#pragma once

#include "base/json.h"

#define AUTO_INVENTORY __attribute__((cleanup(inventory_free)))

#define LEAST_CONTEXT (80LL << 20) /* a T4's context takes 100 MiB, and an MPS server up to 60 */
#define BUSY_LOAD 60               /* percent; a desktop at its idle clocks is well above 0 */

/* Each depth also reads what the ones before it do. */
enum inventory_depth { INVENTORY_USERS, INVENTORY_USE, INVENTORY_FAULTS, INVENTORY_ALL };

enum driver_state { DRIVER_ABSENT, DRIVER_BROKEN, DRIVER_READY };

/* The jobs that NVML lists on a GPU. In a container a pid may be the host's: never signal it. */
struct gpu_processes {
    struct gpu_process {
        pid_t pid;
        int64_t bytes;
    } *items;
    size_t count;
    bool known;
};

struct gpu {
    int index;       /* nvidia-smi's; a MIG slice has its card's */
    int pci_ordinal; /* CUDA's under CUDA_DEVICE_ORDER=PCI_BUS_ID; -1 if CUDA does not count it */
    int default_ordinal; /* CUDA's without that variable */
    bool needs_uuid;     /* CUDA may give its number to another card */
    const char *uuid, *name, *bus_id;
    const char *fault; /* "" or NVML's message on why it cannot be used */
    bool mig_enabled, is_slice, mps, wsl;
    bool numa_node;          /* its memory is a NUMA node, as on Grace */
    bool has_fabric_cluster; /* its NVLinks may lead to other nodes, as on GB200 */
    struct gpu_processes processes;

    int64_t memory_total, memory_used, memory_free;
    int64_t memory_explained; /* the driver's, a desktop's and the MPS server's */
    int64_t memory_slack;     /* how much more those may have than NVML lists */
    int64_t load;             /* percent */
    int64_t unlisted_load;    /* the same, read only where memory cannot show a job */
    int64_t minor, capability, compute_mode, persistence, slowdown, fault_code;
    int64_t ecc_uncorrected, remap_pending, remap_failed, retirement_pending, recovery;
    int64_t fabric_state, fabric_error, fabric_health;
    int64_t pcie_max_width, pcie_port_width, pcie_max_generation, pcie_port_generation;
    int64_t nvlinks_active;
    int64_t nvlink_peers, peers_without_p2p; /* a bit for each GPU */
    struct strv nvlink_ends;       /* of each link that is up: "switch", a bus id, or "" */
    struct numbers pcie_distances; /* to each GPU, by its index */
};

struct inventory {
    enum driver_state driver;
    const char *problem; /* why the driver is absent or broken */
    const char *failure; /* the same without advice */
    int code;            /* NVML's for that */
    const char *library; /* NVML's file, with that code */
    const char *driver_version;
    int cuda_version;
    struct gpu *items; /* each card, followed by its slices */
    size_t count;
    /* The bus id of each of CUDA's devices, where CUDA was asked: of all, and of those that the
     * inherited CUDA_VISIBLE_DEVICES shows. */
    struct strv cuda_order, inherited_order;
    json_t *document; /* owns the strings */
};

/* Some of an inventory's GPUs, in the order of the local ranks. */
struct gpu_set {
    const struct gpu **items;
    size_t count;
};

#define AUTO_GPU_SET __attribute__((cleanup(gpu_set_free)))

/* The helpers write the structs by these tables. */
extern const struct field gpu_fields[], gpu_processes_fields[], inventory_fields[];

/* Takes ownership of the document. */
void inventory_from_json(struct inventory *inventory, json_t *document);
/* `order` becomes its cuda_order. It is empty if CUDA failed. */
void inventory_set_order(struct inventory *inventory, const struct strv *order);
struct gpu_processes gpu_processes_from_json(const json_t *object);
const struct gpu *inventory_find(const struct inventory *inventory, const char *uuid);
/* Adds a line for each GPU, as `nvidia-smi -L` does. */
void inventory_describe(struct text *text, const struct inventory *inventory);
void inventory_free(struct inventory *inventory);

/* NVML lists a job on it; or its memory or its load shows one, since in a container NVML may not
 * list the processes of others. */
bool gpu_is_busy(const struct gpu *gpu);
/* The same without the load, which may still be that of a probe that has just been killed. */
bool gpu_holds_job(const struct gpu *gpu);
/* It is a slice, or a card in MIG mode. */
bool gpu_has_mig(const struct gpu *gpu);
/* It does not answer. A card that a cgroup denies us is not lost: it belongs to another job. */
bool gpu_is_lost(const struct gpu *gpu);
/* Only one process can use it. Under MPS that one is the server, which any number share. */
bool gpu_is_exclusive(const struct gpu *gpu);
/* The fabric manager has not set it up yet. */
bool gpu_awaits_fabric(const struct gpu *gpu);
/* How much memory can be in use with no job, beyond a desktop's and the MPS server's. */
int64_t gpu_idle_memory_limit(const struct gpu *gpu);
/* Memory in use that is not that of a listed process for which `counts` is true. -1 if unknown. */
int64_t gpu_unexplained_memory(const struct gpu *gpu,
                               bool (*counts)(const void *context, pid_t pid), const void *context);
/* True also where NVML does not say. */
bool gpu_has_p2p_to(const struct gpu *gpu, const struct gpu *peer);
bool gpu_has_nvlink_to(const struct gpu *gpu, const struct gpu *peer);
/* NVML's topology level between the two: a higher one is farther. The farthest if unknown. */
int gpu_pcie_distance(const struct gpu *gpu, const struct gpu *peer);
/* Its bit by its index, and by the N of its /dev/nvidiaN. 0 if that does not fit. */
uint64_t gpu_bit(const struct gpu *gpu);
uint64_t gpu_device_bit(const struct gpu *gpu);
int gpu_minor(const struct gpu *gpu);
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
/* "GPU 1" or "GPUs 1,2,3". The second adds that, at any length. */
struct label gpu_set_label(const struct gpu_set *set);
void gpu_set_describe(struct text *text, const struct gpu_set *set);
json_t *gpu_set_indices(const struct gpu_set *set);
/* Their UUIDs: with commas between, or as an array. */
char *gpu_uuid_list(const struct gpu_set *set);
json_t *gpu_set_uuids(const struct gpu_set *set);
void gpu_set_free(struct gpu_set *set);

/* The GPUs that a process with this environment sees, as cuda:0, cuda:1 and so on. NVML ignores
 * CUDA_VISIBLE_DEVICES, so we apply it as CUDA does. If CUDA would stop at a bad entry, `dropped`
 * (which may be NULL) gets that entry and the reason. */
struct gpu_set visible_gpus(const struct inventory *inventory, char *const *env,
                            struct text *dropped);
/* The value that shows exactly these GPUs under CUDA_DEVICE_ORDER=PCI_BUS_ID. */
char *visible_value(const struct gpu_set *set);

/* The helper that reads NVML. It is sent {"depth", "patience"}, and sends {"stage"} before each
 * step, then {"inventory"}. A message with no depth is answered with CUDA's {"order"}: of the
 * visible cards, or with "all_cards" of all. */
int inventory_helper_main(void);

/* The helper that watches the job's GPUs through NVML while the ranks run.
 *
 * It is sent the UUIDs of the job's GPUs and of others, as {"uuids": [...], "others": [...]}, and
 * the "indices" of the first. It sends the messages of health/gpus/link_errors.h,
 * {"gpu": POSITION, "xid": CODE} for each Xid event,
 * {"gpu": POSITION, "use": {"load", "memory_used", "memory_total", "slowdown"}} every second, and
 * {"gpu" or "other": POSITION, "processes": {...}} every few seconds, and for the others later
 * only every minute. */
int monitor_helper_main(void);
