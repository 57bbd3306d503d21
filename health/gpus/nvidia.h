/* What we use of NVML, the CUDA runtime and driver, cuBLAS and NCCL.
 *
 * They are declared here and opened with dlopen, so that one binary builds without CUDA, and tests
 * the same libraries that torch loads. Only re-executed helpers with deadlines call them, because
 * any call may hang. Of CUDA we use only calls with scalar arguments, which are the same in every
 * release. tests/unit/health/gpus/declarations.cc compares all this with NVIDIA's headers. */
#pragma once

#include "base/json.h"

enum {
    NV_SUCCESS = 0,
    NV_NOT_SUPPORTED = 3,
    NV_NO_PERMISSION = 4,
    NV_DRIVER_NOT_LOADED = 9,
    NV_TIMEOUT = 10,
    NV_VERSION_MISMATCH = 18,
    NV_XID_EVENT = 0x8,
    NV_MEMORY_V2 = 0x02000028,
    NV_TEXT_SIZE = 96,
    NV_UNCORRECTED = 1,
    NV_SINCE_LOAD = 0,
    NV_RECOVERY_ACTION = 230,
    NV_VALUE_UNSIGNED = 1,
    NV_NVLINK_REPLAYS = 52,
    NV_NVLINK_RECOVERIES = 59,
    NV_PCIE_REPLAYS = 94,
    NV_PCIE_FATAL_ERRORS = 180,
    NV_NVLINK5_RECEIVE_ERRORS = 208,
    NV_NVLINK5_RECOVERIES = 215,
    NV_MODE_PROHIBITED = 2,
    NV_CLOCK_SM = 1,
    NV_TEMPERATURE_GPU = 0,
    NV_P2P_READ = 0,
    NV_P2P_NVLINK = 2,
    NV_LINK_TO_SWITCH = 2,
    NV_ACROSS_SOCKETS = 50, /* the farthest of the PCIe distances */
    NV_SLOWED_BY_HEAT = 0x20 | 0x40,
    NV_SLOWED_BY_BRAKE = 0x80, /* not 0x8 alone, which also shows while the clocks change */
    NV_FABRIC_V2 = 0x02000024,
    NV_FABRIC_NONE = 0,
    NV_FABRIC_NOT_STARTED = 1,
    NV_FABRIC_IN_PROGRESS = 2,
    NV_FABRIC_COMPLETED = 3,
    NV_FABRIC_DEGRADED = 0x01 | 0x10, /* in the health mask: less bandwidth, or a bad route */
    NV_ACTION_RESET = 1,
    NV_ACTION_REBOOT = 2,
    NV_ACTION_DRAIN_P2P = 3,
    NV_ACTION_DRAIN_AND_RESET = 4,
    NV_ACTION_RECOVER_IMEX = 5,
};

typedef void *nv_device;
typedef void *nv_event_set;

struct nv_event {
    nv_device device;
    unsigned long long type, data;
    unsigned gpu_instance, compute_instance;
};

