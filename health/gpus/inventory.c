#include "health/gpus/inventory.h"

#include "health/gpus/device_files.h"
#include "health/gpus/nvidia.h"

/* clang-format off */
static const struct field process_fields[] = {FIELD(gpu_process, pid), FIELD(gpu_process, bytes), {0}};
const struct field gpu_processes_fields[] = {
    FIELD_LIST("items", gpu_processes, items, count, process_fields), FIELD(gpu_processes, known), {0}};
const struct field gpu_fields[] = {
    FIELD(gpu, index), FIELD(gpu, pci_ordinal), FIELD(gpu, default_ordinal), FIELD(gpu, uuid),
    FIELD(gpu, name), FIELD(gpu, bus_id), FIELD(gpu, fault), FIELD(gpu, fault_code),
    FIELD(gpu, mig_enabled), FIELD(gpu, is_slice), FIELD(gpu, mps), FIELD(gpu, wsl),
    FIELD(gpu, numa_node), FIELD(gpu, memory_total), FIELD(gpu, memory_used),
    FIELD(gpu, memory_free), FIELD(gpu, memory_explained), FIELD(gpu, memory_slack),
    FIELD(gpu, load), FIELD(gpu, unlisted_load), FIELD(gpu, minor), FIELD(gpu, capability),
    FIELD(gpu, compute_mode), FIELD(gpu, persistence), FIELD(gpu, slowdown), FIELD(gpu, recovery),
    FIELD(gpu, ecc_uncorrected), FIELD(gpu, remap_pending), FIELD(gpu, remap_failed),
    FIELD(gpu, retirement_pending), FIELD(gpu, fabric_state), FIELD(gpu, fabric_error),
    FIELD(gpu, fabric_health), FIELD(gpu, has_fabric_cluster), FIELD(gpu, pcie_max_width),
    FIELD(gpu, pcie_port_generation),
    FIELD(gpu, pcie_port_width), FIELD(gpu, pcie_max_generation), FIELD(gpu, nvlinks_active),
    FIELD(gpu, nvlink_peers), FIELD(gpu, peers_without_p2p), FIELD(gpu, nvlink_ends),
    FIELD_LIST("pcie_distances", gpu, pcie_distances.items, pcie_distances.count, int_items),
    FIELD_STRUCT("processes", gpu, processes, gpu_processes_fields), {0}};
static const char *const driver_states[] = {"absent", "broken", "ready", NULL};
const struct field inventory_fields[] = {
    FIELD_ENUM(inventory, driver, driver_states), FIELD(inventory, problem), FIELD(inventory, code),
    FIELD(inventory, library), FIELD(inventory, failure), FIELD(inventory, driver_version),
    FIELD(inventory, cuda_version), FIELD_LIST("gpus", inventory, items, count, gpu_fields), {0}};
/* clang-format on */

struct gpu_processes gpu_processes_from_json(const json_t *object)
{
    struct gpu_processes processes = {0};
    fields_read(&processes, gpu_processes_fields, object);
    return processes;
}

void inventory_from_json(struct inventory *inventory, json_t *document)
{
    *inventory = (struct inventory){.document = document, .driver = DRIVER_BROKEN};
    fields_read(inventory, inventory_fields, document);
    inventory->failure = text_or(inventory->failure, inventory->problem);
    /* An MPS daemon gives all devices new numbers. */
    bool mps = false;
    FOR_EACH (other, *inventory)
        mps |= other->mps;
    FOR_EACH (gpu, *inventory)
        gpu->needs_uuid = mps;
}

static int compare_bus_ids(const char *a, const char *b)
{
    return strcmp(pci_sysfs_name(a).text, pci_sysfs_name(b).text);
}

/* -1 if the GPU is not in the list of bus ids. */
static int position_in(const struct strv *order, const struct gpu *gpu)
{
    for (size_t i = 0; *gpu->bus_id && i < order->count; i++)
        if (same_bus_id(order->items[i], gpu->bus_id))
            return (int)i;
    return -1;
}

