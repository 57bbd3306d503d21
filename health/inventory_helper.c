/* Reads the inventory from NVML, in a process of its own. It creates no CUDA context. */
#include "base/channel.h"
#include "health/cuda.h"
#include "health/inventory.h"
#include "health/nvml.h"

#include <stdlib.h>
#include <string.h>

#define LARGEST_RESERVE (768LL << 20)

static void put(json_t *record, const char *key, json_t *value)
{
    json_object_set_new(record, key, value);
}

static void read_memory(const struct nvml *nvml, nv_device device, json_t *record)
{
    /* Only the second version leaves the driver's own reserve out of "used". */
    struct nv_memory_v2 memory = {.version = NV_MEMORY_V2};
    json_int_t explained = 0;
    if (NVML_TRY(nvml, nvmlDeviceGetMemoryInfo_v2, device, &memory) != NV_SUCCESS) {
        struct nv_memory old;
        if (NVML_TRY(nvml, nvmlDeviceGetMemoryInfo, device, &old) != NV_SUCCESS)
            return;
        memory = (struct nv_memory_v2){.total = old.total, .free = old.free, .used = old.used};
        explained = LARGEST_RESERVE;
    }
    json_auto_t *displays = nvml_processes(nvml, device, NV_GRAPHICS);
    for (size_t i = 0; i < json_array_size(displays); i++)
        explained += json_get_int(json_array_get(displays, i), "bytes");
    put(record, "memory_explained", json_integer(explained));
    put(record, "memory_total", json_known((json_int_t)memory.total));
    put(record, "memory_used", json_known((json_int_t)memory.used));
    put(record, "memory_free", json_known((json_int_t)memory.free));
}

/* Reads what cards and MIG slices have in common. */
static int read_device(const struct nvml *nvml, nv_device device, json_t *record)
{
    char text[NV_TEXT_SIZE] = "";
    int result = nvml->nvmlDeviceGetUUID(device, text, sizeof text);
    if (result != NV_SUCCESS)
        return result;
    put(record, "uuid", json_text(text));
    bool named = NVML_TRY(nvml, nvmlDeviceGetName, device, text, sizeof text) == NV_SUCCESS;
    put(record, "name", json_text(named ? text : "unknown model"));
    read_memory(nvml, device, record);
    put(record, "processes", nvml_processes(nvml, device, NV_COMPUTE));
    return NV_SUCCESS;
}

static void read_slices(const struct nvml *nvml, nv_device card, unsigned index, json_t *gpus)
{
    unsigned most = 0;
    NVML_TRY(nvml, nvmlDeviceGetMaxMigDeviceCount, card, &most);
    for (unsigned i = 0; i < most; i++) {
        nv_device slice;
        json_auto_t *record = json_pack("{si sb}", "index", (int)index, "is_slice", true);
        if (NVML_TRY(nvml, nvmlDeviceGetMigDeviceHandleByIndex, card, i, &slice) == NV_SUCCESS &&
            read_device(nvml, slice, record) == NV_SUCCESS)
            json_array_append(gpus, record);
    }
}

static void read_card(const struct nvml *nvml, unsigned index, int *ordinal, const json_t *request,
                      json_t *gpus)
{
    AUTO_FREE char *stage = xformat("reading GPU %u", index);
    channel_announce(stage);
    json_t *record = json_pack("{si}", "index", (int)index);
    json_array_append_new(gpus, record);
    nv_device card;
    int result = nvml->nvmlDeviceGetHandleByIndex_v2(index, &card);
    if (result == NV_SUCCESS)
        result = read_device(nvml, card, record);
    if (result != NV_SUCCESS) {
        /* CUDA does not count a card that it cannot open, so later ones probably move down. */
        put(record, "fault", json_text(nvml->nvmlErrorString(result)));
        put(record, "fault_code", json_integer(result));
        return;
    }
    put(record, "pci_ordinal", json_integer(*ordinal));
    put(record, "default_ordinal", json_integer((*ordinal)++));
    struct nv_pci pci;
    if (NVML_TRY(nvml, nvmlDeviceGetPciInfo_v3, card, &pci) == NV_SUCCESS)
        put(record, "bus_id", json_text(pci.bus_id));
    if (json_get_bool(request, "health"))
        nvml_read_health(nvml, card, record);
    else if (json_get_bool(request, "use"))
        nvml_read_use(nvml, card, record);
    unsigned mig = 0;
    unsigned pending;
    if (NVML_TRY(nvml, nvmlDeviceGetMigMode, card, &mig, &pending) == NV_SUCCESS && mig) {
        put(record, "mig_enabled", json_true());
        read_slices(nvml, card, index, gpus);
    }
}

