#include "health/gpus/visible.h"

static const struct gpu *by_ordinal(const struct inventory *inventory, long ordinal, bool pci_order)
{
    for (size_t i = 0; ordinal >= 0 && i < inventory->count; i++) {
        const struct gpu *gpu = &inventory->gpus[i];
        if ((pci_order ? gpu->pci_ordinal : gpu->default_ordinal) == ordinal)
            return gpu;
    }
    return NULL;
}

static const struct gpu *by_uuid(const struct inventory *inventory, const char *prefix)
{
    const struct gpu *found = NULL;
    for (size_t i = 0; i < inventory->count; i++) {
        if (!starts_with(inventory->gpus[i].uuid, prefix))
            continue;
        if (found)
            return NULL;
        found = &inventory->gpus[i];
    }
    return found;
}

static const struct gpu *by_bus_id(const struct inventory *inventory, const char *bus_id)
{
    for (size_t i = 0; bus_id && i < inventory->count; i++)
        if (*inventory->gpus[i].bus_id && same_bus_id(inventory->gpus[i].bus_id, bus_id))
            return &inventory->gpus[i];
    return NULL;
}

static bool is_uuid(const char *entry)
{
    return starts_with(entry, "GPU-") || starts_with(entry, "MIG-");
}

static const struct gpu *by_entry(const struct inventory *inventory, char *entry, bool uuids,
                                  bool pci_order)
{
    if (uuids) {
        /* The old form of a slice, MIG-GPU-uuid/gi/ci, names its card. */
        entry += starts_with(entry, "MIG-GPU-") ? strlen("MIG-") : 0;
        entry[strcspn(entry, "/ \r")] = '\0';
        return is_uuid(entry) ? by_uuid(inventory, entry) : NULL;
    }
    /* CUDA reads the leading number and ignores the rest: "1gpu2" is 1. */
    char *end;
    long ordinal = strtol(entry, &end, 10);
    return end == entry ? NULL : by_ordinal(inventory, ordinal, pci_order);
}

struct gpu_set visible_gpus(const struct inventory *inventory, char *const *env,
                            struct text *dropped)
{
    struct gpu_set set = {0};
    const char *ordering = env_get(env, "CUDA_DEVICE_ORDER");
    bool pci_order = ordering && strcmp(ordering, "PCI_BUS_ID") == 0;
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
    const struct strv *order = &inventory->inherited_order;
    for (char *rest = entries, *entry; (entry = strsep(&rest, ","));) {
        entry += strspn(entry, " ");
        gpu = order->count && !uuids
                  ? by_bus_id(inventory, set.count < order->count ? order->items[set.count] : NULL)
                  : by_entry(inventory, entry, uuids, pci_order);
        if (!gpu) {
            /* An empty value, -1 and a trailing comma are intentional, so do not warn. */
            bool meant = (!rest || !*rest) && (!*entry || strcmp(entry, "-1") == 0);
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
    /* Indices wherever possible: popular tools call int() on the entries. Kinds cannot be mixed.
     * Behind a card that NVML cannot read, CUDA's index may be only a guess. */
    bool uuids = false;
    for (size_t i = 0; i < set->count; i++)
        uuids |= set->gpus[i]->needs_uuid || set->gpus[i]->pci_ordinal != set->gpus[i]->index;
    struct text value = {0};
    for (size_t i = 0; i < set->count; i++) {
        if (uuids)
            text_item(&value, ",", "%s", set->gpus[i]->uuid);
        else
            text_item(&value, ",", "%d", set->gpus[i]->pci_ordinal);
    }
    return text_take(&value);
}
