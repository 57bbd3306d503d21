/* What we use of NCCL. tests/unit/declarations.cc compares it with the real nccl.h. */
#pragma once

#include "health/gpus/cuda.h"

enum { NC_SUCCESS = 0, NC_IN_PROGRESS = 7, NC_SUM = 0, NC_FLOAT32 = 7 };

typedef void *nc_comm;

struct nc_id {
    unsigned char bytes[128];
};

/* clang-format off */
#define NCCL_FUNCTIONS(X) \
    X(REQUIRED, int, ncclGetVersion, (int *)) \
    X(REQUIRED, int, ncclGetUniqueId, (struct nc_id *)) \
    X(REQUIRED, int, ncclCommInitRank, (nc_comm *, int, struct nc_id, int)) \
    X(REQUIRED, int, ncclCommGetAsyncError, (nc_comm, int *)) \
    X(REQUIRED, int, ncclCommDestroy, (nc_comm)) \
    X(REQUIRED, int, ncclAllReduce, (const void *, void *, size_t, int, int, nc_comm, cu_stream)) \
    X(OPTIONAL, int, ncclAllGather, (const void *, void *, size_t, int, nc_comm, cu_stream)) \
    X(OPTIONAL, int, ncclReduceScatter, (const void *, void *, size_t, int, int, nc_comm, cu_stream)) \
    X(OPTIONAL, int, ncclBroadcast, (const void *, void *, size_t, int, int, nc_comm, cu_stream)) \
    X(REQUIRED, const char *, ncclGetErrorString, (int)) \
    X(OPTIONAL, const char *, ncclGetLastError, (nc_comm))
/* clang-format on */

struct nccl {
    NCCL_FUNCTIONS(DL_POINTER)
};

/* With no `file`, the loader's. Exit code EXIT_NOT_FOUND means that there is none. */
int nccl_load(struct nccl *nccl, const char *file, struct error *err);
/* "2.28.9". */
char *nccl_version(const struct nccl *nccl);
