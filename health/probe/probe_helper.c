/* One rank of the probe: verifies every element of an all-reduce, then has it measured. */
#include "health/probe/probe.h"
#include "health/probe/probe_measure.h"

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
