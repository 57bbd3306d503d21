// Holds our declarations of NVML, CUDA, cuBLAS and NCCL against NVIDIA's headers. If this compiles,
// every function agrees in its arguments' number, kind and size, and in the size of what they
// point to; and every struct and constant agrees too.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-reserved-identifier,cert-dcl*)
#define __CUDA_RUNTIME_H__ // keeps out the C++ overloads, so that each name is one function
#include <cstddef>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <jansson.h>
#include <nccl.h>
#include <nvml.h>
#include <type_traits>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

extern "C" {
#include "health/gpus/nvidia.h"
}

namespace
{
template <class Ours, class Theirs> constexpr bool same_value()
{
    if constexpr (std::is_same_v<Ours, nv_fabric>)
        return std::is_same_v<Theirs, nvmlGpuFabricInfoV_t>; // versioned; we ask for version 2
    else if constexpr (std::is_pointer_v<Ours> != std::is_pointer_v<Theirs>)
        return false;
    else if constexpr (std::is_void_v<std::remove_pointer_t<Ours>>)
        return true; // an opaque handle
    else if constexpr (std::is_pointer_v<Ours>)
        return same_value<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
    else
        return sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs> &&
               std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
}

template <class R, class... A, class S, class... B>
constexpr bool same_call(R (*)(A...), S (*)(B...))
{
    return same_value<R, S>() && (same_value<A, B>() && ...);
}

static_assert(!same_value<int *, long *>() && !same_value<nc_id *, ncclUniqueId>());
} // namespace

