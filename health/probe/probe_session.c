#include "health/probe/probe_session.h"

#include "health/gpus/nccl_log.h"
#include "health/probe/probe.h"

#include <sched.h>

void session_fail(const char *flag, const char *format, ...)
{
    FORMAT_ARGUMENTS(text, format);
    json_t *message = json_pack("{so}", "error", encode_text(text));
    if (flag)
        json_object_set_new(message, flag, json_true());
    fflush(NULL);
    channel_send(CHANNEL_FD, message);
    /* Exiting now would make the peers report broken connections before this is read. */
    char byte;
    while (read(CHANNEL_FD, &byte, 1) > 0)
        ;
    _exit(1);
}

/* A library that we found by ourselves may not be the job's, so it is not a fault if it is too new
 * for the driver. */
static const char *flag_if_too_new(const struct session *session, const char *library, bool too_new)
{
    return too_new && !*field_text(session->request, library) ? "missing" : NULL;
}

void session_check_cuda(const struct session *session, const char *call, int result)
{
    if (result != CU_SUCCESS)
        session_fail(flag_if_too_new(session, "cudart", result == CU_DRIVER_TOO_OLD),
                     "%s: %s (CUDA error %d)", call, session->cuda.cudaGetErrorString(result),
                     result);
}

void session_check_nccl(const struct session *session, const char *call, int result)
{
    const struct nccl *nccl = &session->nccl;
    /* With NCCL_COMM_BLOCKING=0 in the user's environment, any call may return early. */
    while (result == NC_IN_PROGRESS &&
           nccl->ncclCommGetAsyncError(session->comm, &result) == NC_SUCCESS)
        sched_yield();
    if (result == NC_SUCCESS)
        return;
    const char *detail = nccl->ncclGetLastError ? nccl->ncclGetLastError(session->comm) : NULL;
    bool detailed = detail && *detail;
    session_fail(flag_if_too_new(session, "nccl",
                                 detailed && strstr(detail, "driver version is insufficient")),
                 "%s: %s%s%s", call, nccl->ncclGetErrorString(result),
                 detailed ? "\nNCCL says: " : "", detailed ? detail : "");
}

void session_wait(const struct session *session)
{
    int result;
    while ((result = session->cuda.cudaStreamQuery(session->stream)) == CU_NOT_READY) {
        int late = NC_SUCCESS;
        NCCL_CALL(session, ncclCommGetAsyncError, session->comm, &late);
        session_check_nccl(session, "ncclCommGetAsyncError", late);
        sched_yield();
    }
    session_check_cuda(session, "cudaStreamQuery", result);
}

static json_t *gather(struct session *session, json_t *offer)
{
    channel_send(CHANNEL_FD, json_pack("{so}", "offer", offer));
    json_auto_t *reply = channel_receive(&session->channel);
    if (!reply)
        _exit(1);
    return json_incref(json_object_get(reply, "offers"));
}

double session_least(struct session *session, double value)
{
    json_auto_t *offers = gather(session, json_real(value));
    for (size_t i = 0; i < json_array_size(offers); i++)
        value = fmin(value, json_number_value(json_array_get(offers, i)));
    return value;
}

double session_greatest(struct session *session, double value)
{
    return -session_least(session, -value);
}

static void load_libraries(struct session *session)
{
    struct error err;
    channel_announce("load");
    if (cudart_load(&session->cuda, field_text(session->request, "cudart"), &err) < 0 ||
        nccl_load(&session->nccl, field_text(session->request, "nccl"), &err) < 0)
        session_fail(err.exit_code == EXIT_NOT_FOUND ? "missing" : NULL, "%s", err.text);
    bool complete = session->cuda.cudaMallocHost && session->nccl.ncclAllGather &&
                    session->nccl.ncclReduceScatter && session->nccl.ncclBroadcast;
    if (field_int(session->request, "depth") == PROBE_DEEP && !complete)
        session_fail("missing", "the libraries do not have the functions that --deep needs");
}

static void open_device(struct session *session)
{
    channel_announce("device");
    int device = (int)field_int(session->request, "device");
    int count = 0;
    CUDA_CALL(session, cudaGetDeviceCount, &count);
    if (device >= count)
        session_fail(NULL, "it should be cuda:%d, but CUDA sees %d device%s", device, count,
                     plural((size_t)count));
    CUDA_CALL(session, cudaSetDevice, device);
    /* A blocking stream waits for earlier copies and fills, which may still run after their calls
     * return. */
    CUDA_CALL(session, cudaStreamCreateWithFlags, &session->stream, CU_BLOCKING_STREAM);
}

/* NCCL always reads /etc/nccl.conf, once, into those variables that are not set. So we keep these
 * empty until NCCL has read the file, and then remove them: for some names an empty value is not
 * the same as none. */
static void leave_out_settings(struct session *session)
{
    const json_t *names = json_object_get(session->request, "without");
    if (json_array_size(names))
        NCCL_CALL(session, ncclGetUniqueId, &(struct nc_id){0});
    for (size_t i = 0; i < json_array_size(names); i++)
        unsetenv(json_string_value(json_array_get(names, i)));
}

static void connect_ranks(struct session *session)
{
    struct nc_id id = {0};
    json_t *offer = json_array();
    if (session->rank == 0) {
        NCCL_CALL(session, ncclGetUniqueId, &id);
        for (size_t i = 0; i < sizeof id.bytes; i++)
            json_array_append_new(offer, json_integer(id.bytes[i]));
    }
    json_auto_t *offers = gather(session, offer);
    for (size_t i = 0; i < sizeof id.bytes; i++)
        id.bytes[i] =
            (unsigned char)json_integer_value(json_array_get(json_array_get(offers, 0), i));
    NCCL_CALL(session, ncclCommInitRank, &session->comm, session->ranks, id, session->rank);
}

void session_open(struct session *session)
{
    *session = (struct session){.channel = {.fd = CHANNEL_FD}};
    if (!(session->request = channel_receive(&session->channel)))
        _exit(1);
    session->rank = (int)field_int(session->request, "rank");
    session->ranks = (int)field_int(session->request, "ranks");
    if (field_int(session->request, "depth") >= PROBE_TABLE)
        nccl_log_capture();
    load_libraries(session);
    open_device(session);
    channel_announce("init");
    leave_out_settings(session);
    connect_ranks(session);
}