struct nv_pci {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

struct nv_memory {
    unsigned long long total, free, used;
};

struct nv_memory_v2 {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

struct nv_field {
    unsigned id, scope;
    long long timestamp, latency;
    int type, result;
    union {
        unsigned small;
        unsigned long long large;
    } value;
};

struct nv_fabric {
    unsigned version;
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
    unsigned health;
};

struct nv_load {
    unsigned gpu, memory;
};

struct nv_process_v1 {
    unsigned pid;
    unsigned long long bytes;
};

struct nv_process {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
};

enum {
    CU_SUCCESS = 0,
    CU_DRIVER_TOO_OLD = 35,
    CU_NO_DEVICE = 100,
    CU_NOT_READY = 600,
    CU_HOST_TO_DEVICE = 1,
    CU_DEVICE_TO_HOST = 2,
    CU_BLOCKING_STREAM = 0,
};

typedef void *cu_stream;
typedef void *cu_event;

enum {
    CB_PLAIN = 0,
    CB_TRANSPOSED = 1,
    CB_FLOAT32 = 0,
    CB_FLOAT16 = 2,
    CB_SUM_IN_FLOAT32 = 68,
    CB_ANY_ALGORITHM = -1
};

typedef void *cb_handle;

enum { NC_SUCCESS = 0, NC_IN_PROGRESS = 7, NC_SUM = 0, NC_FLOAT32 = 7 };

typedef void *nc_comm;

struct nc_id {
    unsigned char bytes[128];
};

/* Each function is listed once, with its result, its name and its parameters. A library that lacks
 * a required one cannot be loaded. The pointer to a missing optional one is NULL. */
/* clang-format off */
#define NVML_FUNCTIONS(REQUIRED, OPTIONAL) \
    REQUIRED(int, nvmlInit_v2, void) \
    REQUIRED(const char *, nvmlErrorString, int) \
    REQUIRED(int, nvmlDeviceGetCount_v2, unsigned *) \
    REQUIRED(int, nvmlDeviceGetHandleByIndex_v2, unsigned, nv_device *) \
    REQUIRED(int, nvmlDeviceGetUUID, nv_device, char *, unsigned) \
    OPTIONAL(int, nvmlSystemGetDriverVersion, char *, unsigned) \
    OPTIONAL(int, nvmlDeviceGetName, nv_device, char *, unsigned) \
    OPTIONAL(int, nvmlDeviceGetPciInfo_v3, nv_device, struct nv_pci *) \
    OPTIONAL(int, nvmlDeviceGetMemoryInfo, nv_device, struct nv_memory *) \
    OPTIONAL(int, nvmlDeviceGetMemoryInfo_v2, nv_device, struct nv_memory_v2 *) \
    OPTIONAL(int, nvmlSystemGetProcessName, unsigned, char *, unsigned) \
    OPTIONAL(int, nvmlDeviceGetDisplayActive, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetNumaNodeId, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetComputeRunningProcesses, nv_device, unsigned *, struct nv_process_v1 *) \
    OPTIONAL(int, nvmlDeviceGetComputeRunningProcesses_v2, nv_device, unsigned *, struct nv_process *) \
    OPTIONAL(int, nvmlDeviceGetComputeRunningProcesses_v3, nv_device, unsigned *, struct nv_process *) \
    OPTIONAL(int, nvmlDeviceGetGraphicsRunningProcesses, nv_device, unsigned *, struct nv_process_v1 *) \
    OPTIONAL(int, nvmlDeviceGetGraphicsRunningProcesses_v2, nv_device, unsigned *, struct nv_process *) \
    OPTIONAL(int, nvmlDeviceGetGraphicsRunningProcesses_v3, nv_device, unsigned *, struct nv_process *) \
    OPTIONAL(int, nvmlDeviceGetMPSComputeRunningProcesses_v2, nv_device, unsigned *, struct nv_process *) \
    OPTIONAL(int, nvmlDeviceGetMPSComputeRunningProcesses_v3, nv_device, unsigned *, struct nv_process *) \
    OPTIONAL(int, nvmlDeviceGetHandleByUUID, const char *, nv_device *) \
    OPTIONAL(int, nvmlEventSetCreate, nv_event_set *) \
    OPTIONAL(int, nvmlDeviceRegisterEvents, nv_device, unsigned long long, nv_event_set) \
    OPTIONAL(int, nvmlEventSetWait, nv_event_set, struct nv_event *, unsigned) \
    OPTIONAL(int, nvmlEventSetWait_v2, nv_event_set, struct nv_event *, unsigned) \
    OPTIONAL(int, nvmlSystemGetCudaDriverVersion_v2, int *) \
    OPTIONAL(int, nvmlDeviceGetMinorNumber, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetPersistenceMode, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetComputeMode, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetCudaComputeCapability, nv_device, int *, int *) \
    OPTIONAL(int, nvmlDeviceGetTotalEccErrors, nv_device, int, int, unsigned long long *) \
    OPTIONAL(int, nvmlDeviceGetRemappedRows, nv_device, unsigned *, unsigned *, unsigned *, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetRetiredPagesPendingStatus, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetFieldValues, nv_device, int, struct nv_field *) \
    OPTIONAL(int, nvmlDeviceGetCurrentClocksEventReasons, nv_device, unsigned long long *) \
    OPTIONAL(int, nvmlDeviceGetCurrentClocksThrottleReasons, nv_device, unsigned long long *) \
    OPTIONAL(int, nvmlDeviceGetCurrPcieLinkWidth, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetCurrPcieLinkGeneration, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetClockInfo, nv_device, int, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetTemperature, nv_device, int, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetEnforcedPowerLimit, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetPowerManagementDefaultLimit, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetMaxPcieLinkWidth, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetMaxPcieLinkGeneration, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetNvLinkState, nv_device, unsigned, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetNvLinkRemotePciInfo_v2, nv_device, unsigned, struct nv_pci *) \
    OPTIONAL(int, nvmlDeviceGetNvLinkRemoteDeviceType, nv_device, unsigned, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetP2PStatus, nv_device, nv_device, int, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetGpuFabricInfoV, nv_device, struct nv_fabric *) \
    OPTIONAL(int, nvmlDeviceGetUtilizationRates, nv_device, struct nv_load *) \
    OPTIONAL(int, nvmlDeviceGetTopologyCommonAncestor, nv_device, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceSetCpuAffinity, nv_device) \
    OPTIONAL(int, nvmlDeviceGetMigMode, nv_device, unsigned *, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetMaxMigDeviceCount, nv_device, unsigned *) \
    OPTIONAL(int, nvmlDeviceGetMigDeviceHandleByIndex, nv_device, unsigned, nv_device *)

#define CUDART_FUNCTIONS(REQUIRED, OPTIONAL) \
    REQUIRED(int, cudaGetDeviceCount, int *) \
    REQUIRED(int, cudaSetDevice, int) \
    REQUIRED(int, cudaMemGetInfo, size_t *, size_t *) \
    REQUIRED(int, cudaMalloc, void **, size_t) \
    OPTIONAL(int, cudaMallocHost, void **, size_t) \
    OPTIONAL(int, cudaRuntimeGetVersion, int *) \
    OPTIONAL(int, cudaDriverGetVersion, int *) \
    REQUIRED(int, cudaFree, void *) \
    REQUIRED(int, cudaMemset, void *, int, size_t) \
    REQUIRED(int, cudaMemcpy, void *, const void *, size_t, int) \
    REQUIRED(int, cudaStreamCreateWithFlags, cu_stream *, unsigned) \
    REQUIRED(int, cudaStreamQuery, cu_stream) \
    REQUIRED(int, cudaEventCreate, cu_event *) \
    REQUIRED(int, cudaEventRecord, cu_event, cu_stream) \
    REQUIRED(int, cudaEventElapsedTime, float *, cu_event, cu_event) \
    REQUIRED(const char *, cudaGetErrorString, int)

#define CUDA_DRIVER_FUNCTIONS(REQUIRED, OPTIONAL) \
    REQUIRED(int, cuInit, unsigned) \
    REQUIRED(int, cuDeviceGetCount, int *) \
    REQUIRED(int, cuDeviceGet, int *, int) \
    REQUIRED(int, cuDeviceGetPCIBusId, char *, int, int)

#define CUBLAS_FUNCTIONS(REQUIRED, OPTIONAL) \
    REQUIRED(int, cublasCreate_v2, cb_handle *) \
    REQUIRED(int, cublasSetStream_v2, cb_handle, cu_stream) \
    REQUIRED(int, cublasGemmEx, cb_handle, int, int, int, int, int, const void *, const void *, int, int, \
             const void *, int, int, const void *, void *, int, int, int, int)

#define NCCL_FUNCTIONS(REQUIRED, OPTIONAL) \
    REQUIRED(int, ncclGetVersion, int *) \
    REQUIRED(int, ncclGetUniqueId, struct nc_id *) \
    REQUIRED(int, ncclCommInitRank, nc_comm *, int, struct nc_id, int) \
    REQUIRED(int, ncclCommGetAsyncError, nc_comm, int *) \
    REQUIRED(int, ncclCommDestroy, nc_comm) \
    REQUIRED(int, ncclAllReduce, const void *, void *, size_t, int, int, nc_comm, cu_stream) \
    OPTIONAL(int, ncclAllGather, const void *, void *, size_t, int, nc_comm, cu_stream) \
    OPTIONAL(int, ncclReduceScatter, const void *, void *, size_t, int, int, nc_comm, cu_stream) \
    OPTIONAL(int, ncclBroadcast, const void *, void *, size_t, int, int, nc_comm, cu_stream) \
    OPTIONAL(int, ncclGroupStart, void) \
    OPTIONAL(int, ncclGroupEnd, void) \
    OPTIONAL(int, ncclSend, const void *, size_t, int, int, nc_comm, cu_stream) \
    OPTIONAL(int, ncclRecv, void *, size_t, int, int, nc_comm, cu_stream) \
    REQUIRED(const char *, ncclGetErrorString, int) \
    OPTIONAL(const char *, ncclGetLastError, nc_comm)
/* clang-format on */

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration, not an expression */
#define DL_POINTER(result, name, ...) result (*name)(__VA_ARGS__);

struct nvml {
    NVML_FUNCTIONS(DL_POINTER, DL_POINTER)
    unsigned process_stride; /* bytes between entries of a process list */
};

struct cudart {
    CUDART_FUNCTIONS(DL_POINTER, DL_POINTER)
};

struct cuda_driver {
    CUDA_DRIVER_FUNCTIONS(DL_POINTER, DL_POINTER)
};

struct cublas {
    CUBLAS_FUNCTIONS(DL_POINTER, DL_POINTER)
};

struct nccl {
    NCCL_FUNCTIONS(DL_POINTER, DL_POINTER)
};

/* With no `file`, these search for one. The exit code EXIT_NOT_FOUND means that there is none. */
int nvml_load(struct nvml *nvml, struct error *err);
int cuda_driver_load(struct cuda_driver *driver, struct error *err);
int cudart_load(struct cudart *cudart, const char *file, struct error *err);
int cublas_load(struct cublas *cublas, const char *file, struct error *err);
int nccl_load(struct nccl *nccl, const char *file, struct error *err);
/* The file from which one of these structs was loaded. */
const char *dl_path(const void *table);
/* "2.28.9". */
char *nccl_version(const struct nccl *nccl);

/* The distinct words after `marker` in a log, joined by spaces. A word stops at any of `ends`. */
char *log_words_after(const char *log, const char *marker, const char *ends);

/* These three are in nvml_helpers.c. The first starts NVML, and returns NULL if it finds no GPU. */
nv_device nvml_open_device(const char *uuid);
/* Moves this process to the CPUs near the GPU, if it can. `device` may be NULL. */
bool nvml_move_near(nv_device device);
/* Returns the readings of struct rank_result, which change under load. `device` may be NULL. */
json_t *nvml_read_under_load(nv_device device);
