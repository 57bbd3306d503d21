/* A probe rank's GPU, NCCL communicator and channel to the supervisor. This runs in a helper
 * that has nothing else to do, so any failure is sent to the supervisor and ends the process. */
#pragma once

#include "base/channel.h"
#include "health/gpus/nccl.h"

struct session {
    struct channel channel;
    json_t *request;
    int rank;
    int ranks;
    struct cudart cuda;
    struct nccl nccl;
    nc_comm comm;
    cu_stream stream;
};

#define CUDA_CALL(session, function, ...)                                                          \
    session_check_cuda(session, #function, (session)->cuda.function(__VA_ARGS__))
#define NCCL_CALL(session, function, ...)                                                          \
    session_check_nccl(session, #function, (session)->nccl.function(__VA_ARGS__))

/* Reads the request, loads the libraries, opens the GPU and connects to the other ranks. */
void session_open(struct session *session);
/* `flag`, if not NULL, is set to true in the error message. */
_Noreturn void session_fail(const char *flag, const char *format, ...) PRINTF_LIKE(2, 3);
void session_check_cuda(const struct session *session, const char *call, int result);
void session_check_nccl(const struct session *session, const char *call, int result);
/* Waits for the stream, watching for errors that NCCL reports only on request. */
void session_wait(const struct session *session);
/* The least and the greatest of all ranks' values. Each is also a barrier. */
double session_least(struct session *session, double value);
double session_greatest(struct session *session, double value);