void inventory_set_order(struct inventory *inventory, const struct strv *order)
{
    inventory->cuda_order = strv_copy(order->items);
    bool any = false;
    bool all = true;
    bool mig = false;
    FOR_EACH (gpu, *inventory) {
        bool is_listed = position_in(order, gpu) >= 0;
        any |= is_listed;
        all &= is_listed || gpu->pci_ordinal < 0 || gpu->mig_enabled;
        mig |= gpu->mig_enabled;
    }
    /* Beside a MIG slice CUDA counts no whole card, although it finds each by its UUID. */
    bool is_usable = any && (all || !mig);
    FOR_EACH (gpu, *inventory) {
        if (!is_usable) {
            gpu->needs_uuid = true;
            continue;
        }
        gpu->default_ordinal = position_in(order, gpu);
        gpu->pci_ordinal = MIN(gpu->default_ordinal, 0);
        FOR_EACH (bus_id, *order)
            gpu->pci_ordinal += gpu->pci_ordinal >= 0 && compare_bus_ids(*bus_id, gpu->bus_id) < 0;
    }
}

const struct gpu *inventory_find(const struct inventory *inventory, const char *uuid)
{
    FOR_EACH (gpu, *inventory)
        if (same_text(gpu->uuid, uuid))
            return gpu;
    return NULL;
}

void inventory_describe(struct text *text, const struct inventory *inventory)
{
    FOR_EACH (gpu, *inventory) {
        if (gpu->is_slice)
            text_printf(text, "\n  slice: %s", gpu->uuid);
        else if (*gpu->fault)
            text_printf(text, "\nGPU %d: %s", gpu->index, gpu->fault);
        else
            text_printf(text, "\nGPU %d: %s (%s)", gpu->index, gpu->name, gpu->uuid);
    }
}

void inventory_free(struct inventory *inventory)
{
    fields_free(inventory, inventory_fields);
    strv_free(&inventory->cuda_order);
    strv_free(&inventory->inherited_order);
    json_decref(inventory->document);
    *inventory = (struct inventory){0};
}

/* Memory in use that is not the driver's, a desktop's or the MPS server's. */
static int64_t gpu_job_memory(const struct gpu *gpu)
{
    return gpu->memory_used - MAX(gpu->memory_explained, 0);
}

bool gpu_holds_job(const struct gpu *gpu)
{
    return gpu->processes.count > 0 || gpu_job_memory(gpu) > gpu_idle_memory_limit(gpu);
}

bool gpu_is_busy(const struct gpu *gpu)
{
    return gpu_holds_job(gpu) || gpu->unlisted_load >= BUSY_LOAD;
}

bool gpu_has_mig(const struct gpu *gpu)
{
    return gpu->is_slice || gpu->mig_enabled;
}

bool gpu_is_lost(const struct gpu *gpu)
{
    return *gpu->fault && gpu->fault_code != NV_NO_PERMISSION;
}

bool gpu_is_exclusive(const struct gpu *gpu)
{
    return gpu->compute_mode > 0 && !gpu->mps;
}

bool gpu_awaits_fabric(const struct gpu *gpu)
{
    return gpu->fabric_state == NV_FABRIC_NOT_STARTED || gpu->fabric_state == NV_FABRIC_IN_PROGRESS;
}

int64_t gpu_idle_memory_limit(const struct gpu *gpu)
{
    return LEAST_CONTEXT + MAX(gpu->memory_slack, 0);
}

int64_t gpu_unexplained_memory(const struct gpu *gpu,
                               bool (*counts)(const void *context, pid_t pid), const void *context)
{
    int64_t rest = gpu_job_memory(gpu);
    FOR_EACH (process, gpu->processes) {
        if (!counts(context, process->pid))
            continue;
        if (process->bytes < 0)
            return -1;
        rest -= process->bytes;
    }
    if (gpu->memory_used < 0)
        return -1;
    return MAX(rest, 0);
}

bool gpu_has_p2p_to(const struct gpu *gpu, const struct gpu *peer)
{
    return gpu->peers_without_p2p <= 0 || !((uint64_t)gpu->peers_without_p2p & gpu_bit(peer));
}

bool gpu_has_nvlink_to(const struct gpu *gpu, const struct gpu *peer)
{
    return gpu->nvlink_peers > 0 && ((uint64_t)gpu->nvlink_peers & gpu_bit(peer));
}

