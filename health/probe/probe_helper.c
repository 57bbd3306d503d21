/* One rank of the probe: verifies every element of an all-reduce, then has it measured. */
#include "health/gpus/nccl_log.h"
#include "health/gpus/nvml.h"
#include "health/probe/probe.h"
#include "health/probe/probe_session.h"

struct buffers {
    float *send;
    float *receive;
    size_t count;
};

/* Measures like nccl-tests: warm up, barrier, queue all rounds, wait once, and take the mean. */

#define MOST_ROUNDS 20
#define MOST_SLICES 120
#define COPY_ROUNDS 4

enum collective { ALL_REDUCE = 0, ALL_GATHER = 1, REDUCE_SCATTER = 2, BROADCAST = 3 };

static void enqueue(const struct session *session, const struct buffers *buffers,
                    enum collective collective, int rounds)
{
    size_t share = buffers->count / (size_t)session->ranks / 4 *
                   4; /* NCCL is faster on multiples of 16 bytes */
    for (int i = 0; i < rounds; i++) {
        if (collective == ALL_REDUCE)
            NCCL_CALL(session, ncclAllReduce, buffers->send, buffers->receive, buffers->count,
                      NC_FLOAT32, NC_SUM, session->comm, session->stream);
        else if (collective == ALL_GATHER)
            NCCL_CALL(session, ncclAllGather, buffers->send, buffers->receive, share, NC_FLOAT32,
                      session->comm, session->stream);
        else if (collective == REDUCE_SCATTER)
            NCCL_CALL(session, ncclReduceScatter, buffers->send, buffers->receive, share,
                      NC_FLOAT32, NC_SUM, session->comm, session->stream);
        else
            NCCL_CALL(session, ncclBroadcast, buffers->send, buffers->receive, buffers->count,
                      NC_FLOAT32, 0, session->comm, session->stream);
    }
}

static double timed(const struct session *session, const struct buffers *buffers,
                    enum collective collective, int rounds)
{
    double start = clock_now();
    enqueue(session, buffers, collective, rounds);
    session_wait(session);
    return fmax(clock_now() - start, 1e-9) / rounds;
}

/* Gives the seconds that one round took. */
static double measure_all_reduce(const struct session *session, const struct buffers *buffers,
                                 int rounds)
{
    return timed(session, buffers, ALL_REDUCE, rounds);
}

static double measure(struct session *session, const struct buffers *buffers,
                      enum collective collective)
{
    /* NCCL connects at the first use of each algorithm. A slow link then gets fewer rounds, so that
     * a measurement stays near a second. */
    timed(session, buffers, collective, 1);
    double slowest = session_greatest(session, timed(session, buffers, collective, 1));
    return timed(session, buffers, collective, (int)fmax(2, fmin(MOST_ROUNDS, 1 / slowest)));
}

static json_t *measure_smaller_sizes(struct session *session, const struct buffers *buffers)
{
    json_t *rows = json_array();
    for (size_t bytes = 4096; bytes < buffers->count * sizeof(float); bytes *= 16) {
        struct buffers part = {buffers->send, buffers->receive, bytes / sizeof(float)};
        json_array_append_new(rows, json_pack("{sI sf}", "bytes", (json_int_t)bytes, "seconds",
                                              measure(session, &part, ALL_REDUCE)));
    }
    return rows;
}

/* NVML is started first, so that the GPU is still at work when it is read. */
static json_t *read_under_load(struct session *session, const struct buffers *buffers,
                               double seconds)
{
    struct nvml nvml;
    struct error err;
    nv_device device;
    const char *uuid = field_text(session->request, "uuid");
    bool readable = nvml_load(&nvml, &err) == 0 && nvml.nvmlInit_v2() == NV_SUCCESS &&
                    NVML_TRY(&nvml, nvmlDeviceGetHandleByUUID, uuid, &device) == NV_SUCCESS;
    json_t *load = json_object();
    enqueue(session, buffers, ALL_REDUCE,
            (int)fmax(2, fmin(2 * MOST_ROUNDS, 0.1 / session_greatest(session, seconds))));
    if (readable)
        nvml_read_load(&nvml, device, load);
    session_wait(session);
    return load;
}

