/* A stand-in for libnvidia-ml, on the node of node.h. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include "nvml_device.h"

#include <string.h>
#include <unistd.h>

static struct nvmlDevice_st devices[MOST_GPUS][8];
static bool started;

nvmlReturn_t fake_nvml_enter(const char *call, nvmlDevice_t device)
{
    return started ? (nvmlReturn_t)node_fault(call, device ? device->gpu : -1, 0)
                   : NVML_ERROR_UNINITIALIZED;
}

static nvmlReturn_t copy_text(const json_t *object, const char *key, char *text, unsigned size)
{
    const char *value = json_string_value(json_object_get(object, key));
    return snprintf(text, size, "%s", value) < (int)size ? NVML_SUCCESS
                                                         : NVML_ERROR_INSUFFICIENT_SIZE;
}

const char *nvmlErrorString(nvmlReturn_t result)
{
    static const char *const texts[] = {
        [NVML_ERROR_UNINITIALIZED] = "Uninitialized",
        [NVML_ERROR_NOT_SUPPORTED] = "Not Supported",
        [NVML_ERROR_NO_PERMISSION] = "Insufficient Permissions",
        [NVML_ERROR_DRIVER_NOT_LOADED] = "Driver Not Loaded",
        [NVML_ERROR_GPU_IS_LOST] = "GPU is lost",
        [NVML_ERROR_LIB_RM_VERSION_MISMATCH] = "Driver/library version mismatch",
    };
    return result < sizeof texts / sizeof *texts && texts[result] ? texts[result] : "Unknown Error";
}

nvmlReturn_t nvmlInit_v2(void)
{
    int fault = node_config() ? node_fault(__func__, -1, 0) : NVML_ERROR_DRIVER_NOT_LOADED;
    started = !fault;
    return (nvmlReturn_t)fault;
}

nvmlReturn_t nvmlShutdown(void)
{
    ENTER(NULL);
    started = false;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length)
{
    ENTER(NULL);
    return copy_text(node_config(), "driver", version, length);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    ENTER(NULL);
    *count = (unsigned)node_gpu_count();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    if (index >= (unsigned)node_gpu_count())
        return NVML_ERROR_INVALID_ARGUMENT;
    devices[index][0] = (struct nvmlDevice_st){(int)index, node_gpu((int)index)};
    ENTER(devices[index]);
    *device = devices[index];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    for (int gpu = 0; gpu < node_gpu_count(); gpu++)
        if (strcmp(json_string_value(json_object_get(node_gpu(gpu), "uuid")), uuid) == 0)
            return nvmlDeviceGetHandleByIndex_v2((unsigned)gpu, device);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
    ENTER(device);
    return copy_text(device->config, "uuid", uuid, length);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length)
{
    ENTER(device);
    return copy_text(node_gpu(device->gpu), "name", name, length);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci)
{
    ENTER(device);
    memset(pci, 0, sizeof *pci);
    node_bus_id(device->gpu, 8, pci->busId, sizeof pci->busId);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
    ENTER(device);
    memory->total = (unsigned long long)node_number(node_gpu(device->gpu), "memory", 0);
    memory->used = (unsigned long long)node_used(device->gpu);
    memory->free = memory->total > memory->used ? memory->total - memory->used : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    ENTER(device);
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlMemory_t old = {0};
    nvmlReturn_t result = nvmlDeviceGetMemoryInfo(device, &old);
    *memory = (nvmlMemory_v2_t){
        .version = nvmlMemory_v2, .total = old.total, .free = old.free, .used = old.used};
    return result;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *infos)
{
    ENTER(device);
    struct holder holders[64];
    unsigned room = *count;
    *count = 0;
    /* With "hide_dead", memory that a dead process's children keep is listed under no pid. */
    for (int i = 0, all = node_holders(device->gpu, holders, 64); i < all; i++)
        if (!node_number(node_config(), "hide_dead", 0) || getpgid((pid_t)holders[i].pid) >= 0)
            holders[(*count)++] = holders[i];
    if (*count > room)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        infos[i] = (nvmlProcessInfo_t){.pid = holders[i].pid,
                                       .usedGpuMemory = (unsigned long long)holders[i].bytes};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                      nvmlProcessInfo_t *infos)
{
    ENTER(device);
    infos[0] = (nvmlProcessInfo_t){
        .pid = 1, .usedGpuMemory = (unsigned long long)node_number(device->config, "display", 0)};
    *count = infos[0].usedGpuMemory > 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending)
{
    ENTER(device);
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return json_object_get(device->config, "slices") ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count)
{
    ENTER(device);
    *count = 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *slice)
{
    ENTER(device);
    const json_t *config = json_array_get(json_object_get(device->config, "slices"), index);
    if (!config)
        return NVML_ERROR_NOT_FOUND;
    *slice = &devices[device->gpu][1 + index];
    **slice = (struct nvmlDevice_st){device->gpu, config};
    return NVML_SUCCESS;
}