int gpu_pcie_distance(const struct gpu *gpu, const struct gpu *peer)
{
    if ((size_t)peer->index >= gpu->pcie_distances.count)
        return NV_ACROSS_SOCKETS;
    return gpu->pcie_distances.items[peer->index];
}

uint64_t gpu_bit(const struct gpu *gpu)
{
    return gpu->index >= 0 && gpu->index < 64 ? 1ULL << gpu->index : 0;
}

int gpu_minor(const struct gpu *gpu)
{
    return gpu->minor < 0 ? gpu->index : (int)gpu->minor;
}

uint64_t gpu_device_bit(const struct gpu *gpu)
{
    return gpu->is_slice ? 0 : gpu_bit(&(struct gpu){.index = gpu_minor(gpu)});
}

void gpu_describe_users(struct text *text, const struct gpu *gpu)
{
    enum { SHOWN = 3 };
    size_t count = gpu->processes.count;
    for (size_t i = 0; i < count && i < SHOWN; i++) {
        struct proc proc;
        pid_t pid = gpu->processes.items[i].pid;
        if (i)
            text_printf(text, ", ");
        /* If the process with this pid clearly holds no GPU, the pid is from another namespace. */
        if (proc_read(pid, &proc) &&
            (gpu_files_read(&proc, true).may_hold || !proc_has_open(pid, "*")))
            proc_describe(text, pid, true);
        else
            text_printf(text, "pid %d", pid);
    }
    if (count > SHOWN)
        text_printf(text, " and %zu more", count - SHOWN);
    if (!count)
        text_printf(text, "a process that cannot be seen from here");
    if (gpu->memory_used >= 0)
        text_printf(text, ", %s in use", show_size((uint64_t)gpu->memory_used).text);
    if (gpu->unlisted_load >= BUSY_LOAD)
        text_printf(text, ", %d %% load", (int)gpu->unlisted_load);
}

