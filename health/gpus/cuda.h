/* What we use of the CUDA runtime and driver: only calls with scalar arguments, which are the same
 * in every release. tests/unit/declarations.cc compares it with the real headers. */
#pragma once

#include "health/gpus/dl.h"

enum {
    CU_SUCCESS = 0,
    CU_DRIVER_TOO_OLD = 35,
    CU_NOT_READY = 600,
    CU_HOST_TO_DEVICE = 1,
    CU_DEVICE_TO_HOST = 2,
    CU_BLOCKING_STREAM = 0,
};

typedef void *cu_stream;

/* clang-format off */
#define CUDART_FUNCTIONS(X) \
    X(REQUIRED, int, cudaGetDeviceCount, (int *)) \
    X(REQUIRED, int, cudaSetDevice, (int)) \
    X(REQUIRED, int, cudaMemGetInfo, (size_t *, size_t *)) \
    X(REQUIRED, int, cudaMalloc, (void **, size_t)) \
    X(OPTIONAL, int, cudaMallocHost, (void **, size_t)) \
    X(OPTIONAL, int, cudaRuntimeGetVersion, (int *)) \
    X(OPTIONAL, int, cudaDriverGetVersion, (int *)) \
    X(REQUIRED, int, cudaFree, (void *)) \
    X(REQUIRED, int, cudaMemset, (void *, int, size_t)) \
    X(REQUIRED, int, cudaMemcpy, (void *, const void *, size_t, int)) \
    X(REQUIRED, int, cudaStreamCreateWithFlags, (cu_stream *, unsigned)) \
    X(REQUIRED, int, cudaStreamQuery, (cu_stream)) \
    X(REQUIRED, const char *, cudaGetErrorString, (int))

#define CUDA_DRIVER_FUNCTIONS(X) \
    X(REQUIRED, int, cuInit, (unsigned)) \
    X(REQUIRED, int, cuDeviceGetCount, (int *)) \
    X(REQUIRED, int, cuDeviceGet, (int *, int)) \
    X(REQUIRED, int, cuDeviceGetPCIBusId, (char *, int, int))
/* clang-format on */

struct cudart {
    CUDART_FUNCTIONS(DL_POINTER)
};

struct cuda_driver {
    CUDA_DRIVER_FUNCTIONS(DL_POINTER)
};

/* With no `file`, the loader's. Exit code EXIT_NOT_FOUND means that there is none. */
int cudart_load(struct cudart *cudart, const char *file, struct error *err);
int cuda_driver_load(struct cuda_driver *driver, struct error *err);