static json_t *measure_collectives(struct session *session, const struct buffers *buffers)
{
    static const char *const names[] = {[ALL_GATHER] = "all-gather",
                                        [REDUCE_SCATTER] = "reduce-scatter",
                                        [BROADCAST] = "broadcast"};
    json_t *busbw = json_object();
    for (enum collective collective = ALL_GATHER; collective <= BROADCAST; collective++) {
        double factor = collective == BROADCAST ? 1 : (session->ranks - 1.0) / session->ranks;
        double seconds = session_greatest(session, measure(session, buffers, collective));
        json_object_set_new(
            busbw, names[collective],
            json_real((double)(buffers->count * sizeof(float)) / seconds / 1e9 * factor));
    }
    return busbw;
}

/* One rank at a time: GPUs behind one PCI switch share its link to the host. */
static void measure_copies(struct session *session, const struct buffers *buffers, json_t *result)
{
    size_t bytes = buffers->count * sizeof(float);
    void *pinned;
    CUDA_CALL(session, cudaMallocHost, &pinned, bytes);
    for (int turn = 0; turn < session->ranks; turn++) {
        session_least(session, 0);
        for (int up = 0; turn == session->rank && up < 2; up++) {
            double start = clock_now();
            for (int i = 0; i < COPY_ROUNDS; i++)
                CUDA_CALL(session, cudaMemcpy, up ? (void *)buffers->receive : pinned,
                          up ? pinned : (void *)buffers->receive, bytes,
                          up ? CU_HOST_TO_DEVICE : CU_DEVICE_TO_HOST);
            json_object_set_new(
                result, up ? "to_gpu_gbps" : "to_host_gbps",
                json_real((double)bytes * COPY_ROUNDS / fmax(clock_now() - start, 1e-9) / 1e9));
        }
    }
}

static json_t *sustain(struct session *session, const struct buffers *buffers, double seconds)
{
    double wanted = field_number(session->request, "sustain");
    int rounds = (int)fmax(2, fmin(1000, wanted / 30 / session_greatest(session, seconds)));
    double best = INFINITY;
    double last = 1;
    double spent = 0;
    for (int slice = 0; slice < MOST_SLICES && spent < wanted; slice++) {
        last = session_greatest(session, measure_all_reduce(session, buffers, rounds));
        best = fmin(best, last);
        spent += last * rounds;
    }
    return json_pack("{sf sf}", "seconds", spent, "last_speed", fmin(1, best / last));
}

/* Adds to `result` what the request's depth asks for. */
static void measure_all(struct session *session, const struct buffers *buffers, json_t *result)
{
    json_int_t depth = field_int(session->request, "depth");
    channel_announce("measure");
    session_least(session, 0); /* a barrier, since the ranks finish verifying at different times */
    double seconds = measure(session, buffers, ALL_REDUCE);
    json_object_set_new(result, "seconds", json_real(seconds));
    if (depth == PROBE_TABLE)
        json_object_set_new(result, "sizes", measure_smaller_sizes(session, buffers));
    if (depth == PROBE_DEEP) {
        channel_announce("collectives");
        json_object_set_new(result, "collectives", measure_collectives(session, buffers));
        channel_announce("copies");
        measure_copies(session, buffers, result);
        channel_announce("sustain");
        json_object_set_new(result, "sustained", sustain(session, buffers, seconds));
    }
    if (depth >= PROBE_TABLE) {
        AUTO_FREE char *transports = nccl_log_words_after("] via ", " \n");
        json_object_set_new(result, "transports", encode_text(transports));
        AUTO_FREE char *nvls = nccl_log_words_after("NVLS multicast support is", " \n");
        json_object_set_new(result, "nvls", json_boolean(starts_with(nvls, "available")));
        json_object_set_new(result, "load", read_under_load(session, buffers, seconds));
    }
}