#define SAME_CALL(result, name, ...)                                                               \
    static_assert(same_call(static_cast<result (*)(__VA_ARGS__)>(nullptr), &name), #name);
// NOLINTEND(bugprone-macro-parentheses,bugprone-reserved-identifier,cert-dcl*)
NVML_FUNCTIONS(SAME_CALL, SAME_CALL)
CUDART_FUNCTIONS(SAME_CALL, SAME_CALL)
CUDA_DRIVER_FUNCTIONS(SAME_CALL, SAME_CALL)
NCCL_FUNCTIONS(SAME_CALL, SAME_CALL)

#define SAME_FIELD(ours, field, theirs, their_field)                                               \
    static_assert(offsetof(ours, field) == offsetof(theirs, their_field) &&                        \
                  sizeof(ours::field) == sizeof(theirs::their_field))
SAME_FIELD(nv_pci, bus_id, nvmlPciInfo_t, busId);
SAME_FIELD(nv_load, gpu, nvmlUtilization_t, gpu);
SAME_FIELD(nv_memory, total, nvmlMemory_t, total);
SAME_FIELD(nv_memory, free, nvmlMemory_t, free);
SAME_FIELD(nv_memory, used, nvmlMemory_t, used);
SAME_FIELD(nv_memory_v2, version, nvmlMemory_v2_t, version);
SAME_FIELD(nv_memory_v2, total, nvmlMemory_v2_t, total);
SAME_FIELD(nv_memory_v2, free, nvmlMemory_v2_t, free);
SAME_FIELD(nv_memory_v2, used, nvmlMemory_v2_t, used);
static_assert(offsetof(nv_event, device) == offsetof(nvmlEventData_t, device));
SAME_FIELD(nv_event, type, nvmlEventData_t, eventType);
SAME_FIELD(nv_event, data, nvmlEventData_t, eventData);
SAME_FIELD(nv_field, id, nvmlFieldValue_t, fieldId);
SAME_FIELD(nv_field, result, nvmlFieldValue_t, nvmlReturn);
SAME_FIELD(nv_field, value, nvmlFieldValue_t, value);
SAME_FIELD(nv_field, scope, nvmlFieldValue_t, scopeId);
SAME_FIELD(nv_field, type, nvmlFieldValue_t, valueType);
SAME_FIELD(nv_fabric, cluster, nvmlGpuFabricInfo_v2_t, clusterUuid);
SAME_FIELD(nv_fabric, status, nvmlGpuFabricInfo_v2_t, status);
SAME_FIELD(nv_fabric, state, nvmlGpuFabricInfo_v2_t, state);
SAME_FIELD(nv_fabric, health, nvmlGpuFabricInfo_v2_t, healthMask);
SAME_FIELD(nv_process_v1, pid, nvmlProcessInfo_v1_t, pid);
SAME_FIELD(nv_process_v1, bytes, nvmlProcessInfo_v1_t, usedGpuMemory);
SAME_FIELD(nv_process, pid, nvmlProcessInfo_t, pid);
SAME_FIELD(nv_process, bytes, nvmlProcessInfo_t, usedGpuMemory);

#define SAME(ours, theirs)                                                                         \
    static_assert(static_cast<long long>(ours) == static_cast<long long>(theirs))
SAME(NV_SUCCESS, NVML_SUCCESS);
SAME(NV_NOT_SUPPORTED, NVML_ERROR_NOT_SUPPORTED);
SAME(NV_NO_PERMISSION, NVML_ERROR_NO_PERMISSION);
SAME(NV_DRIVER_NOT_LOADED, NVML_ERROR_DRIVER_NOT_LOADED);
SAME(NV_VERSION_MISMATCH, NVML_ERROR_LIB_RM_VERSION_MISMATCH);
SAME(NV_TIMEOUT, NVML_ERROR_TIMEOUT);
SAME(NV_XID_EVENT, nvmlEventTypeXidCriticalError);
SAME(NV_UNCORRECTED, NVML_MEMORY_ERROR_TYPE_UNCORRECTED);
SAME(NV_SINCE_LOAD, NVML_VOLATILE_ECC);
SAME(NV_RECOVERY_ACTION, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
SAME(NV_VALUE_UNSIGNED, NVML_VALUE_TYPE_UNSIGNED_INT);
SAME(NV_NVLINK_REPLAYS, NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL);
SAME(NV_NVLINK_RECOVERIES, NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL);
SAME(NV_PCIE_REPLAYS, NVML_FI_DEV_PCIE_REPLAY_COUNTER);
SAME(NV_PCIE_FATAL_ERRORS, NVML_FI_DEV_PCIE_COUNT_FATAL_ERROR);
SAME(NV_NVLINK5_RECEIVE_ERRORS, NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS);
SAME(NV_NVLINK5_RECOVERIES, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS);
SAME(NV_MODE_PROHIBITED, NVML_COMPUTEMODE_PROHIBITED);
SAME(NV_CLOCK_SM, NVML_CLOCK_SM);
SAME(NV_TEMPERATURE_GPU, NVML_TEMPERATURE_GPU);
SAME(NV_P2P_NVLINK, NVML_P2P_CAPS_INDEX_NVLINK);
SAME(NV_SLOWED_BY_HEAT,
     nvmlClocksEventReasonSwThermalSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown);
SAME(NV_SLOWED_BY_BRAKE, nvmlClocksThrottleReasonHwPowerBrakeSlowdown);
SAME(NV_FABRIC_V2, nvmlGpuFabricInfo_v2);
SAME(sizeof(nv_fabric), sizeof(nvmlGpuFabricInfo_v2_t));
SAME(NV_FABRIC_NONE, NVML_GPU_FABRIC_STATE_NOT_SUPPORTED);
SAME(NV_FABRIC_COMPLETED, NVML_GPU_FABRIC_STATE_COMPLETED);
SAME(NV_FABRIC_NOT_STARTED, NVML_GPU_FABRIC_STATE_NOT_STARTED);
SAME(NV_FABRIC_IN_PROGRESS, NVML_GPU_FABRIC_STATE_IN_PROGRESS);
SAME(NV_FABRIC_DEGRADED,
     NVML_GPU_FABRIC_HEALTH_MASK_DEGRADED_BW_TRUE << NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_DEGRADED_BW |
         NVML_GPU_FABRIC_HEALTH_MASK_ROUTE_UNHEALTHY_TRUE
             << NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY);
SAME(NV_ACTION_RESET, NVML_GPU_RECOVERY_ACTION_GPU_RESET);
SAME(NV_ACTION_REBOOT, NVML_GPU_RECOVERY_ACTION_NODE_REBOOT);
SAME(NV_ACTION_DRAIN_P2P, NVML_GPU_RECOVERY_ACTION_DRAIN_P2P);
SAME(NV_ACTION_DRAIN_AND_RESET, NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET);
SAME(NV_P2P_READ, NVML_P2P_CAPS_INDEX_READ);
SAME(NV_LINK_TO_SWITCH, NVML_NVLINK_DEVICE_TYPE_SWITCH);
SAME(NV_MEMORY_V2, nvmlMemory_v2);
SAME(NV_TEXT_SIZE, NVML_DEVICE_UUID_V2_BUFFER_SIZE);
SAME(NV_TEXT_SIZE, NVML_DEVICE_NAME_V2_BUFFER_SIZE);
SAME(CU_SUCCESS, cudaSuccess);
SAME(CU_DRIVER_TOO_OLD, cudaErrorInsufficientDriver);
SAME(CU_NO_DEVICE, cudaErrorNoDevice);
SAME(CU_NOT_READY, cudaErrorNotReady);
SAME(CU_HOST_TO_DEVICE, cudaMemcpyHostToDevice);
SAME(CU_DEVICE_TO_HOST, cudaMemcpyDeviceToHost);
SAME(CU_BLOCKING_STREAM, cudaStreamDefault);
SAME(NC_SUCCESS, ncclSuccess);
SAME(NC_IN_PROGRESS, ncclInProgress);
SAME(NC_SUM, ncclSum);
SAME(NC_FLOAT32, ncclFloat32);
SAME(NV_ACROSS_SOCKETS, NVML_TOPOLOGY_SYSTEM);

// Only a CUDA build of torch brings this header, so test_real_libraries.py compiles this part.
#ifdef WITH_CUBLAS
#include <cublas_v2.h>
// C++ has a second function of this name, for CUDA 10's parameters.
constexpr auto gemm_ex = static_cast<cublasStatus_t (*)(
    cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void *, const void *,
    cudaDataType, int, const void *, cudaDataType, int, const void *, void *, cudaDataType, int,
    cublasComputeType_t, cublasGemmAlgo_t)>(&cublasGemmEx);
#define cublasGemmEx *gemm_ex
CUBLAS_FUNCTIONS(SAME_CALL, SAME_CALL)
SAME(CB_PLAIN, CUBLAS_OP_N);
SAME(CB_TRANSPOSED, CUBLAS_OP_T);
SAME(CB_FLOAT32, CUDA_R_32F);
SAME(CB_FLOAT16, CUDA_R_16F);
SAME(CB_SUM_IN_FLOAT32, CUBLAS_COMPUTE_32F);
SAME(CB_ANY_ALGORITHM, CUBLAS_GEMM_DEFAULT);
SAME(0, CUBLAS_STATUS_SUCCESS);
#endif
