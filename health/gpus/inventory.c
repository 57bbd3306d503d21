#include "health/gpus/inventory.h"

#include "base/proc.h"
#include "health/gpus/nvml.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void inventory_from_json(struct inventory *inventory, json_t *document)
{
    const char *driver = field_text(document, "driver");
    *inventory =
        (struct inventory){.document = document, .problem = field_text(document, "problem")};
    if (strcmp(driver, "absent") != 0)
        inventory->driver = strcmp(driver, "ready") == 0 ? DRIVER_READY : DRIVER_BROKEN;
    size_t i;
    const json_t *record;
    json_array_foreach (json_object_get(document, "gpus"), i, record) {
        *APPEND(inventory->gpus, inventory->count) = (struct gpu){
            .index = (int)field_int(record, "index"),
            .pci_ordinal = (int)field_int(record, "pci_ordinal"),
            .default_ordinal = (int)field_int(record, "default_ordinal"),
            .uuid = field_text(record, "uuid"),
            .name = field_text(record, "name"),
            .bus_id = field_text(record, "bus_id"),
            .fault = field_text(record, "fault"),
            .mig_enabled = field_bool(record, "mig_enabled"),
            .is_slice = field_bool(record, "is_slice"),
            .memory_total = field_int(record, "memory_total"),
            .memory_used = field_int(record, "memory_used"),
            .processes = json_object_get(record, "processes"),
            .readings = record,
        };
    }
    /* An MPS daemon numbers the devices anew. */
    bool mps = false;
    for (i = 0; i < inventory->count; i++)
        mps |= field_bool(inventory->gpus[i].readings, "mps");
    for (i = 0; i < inventory->count; i++)
        inventory->gpus[i].needs_uuid = mps;
}

static int position_in(const json_t *order, const struct gpu *gpu)
{
    for (size_t i = 0; *gpu->bus_id && i < json_array_size(order); i++)
        if (same_bus_id(json_string_value(json_array_get(order, i)), gpu->bus_id))
            return (int)i;
    return -1;
}

static int count_before(const json_t *order, const struct gpu *gpu)
{
    int count = 0;
    for (size_t i = 0; i < json_array_size(order); i++)
        count += strcmp(pci_sysfs_name(json_string_value(json_array_get(order, i))).text,
                        pci_sysfs_name(gpu->bus_id).text) < 0;
    return count;
}

void inventory_set_order(struct inventory *inventory, json_t *order)
{
    json_object_set(inventory->document, "cuda_order", order);
    struct gpu *end = inventory->gpus + inventory->count;
    bool any = false;
    bool all = true;
    bool mig = false;
    for (const struct gpu *gpu = inventory->gpus; gpu < end; gpu++) {
        any |= position_in(order, gpu) >= 0;
        all &= position_in(order, gpu) >= 0 || gpu->pci_ordinal < 0 || gpu->mig_enabled;
        mig |= gpu->mig_enabled;
    }
    /* Beside a MIG slice CUDA counts no whole card, although it finds each by its UUID. */
    bool telling = any && (all || !mig);
    for (struct gpu *gpu = inventory->gpus; json_is_array(order) && gpu < end; gpu++) {
        gpu->needs_uuid |= !telling;
        if (telling) {
            gpu->default_ordinal = position_in(order, gpu);
            gpu->pci_ordinal = gpu->default_ordinal < 0 ? -1 : count_before(order, gpu);
        }
    }
}

void inventory_set_broken(struct inventory *inventory, const char *problem)
{
    inventory_from_json(inventory,
                        json_pack("{ss so}", "driver", "broken", "problem", encode_text(problem)));
}

const struct gpu *inventory_find(const struct inventory *inventory, const char *uuid)
{
    for (size_t i = 0; i < inventory->count; i++)
        if (strcmp(inventory->gpus[i].uuid, uuid) == 0)
            return &inventory->gpus[i];
    return NULL;
}

