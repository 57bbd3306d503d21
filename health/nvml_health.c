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

static void read_peers(const struct nvml *nvml, nv_device device, json_t *record)
{
    json_int_t linked = 0;
    json_t *distances = json_array();
    unsigned count = 0;
    nvml->nvmlDeviceGetCount_v2(&count);
    for (unsigned index = 0; index < count && index < 62; index++) {
        nv_device peer;
        unsigned status = 1;
        unsigned distance = NV_ACROSS_SOCKETS;
        if (nvml->nvmlDeviceGetHandleByIndex_v2(index, &peer) == NV_SUCCESS) {
            if (NVML_TRY(nvml, nvmlDeviceGetP2PStatus, device, peer, NV_P2P_NVLINK, &status) ==
                    NV_SUCCESS &&
                status == 0)
                linked |= 1LL << index;
            NVML_TRY(nvml, nvmlDeviceGetTopologyCommonAncestor, device, peer, &distance);
        }
        json_array_append_new(distances, json_integer(distance));
    }
    json_object_set_new(record, "nvlink_peers", json_integer(linked));
    json_object_set_new(record, "pcie_distances", distances);
}

void nvml_read_use(const struct nvml *nvml, nv_device device, json_t *record)
{
    unsigned minor = 0;
    struct nv_load load = {0};
    put_if(record, "minor", NVML_TRY(nvml, nvmlDeviceGetMinorNumber, device, &minor), &minor);
    put_if(record, "load", NVML_TRY(nvml, nvmlDeviceGetUtilizationRates, device, &load), &load.gpu);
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
    nvml_read_use(nvml, device, record);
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
    read_peers(nvml, device, record);
}