static bool has_mixed_cards(const json_t *gpus)
{
    const char *first = NULL;
    size_t i;
    const json_t *record;
    json_array_foreach (gpus, i, record) {
        if (json_get_int(record, "pci_ordinal") < 0)
            continue;
        if (first && strcmp(first, json_get_text(record, "name")) != 0)
            return true;
        first = json_get_text(record, "name");
    }
    return false;
}

/* By default CUDA puts the fastest card first, by a rule that only CUDA knows. */
static void read_default_order(const json_t *gpus)
{
    channel_announce("asking CUDA for its device order");
    unsetenv("CUDA_VISIBLE_DEVICES");
    unsetenv("CUDA_DEVICE_ORDER");
    struct cuda_driver cuda;
    struct error ignored;
    int count = 0;
    if (cuda_driver_load(&cuda, &ignored) < 0 || cuda.cuInit(0) || cuda.cuDeviceGetCount(&count))
        return;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        int device;
        char bus_id[32];
        if (cuda.cuDeviceGet(&device, ordinal) ||
            cuda.cuDeviceGetPCIBusId(bus_id, sizeof bus_id, device))
            return;
        size_t i;
        json_t *record;
        json_array_foreach (gpus, i, record)
            if (same_bus_id(bus_id, json_get_text(record, "bus_id")))
                put(record, "default_ordinal", json_integer(ordinal));
    }
}

static json_t *no_driver(const char *state, const char *problem, int code)
{
    return json_pack("{ss so si}", "driver", state, "problem", json_text(problem), "code", code);
}

static json_t *failed_start(const struct nvml *nvml, int result)
{
    const char *advice = "see what nvidia-smi says";
    if (result == NV_VERSION_MISMATCH)
        advice =
            "the driver was upgraded while the old kernel module stayed loaded: reboot the node";
    AUTO_FREE char *problem = xformat("NVML cannot start: %s (error %d); %s",
                                      nvml->nvmlErrorString(result), result, advice);
    json_t *inventory =
        no_driver(result == NV_DRIVER_NOT_LOADED ? "absent" : "broken", problem, result);
    AUTO_FREE char *library = realpath(dl_path(nvml), NULL); /* its name ends in its version */
    put(inventory, "library", json_text(library));
    return inventory;
}

static json_t *read_inventory(const json_t *request)
{
    struct nvml nvml;
    struct error err;
    channel_announce("starting NVML");
    if (nvml_load(&nvml, &err) < 0) {
        bool absent = err.exit_code == EXIT_NOT_FOUND;
        return no_driver(absent ? "absent" : "broken",
                         absent ? "no NVIDIA driver was found (libnvidia-ml.so.1)" : err.text, -1);
    }
    unsigned count = 0;
    int result = nvml.nvmlInit_v2();
    if (result != NV_SUCCESS || (result = nvml.nvmlDeviceGetCount_v2(&count)) != NV_SUCCESS)
        return failed_start(&nvml, result);
    json_t *gpus = json_array();
    json_t *inventory = json_pack("{ss so}", "driver", "ready", "gpus", gpus);
    char version[NV_TEXT_SIZE];
    if (NVML_TRY(&nvml, nvmlSystemGetDriverVersion, version, sizeof version) == NV_SUCCESS)
        put(inventory, "driver_version", json_text(version));
    int cuda = 0;
    if (NVML_TRY(&nvml, nvmlSystemGetCudaDriverVersion_v2, &cuda) == NV_SUCCESS)
        put(inventory, "cuda_version", json_integer(cuda));
    int ordinal = 0;
    for (unsigned index = 0; index < count; index++)
        read_card(&nvml, index, &ordinal, request, gpus);
    if (json_get_bool(request, "default_order") && has_mixed_cards(gpus))
        read_default_order(gpus);
    nvml.nvmlShutdown();
    return inventory;
}

int inventory_helper_main(void)
{
    struct channel channel = {.fd = CHANNEL_FD};
    json_auto_t *request = channel_receive(&channel);
    int sent =
        request ? channel_send(CHANNEL_FD, json_pack("{so}", "inventory", read_inventory(request)))
                : -1;
    channel_close(&channel);
    return sent < 0;
}
