/* The health readings of the stand-in NVML. One that node.json leaves out is not supported. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include "nvml_device.h"

#define READ(key, into)                                                                            \
    ENTER(device);                                                                                 \
    if (node_number(device->config, key, -1) < 0)                                                  \
        return NVML_ERROR_NOT_SUPPORTED;                                                           \
    *(into) = (__typeof__(*(into)))node_number(device->config, key, 0)

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define READING(function, type, key)                                                               \
    nvmlReturn_t function(nvmlDevice_t device, type *value)                                        \
    {                                                                                              \
        READ(key, value);                                                                          \
        return NVML_SUCCESS;                                                                       \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
READING(nvmlDeviceGetMinorNumber, unsigned, "minor")
READING(nvmlDeviceGetPersistenceMode, nvmlEnableState_t, "persistence")
READING(nvmlDeviceGetComputeMode, nvmlComputeMode_t, "compute_mode")
READING(nvmlDeviceGetCurrentClocksEventReasons, unsigned long long, "slowdown")
READING(nvmlDeviceGetMaxPcieLinkWidth, unsigned, "max_width")
READING(nvmlDeviceGetMaxPcieLinkGeneration, unsigned, "generation")
/* clang-format on */

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned *width)
{
    struct holder holder;
    READ(node_holders(device->gpu, &holder, 1) ? "width" : "idle_width", width);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor)
{
    READ("capability", major);
    *minor = *major % 10;
    *major /= 10;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *count)
{
    READ(type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && counter == NVML_VOLATILE_ECC ? "ecc"
                                                                                    : "other_ecc",
         count);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected,
                                       unsigned *uncorrected, unsigned *pending, unsigned *failed)
{
    READ("remap_pending", pending);
    *failed = (unsigned)node_number(device->config, "remap_failed", 0);
    *corrected = *uncorrected = 3; /* rows that were remapped long ago do no harm */
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values)
{
    ENTER(device);
    for (int i = 0; i < count; i++) {
        long long action = values[i].fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
                               ? node_number(device->config, "recovery", -1)
                               : -1;
        values[i].nvmlReturn = action < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        values[i].value.uiVal = (unsigned)action;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *state)
{
    unsigned up;
    READ("nvlinks_up", &up);
    *state = link < up ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return link < NVML_NVLINK_MAX_LINKS ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t device, nvmlDevice_t peer,
                                    nvmlGpuP2PCapsIndex_t what, nvmlGpuP2PStatus_t *status)
{
    ENTER(device);
    bool linked =
        node_number(device->config, "nvlinks_up", 0) && node_number(peer->config, "nvlinks_up", 0);
    *status = linked || what != NVML_P2P_CAPS_INDEX_NVLINK ? NVML_P2P_STATUS_OK
                                                           : NVML_P2P_STATUS_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *info)
{
    nvmlGpuFabricInfo_v2_t *second = (void *)info;
    if (second->version != nvmlGpuFabricInfo_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    READ("fabric", &second->state);
    second->status = NVML_SUCCESS;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *load)
{
    READ("load", &load->gpu);
    load->memory = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t device, nvmlDevice_t peer,
                                                 nvmlGpuTopologyLevel_t *level)
{
    long long own;
    READ("switch", &own);
    *level =
        own == node_number(peer->config, "switch", -1) ? NVML_TOPOLOGY_SINGLE : NVML_TOPOLOGY_NODE;
    return NVML_SUCCESS;
}
