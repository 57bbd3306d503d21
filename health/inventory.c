#include "health/inventory.h"

#include "base/proc.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void inventory_from_json(struct inventory *inventory, json_t *document)
{
    const char *driver = json_get_text(document, "driver");
    *inventory =
        (struct inventory){.document = document, .problem = json_get_text(document, "problem")};
    if (strcmp(driver, "absent") != 0)
        inventory->driver = strcmp(driver, "ready") == 0 ? DRIVER_READY : DRIVER_BROKEN;
    size_t i;
    const json_t *record;
    json_array_foreach (json_object_get(document, "gpus"), i, record) {
        *APPEND(inventory->gpus, inventory->count) = (struct gpu){
            .index = (int)json_get_int(record, "index"),
            .pci_ordinal = (int)json_get_int(record, "pci_ordinal"),
            .default_ordinal = (int)json_get_int(record, "default_ordinal"),
            .uuid = json_get_text(record, "uuid"),
            .name = json_get_text(record, "name"),
            .bus_id = json_get_text(record, "bus_id"),
            .fault = json_get_text(record, "fault"),
            .mig_enabled = json_get_bool(record, "mig_enabled"),
            .is_slice = json_get_bool(record, "is_slice"),
            .memory_total = json_get_int(record, "memory_total"),
            .memory_used = json_get_int(record, "memory_used"),
            .processes = json_object_get(record, "processes"),
            .readings = record,
        };
    }
}

void inventory_set_broken(struct inventory *inventory, const char *problem)
{
    inventory_from_json(inventory,
                        json_pack("{ss so}", "driver", "broken", "problem", json_text(problem)));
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

bool gpu_is_busy(const struct gpu *gpu)
{
    return json_array_size(gpu->processes) > 0 ||
           gpu->memory_used - json_get_int(gpu->readings, "memory_explained") > LEAST_CONTEXT;
}

void gpu_describe_users(struct text *text, const struct gpu *gpu)
{
    enum { SHOWN = 3 };
    size_t count = json_array_size(gpu->processes);
    for (size_t i = 0; i < count && i < SHOWN; i++) {
        struct proc proc;
        pid_t pid = (pid_t)json_get_int(json_array_get(gpu->processes, i), "pid");
        text_printf(text, "%s", i ? ", " : "");
        /* If what has this pid here plainly holds no GPU, the pid is from another namespace. */
        if (proc_read(pid, &proc) && (proc_holds_gpu(&proc) || !proc_has_open(pid, "*")))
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
        json_array_append_new(uuids, json_text(set->gpus[i]->uuid));
    return uuids;
}

void gpu_set_free(struct gpu_set *set)
{
    free(set->gpus);
    *set = (struct gpu_set){0};
}