/* The pattern's period is odd, so data misplaced by a power of two is caught. Its sums stay below
 * 2^24, where floats are exact, up to 11,000 ranks. */
enum { PERIOD = 1021 * 7, CHUNK = PERIOD * 64 };

/* One chunk of the sum of what ranks `first` to `last` send. */
static float *pattern(int first, int last)
{
    int weight = 0;
    for (int rank = first; rank <= last; rank++)
        weight += rank % 64;
    float *values = xcalloc(CHUNK, sizeof *values);
    for (int i = 0; i < CHUNK; i++)
        values[i] = (float)(((last - first + 1) * ((i % 1021) + 1)) + (weight * ((i % 7) + 1)));
    return values;
}

static size_t chunk_at(const struct buffers *buffers, size_t offset)
{
    return buffers->count - offset < CHUNK ? buffers->count - offset : CHUNK;
}

static struct buffers allocate(struct session *session)
{
    channel_announce("allocate");
    size_t free_bytes = 0;
    size_t total;
    CUDA_CALL(session, cudaMemGetInfo, &free_bytes, &total);
    /* Two buffers take half of what is free: NCCL allocates its own at the first collective. */
    double room = session_least(session, (double)free_bytes) / 4;
    size_t bytes = (size_t)field_int(session->request, "bytes");
    while ((double)bytes > room && bytes > 4096)
        bytes /= 2;
    struct buffers buffers = {.count = bytes / sizeof(float)};
    CUDA_CALL(session, cudaMalloc, (void **)&buffers.send, bytes);
    CUDA_CALL(session, cudaMalloc, (void **)&buffers.receive, bytes);
    CUDA_CALL(session, cudaMemset, buffers.receive, 0xff, bytes); /* NaN, which equals no sum */
    AUTO_FREE float *values = pattern(session->rank, session->rank);
    for (size_t at = 0; at < buffers.count; at += CHUNK)
        CUDA_CALL(session, cudaMemcpy, buffers.send + at, values,
                  chunk_at(&buffers, at) * sizeof(float), CU_HOST_TO_DEVICE);
    return buffers;
}

static void verify(const struct session *session, const struct buffers *buffers)
{
    channel_announce("verify");
    measure_all_reduce(session, buffers, 1);
    AUTO_FREE float *expected = pattern(0, session->ranks - 1);
    AUTO_FREE float *got = xcalloc(CHUNK, sizeof *got);
    AUTO_FREE char *first = NULL;
    size_t wrong = 0;
    for (size_t at = 0; at < buffers->count; at += CHUNK) {
        size_t count = chunk_at(buffers, at);
        CUDA_CALL(session, cudaMemcpy, got, buffers->receive + at, count * sizeof(float),
                  CU_DEVICE_TO_HOST);
        for (size_t i = 0; i < count; i++)
            if (got[i] != expected[i] && !wrong++)
                first = xformat("element %zu is %.9g, not %.9g", at + i, got[i], expected[i]);
    }
    if (wrong)
        session_fail("wrong", "wrong sum in %zu of %zu elements; %s", wrong, buffers->count, first);
}

int probe_helper_main(void)
{
    struct session session;
    session_open(&session);
    struct buffers buffers = allocate(&session);
    verify(&session, &buffers);
    AUTO_FREE char *version = nccl_version(&session.nccl);
    json_t *result =
        json_pack("{sI ss so so}", "bytes", (json_int_t)buffers.count * (json_int_t)sizeof(float),
                  "nccl_version", version, "nccl", encode_text(dl_path(&session.nccl)), "cudart",
                  encode_text(dl_path(&session.cuda)));
    measure_all(&session, &buffers, result);
    channel_send(CHANNEL_FD, json_pack("{so}", "result", result));
    /* An orderly end lets NCCL remove its files in /dev/shm. */
    session.nccl.ncclCommDestroy(session.comm);
    session.cuda.cudaFree(buffers.send);
    session.cuda.cudaFree(buffers.receive);
    _exit(0);
}
