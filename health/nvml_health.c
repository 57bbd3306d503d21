/* The health readings of one GPU. One that the card or the driver does not support is left out. */
#include "health/nvml.h"

#define MOST_NVLINKS 36

static void put_if(json_t *record, const char *key, int result, const unsigned *value)
{
    if (result == NV_SUCCESS)
        json_object_set_new(record, key, json_integer(*value));
}

static void read_memory_health(const struct nvml *nvml, nv_device device, json_t *record)
{
    unsigned long long errors = 0;
    if (NVML_TRY(nvml, nvmlDeviceGetTotalEccErrors, device, NV_UNCORRECTED, NV_SINCE_LOAD,
                 &errors) == NV_SUCCESS)
        json_object_set_new(record, "ecc_uncorrected", json_known((json_int_t)errors));
    unsigned rows[4] = {0};
    int result =
        NVML_TRY(nvml, nvmlDeviceGetRemappedRows, device, &rows[0], &rows[1], &rows[2], &rows[3]);
    put_if(record, "remap_pending", result, &rows[2]);
    put_if(record, "remap_failed", result, &rows[3]);
    struct nv_field field = {.id = NV_RECOVERY_ACTION};
    result = NVML_TRY(nvml, nvmlDeviceGetFieldValues, device, 1, &field);
    put_if(record, "recovery", result == NV_SUCCESS ? field.result : result, &field.value.small);
}

static void read_links(const struct nvml *nvml, nv_device device, json_t *record)
{
    unsigned links = 0;
    unsigned active = 0;
    for (unsigned link = 0, up = 0; link < MOST_NVLINKS; link++) {
        if (NVML_TRY(nvml, nvmlDeviceGetNvLinkState, device, link, &up) == NV_SUCCESS) {
            links++;
            active += up != 0;
        }
    }
    put_if(record, "nvlinks_active", links ? NV_SUCCESS : NV_NOT_SUPPORTED, &active);
    struct nv_fabric fabric = {.version = NV_FABRIC_V2};
    if (NVML_TRY(nvml, nvmlDeviceGetGpuFabricInfoV, device, &fabric) == NV_SUCCESS &&
        fabric.state != NV_FABRIC_NONE)
        json_object_set_new(
            record, "fabric_unready",
            json_integer(fabric.state != NV_FABRIC_COMPLETED || fabric.status != NV_SUCCESS));
}

void nvml_read_load(const struct nvml *nvml, nv_device device, json_t *record)
{
    unsigned value = 0;
    put_if(record, "pcie_width", NVML_TRY(nvml, nvmlDeviceGetCurrPcieLinkWidth, device, &value),
           &value);
    put_if(record, "pcie_max_width", NVML_TRY(nvml, nvmlDeviceGetMaxPcieLinkWidth, device, &value),
           &value);
    unsigned long long reasons = 0;
    if (NVML_TRY(nvml, nvmlDeviceGetCurrentClocksEventReasons, device, &reasons) == NV_SUCCESS ||
        NVML_TRY(nvml, nvmlDeviceGetCurrentClocksThrottleReasons, device, &reasons) == NV_SUCCESS)
        json_object_set_new(record, "slowdown", json_known((json_int_t)reasons));
}

void nvml_read_health(const struct nvml *nvml, nv_device device, json_t *record)
{
    unsigned value = 0;
    put_if(record, "minor", NVML_TRY(nvml, nvmlDeviceGetMinorNumber, device, &value), &value);
    put_if(record, "persistence", NVML_TRY(nvml, nvmlDeviceGetPersistenceMode, device, &value),
           &value);
    put_if(record, "compute_mode", NVML_TRY(nvml, nvmlDeviceGetComputeMode, device, &value),
           &value);
    put_if(record, "pcie_max_generation",
           NVML_TRY(nvml, nvmlDeviceGetMaxPcieLinkGeneration, device, &value), &value);
    int major = 0;
    int minor = 0;
    if (NVML_TRY(nvml, nvmlDeviceGetCudaComputeCapability, device, &major, &minor) == NV_SUCCESS)
        json_object_set_new(record, "capability", json_integer((10 * major) + minor));
    nvml_read_load(nvml, device, record);
    read_memory_health(nvml, device, record);
    read_links(nvml, device, record);
    json_int_t peers = 0;
    nv_device peer;
    for (unsigned index = 0, count = 0;
         nvml->nvmlDeviceGetCount_v2(&count) == NV_SUCCESS && index < count && index < 62; index++)
        if (nvml->nvmlDeviceGetHandleByIndex_v2(index, &peer) == NV_SUCCESS &&
            NVML_TRY(nvml, nvmlDeviceGetP2PStatus, device, peer, NV_P2P_NVLINK, &value) ==
                NV_SUCCESS &&
            value == 0)
            peers |= 1LL << index;
    json_object_set_new(record, "nvlink_peers", json_integer(peers));
}