struct label pci_sysfs_name(const char *bus_id)
{
    char *rest;
    unsigned long domain = strtoul(bus_id, &rest, 16);
    struct label label = make_label("%04lx%s", domain, rest);
    for (char *c = label.text; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    return label;
}

bool same_bus_id(const char *a, const char *b)
{
    return compare_bus_ids(a, b) == 0;
}

struct label gpu_label(const struct gpu *gpu)
{
    if (gpu->is_slice)
        return make_label("%s", gpu->uuid);
    return make_label("GPU %d", gpu->index);
}

void gpu_set_add(struct gpu_set *set, const struct gpu *gpu)
{
    *APPEND(set->items, set->count) = gpu;
}

int gpu_set_position(const struct gpu_set *set, const struct gpu *gpu)
{
    for (size_t i = 0; i < set->count; i++)
        if (set->items[i] == gpu)
            return (int)i;
    return -1;
}

void gpu_set_describe(struct text *text, const struct gpu_set *set)
{
    AUTO_NUMBERS struct numbers indices = {0};
    FOR_EACH (gpu, *set)
        numbers_add(&indices, (*gpu)->index);
    text_add_list(text, "GPU", &indices);
}

struct label gpu_set_label(const struct gpu_set *set)
{
    AUTO_TEXT struct text text = {0};
    gpu_set_describe(&text, set);
    return make_label("%s", text.data);
}

json_t *gpu_set_indices(const struct gpu_set *set)
{
    json_t *indices = json_array();
    FOR_EACH (gpu, *set)
        json_array_append_new(indices, json_integer((*gpu)->index));
    return indices;
}

char *gpu_uuid_list(const struct gpu_set *set)
{
    struct text uuids = {0};
    FOR_EACH (gpu, *set)
        text_item(&uuids, ",", "%s", (*gpu)->uuid);
    return text_take(&uuids);
}

json_t *gpu_set_uuids(const struct gpu_set *set)
{
    json_t *uuids = json_array();
    FOR_EACH (gpu, *set)
        json_array_append_new(uuids, encode_text((*gpu)->uuid));
    return uuids;
}

void gpu_set_free(struct gpu_set *set)
{
    free(set->items);
    *set = (struct gpu_set){0};
}

/* CUDA_VISIBLE_DEVICES */

static const struct gpu *by_ordinal(const struct inventory *inventory, long ordinal, bool pci_order)
{
    FOR_EACH (gpu, *inventory)
        if (ordinal >= 0 && (pci_order ? gpu->pci_ordinal : gpu->default_ordinal) == ordinal)
            return gpu;
    return NULL;
}

static bool is_uuid(const char *entry)
{
    return is_one_of(entry, "GPU-* MIG-*");
}

/* The only GPU whose UUID starts with the entry, which is cut down to that prefix. */
static const struct gpu *by_uuid(const struct inventory *inventory, char *prefix)
{
    /* The old form of a slice, MIG-GPU-uuid/gi/ci, names its card. */
    if (starts_with(prefix, "MIG-GPU-"))
        prefix += strlen("MIG-");
    prefix[strcspn(prefix, "/ \r")] = '\0';
    if (!is_uuid(prefix))
        return NULL;
    const struct gpu *found = NULL;
    FOR_EACH (gpu, *inventory) {
        if (!starts_with(gpu->uuid, prefix))
            continue;
        if (found)
            return NULL;
        found = gpu;
    }
    return found;
}

/* The GPU that CUDA itself has named as the device with this ordinal. */
static const struct gpu *by_inherited_order(const struct inventory *inventory, size_t ordinal)
{
    FOR_EACH (gpu, *inventory)
        if (position_in(&inventory->inherited_order, gpu) == (int)ordinal)
            return gpu;
    return NULL;
}

struct gpu_set visible_gpus(const struct inventory *inventory, char *const *env,
                            struct text *dropped)
{
    struct gpu_set set = {0};
    bool pci_order = same_text(env_get(env, "CUDA_DEVICE_ORDER"), "PCI_BUS_ID");
    const char *value = env_get(env, "CUDA_VISIBLE_DEVICES");
    const struct gpu *gpu;
    if (!value) {
        for (size_t ordinal = 0; ordinal < inventory->count; ordinal++)
            if ((gpu = by_ordinal(inventory, (long)ordinal, pci_order)))
                gpu_set_add(&set, gpu);
        return set;
    }
    AUTO_FREE char *entries = xstrdup(value);
    bool uuids = is_uuid(value + strspn(value, " "));
    for (char *rest = entries, *entry; (entry = strsep(&rest, ","));) {
        entry += strspn(entry, " ");
        /* CUDA reads the leading number and ignores the rest: "1gpu2" is 1. */
        char *end;
        long ordinal = strtol(entry, &end, 10);
        if (uuids)
            gpu = by_uuid(inventory, entry);
        else if (inventory->inherited_order.count)
            gpu = by_inherited_order(inventory, set.count);
        else
            gpu = end == entry ? NULL : by_ordinal(inventory, ordinal, pci_order);
        if (!gpu) {
            /* An empty value, -1 and a trailing comma are intentional, so do not warn. */
            bool meant = !has_text(rest) && (!*entry || same_text(entry, "-1"));
            if (dropped && !meant)
                text_printf(dropped, "'%s' is not a GPU, so CUDA ignores it and all later entries",
                            entry);
            break;
        }
        if (gpu_set_position(&set, gpu) >= 0) {
            if (dropped)
                text_printf(dropped, "'%s' appears twice, so CUDA shows no GPU at all", entry);
            gpu_set_free(&set);
            break;
        }
        gpu_set_add(&set, gpu);
    }
    return set;
}

char *visible_value(const struct gpu_set *set)
{
    /* Use indices wherever possible, since popular tools call int() on the entries. Indices and
     * UUIDs cannot be mixed. After a card that NVML cannot read, CUDA's index may be only a guess.
     */
    bool uuids = false;
    FOR_EACH (gpu, *set)
        uuids |= (*gpu)->needs_uuid || (*gpu)->pci_ordinal != (*gpu)->index;
    if (uuids)
        return gpu_uuid_list(set);
    struct text value = {0};
    FOR_EACH (gpu, *set)
        text_item(&value, ",", "%d", (*gpu)->index);
    return text_take(&value);
}