void inventory_describe(struct text *text, const struct inventory *inventory)
{
    for (size_t i = 0; i < inventory->count; i++) {
        const struct gpu *gpu = &inventory->gpus[i];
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
    free(inventory->gpus);
    json_decref(inventory->document);
    *inventory = (struct inventory){0};
}

bool gpu_holds_job(const struct gpu *gpu)
{
    return json_array_size(gpu->processes) > 0 || gpu_job_memory(gpu) > gpu_idle_memory_limit(gpu);
}

bool gpu_is_busy(const struct gpu *gpu)
{
    return gpu_holds_job(gpu) || field_int(gpu->readings, "unlisted_load") >= BUSY_LOAD;
}

bool gpu_is_exclusive(const struct gpu *gpu)
{
    return field_int(gpu->readings, "compute_mode") > 0 && !field_bool(gpu->readings, "mps");
}

bool gpu_awaits_fabric(const struct gpu *gpu)
{
    json_int_t state = field_int(gpu->readings, "fabric_state");
    return state == NV_FABRIC_NOT_STARTED || state == NV_FABRIC_IN_PROGRESS;
}

int64_t gpu_job_memory(const struct gpu *gpu)
{
    return gpu->memory_used - (int64_t)field_number(gpu->readings, "memory_explained");
}

int64_t gpu_idle_memory_limit(const struct gpu *gpu)
{
    return LEAST_CONTEXT + (int64_t)field_number(gpu->readings, "memory_slack");
}

bool gpu_has_peer(const struct gpu *gpu, const char *reading, const struct gpu *peer)
{
    json_int_t peers = field_int(gpu->readings, reading);
    return peers > 0 && peer->index < 62 && (peers >> peer->index & 1);
}

void gpu_describe_users(struct text *text, const struct gpu *gpu)
{
    enum { SHOWN = 3 };
    size_t count = json_array_size(gpu->processes);
    for (size_t i = 0; i < count && i < SHOWN; i++) {
        struct proc proc;
        pid_t pid = (pid_t)field_int(json_array_get(gpu->processes, i), "pid");
        text_printf(text, "%s", i ? ", " : "");
        /* If what has this pid here plainly holds no GPU, the pid is from another namespace. */
        if (proc_read(pid, &proc) &&
            (proc_gpu_use(&proc) != GPU_UNUSED || !proc_has_open(pid, "*")))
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
    if (field_int(gpu->readings, "unlisted_load") >= BUSY_LOAD)
        text_printf(text, ", %lld %% load", field_int(gpu->readings, "unlisted_load"));
}

struct label pci_sysfs_name(const char *bus_id)
{
    struct label label;
    char *rest;
    unsigned long domain = strtoul(bus_id, &rest, 16);
    snprintf(label.text, sizeof label.text, "%04lx%s", domain, rest);
    for (char *c = label.text; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    return label;
}

bool same_bus_id(const char *a, const char *b)
{
    return strcmp(pci_sysfs_name(a).text, pci_sysfs_name(b).text) == 0;
}

struct label gpu_label(const struct gpu *gpu)
{
    struct label label;
    if (gpu->is_slice)
        snprintf(label.text, sizeof label.text, "%s", gpu->uuid);
    else
        snprintf(label.text, sizeof label.text, "GPU %d", gpu->index);
    return label;
}

void gpu_set_add(struct gpu_set *set, const struct gpu *gpu)
{
    *APPEND(set->gpus, set->count) = gpu;
}

int gpu_set_position(const struct gpu_set *set, const struct gpu *gpu)
{
    for (size_t i = 0; i < set->count; i++)
        if (set->gpus[i] == gpu)
            return (int)i;
    return -1;
}

void gpu_set_describe(struct text *text, const struct gpu_set *set)
{
    AUTO_FREE int *indices = xcalloc(set->count, sizeof *indices);
    for (size_t i = 0; i < set->count; i++)
        indices[i] = set->gpus[i]->index;
    text_printf(text, "GPU%s ", plural(set->count));
    text_add_numbers(text, indices, set->count);
}

json_t *gpu_set_indices(const struct gpu_set *set)
{
    json_t *indices = json_array();
    for (size_t i = 0; i < set->count; i++)
        json_array_append_new(indices, json_integer(set->gpus[i]->index));
    return indices;
}

json_t *gpu_set_uuids(const struct gpu_set *set)
{
    json_t *uuids = json_array();
    for (size_t i = 0; i < set->count; i++)
        json_array_append_new(uuids, encode_text(set->gpus[i]->uuid));
    return uuids;
}

void gpu_set_free(struct gpu_set *set)
{
    free(set->gpus);
    *set = (struct gpu_set){0};
}
