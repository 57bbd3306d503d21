/* One rank of the probe. It verifies every element of an all-reduce, then measures like nccl-tests:
 * warm up, barrier, queue all rounds, and wait once. The job's ranks import meanwhile, and may
 * preempt this process or a peer before a launch. That lengthens only one round, so each is timed
 * on the GPU, and the median is taken. nccl-tests does that with --per_iter_timing. It reports the
 * mean of the ranks, and so do we, since our limits come from its published figures.
 *
 * With PROBE_LOAD it starts no NCCL, and runs the load test in place of all that. */
#include "base/channel.h"
#include "health/gpus/nvidia.h"
#include "health/probe/probe.h"

#include <sched.h>

#define MOST_ROUNDS 20
#define PAIR_BYTES (64UL << 20)
#define PASSES 2 /* over the pairs and the copies; the better one counts */
#define COPY_ROUNDS 4
#define FAST_ROUND 0.05 /* seconds; below this there is time for a larger size */

/* The whole process is one rank. */
static json_t *request;
static int rank, ranks, depth;
static struct cudart cuda;
static struct nccl nccl;
static struct cublas cublas;
static cb_handle handle;
static nc_comm comm;
static cu_stream stream;
static cu_event events[MOST_ROUNDS + 1];
static float *sent, *received; /* on the GPU */
static int peer = -1;          /* with which it exchanges data now */
static nv_device loaded;       /* its GPU, during the load test */
static size_t capacity;        /* of each, in bytes */
static size_t buffer_bytes;    /* the part of it that is used */

#define CUDA_CALL(function, ...) check_cuda(#function, cuda.function(__VA_ARGS__))
#define NCCL_CALL(function, ...) check_nccl(#function, nccl.function(__VA_ARGS__))

/* `flag`, if not NULL, is set to true in the error message. */
PRINTF_LIKE(2, 3)
static _Noreturn void fail(const char *flag, const char *format, ...)
{
    FORMAT_ARGUMENTS(text, format);
    json_int_t xid = field_int(nvml_read_under_load(loaded), "xid");
    if (xid >= 0)
        text = xformat("%s; the driver reported Xid %lld", text, xid);
    json_t *message = json_pack("{so si}", "error", encode_text(text), "peer", peer);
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
static const char *flag_if_too_new(const char *library, bool too_new)
{
    return too_new && !*field_text(request, library) ? "missing" : NULL;
}

static void check_cuda(const char *call, int result)
{
    if (result != CU_SUCCESS)
        fail(flag_if_too_new("cudart", result == CU_DRIVER_TOO_OLD), "%s: %s (CUDA error %d)", call,
             cuda.cudaGetErrorString(result), result);
}

static void check_nccl(const char *call, int result)
{
    /* With NCCL_COMM_BLOCKING=0 in the user's environment, any call may return early. */
    while (result == NC_IN_PROGRESS && nccl.ncclCommGetAsyncError(comm, &result) == NC_SUCCESS)
        sched_yield();
    if (result == NC_SUCCESS)
        return;
    const char *detail = "";
    if (nccl.ncclGetLastError)
        detail = or_empty(nccl.ncclGetLastError(comm));
    fail(flag_if_too_new("nccl", strstr(detail, "driver version is insufficient")), "%s: %s%s%s",
         call, nccl.ncclGetErrorString(result), *detail ? "\nNCCL says: " : "", detail);
}

/* Waits for the stream, watching for errors that NCCL reports only on request. */
static void await_stream(void)
{
    int result;
    while ((result = cuda.cudaStreamQuery(stream)) == CU_NOT_READY) {
        int late = NC_SUCCESS;
        if (comm)
            NCCL_CALL(ncclCommGetAsyncError, comm, &late);
        check_nccl("ncclCommGetAsyncError", late);
        sched_yield();
    }
    check_cuda("cudaStreamQuery", result);
}

/* Returns one field of the answer to all ranks' offers. */
static json_t *gather(json_t *offer, const char *field)
{
    channel_send(CHANNEL_FD, json_pack("{so sf}", "offer", offer, "sum", json_real_value(offer)));
    json_t *reply = channel_request();
    if (!reply)
        _exit(1);
    return json_object_get(reply, field);
}

/* The greatest of all ranks' values. It is also a barrier. */
static double greatest(double value)
{
    return json_number_value(gather(json_real(value), "offer"));
}

static double mean(double value)
{
    return json_number_value(gather(json_real(value), "sum")) / ranks;
}

static void load_libraries(void)
{
    struct error err;
    channel_announce("load");
    if (cudart_load(&cuda, field_text(request, "cudart"), &err) < 0 ||
        (depth != PROBE_LOAD && nccl_load(&nccl, field_text(request, "nccl"), &err) < 0))
        fail(err.exit_code == EXIT_NOT_FOUND ? "missing" : NULL, "%s", err.text);
    if (depth == PROBE_LOAD && cublas_load(&cublas, field_text(request, "cublas"), &err) < 0)
        fail("missing", "%s", err.text);
    if (depth == PROBE_DEEP && !(cuda.cudaMallocHost && nccl.ncclSend)) /* the newest of them */
        fail("missing", "the libraries do not have the functions that --deep needs");
}

static void open_device(void)
{
    channel_announce("device");
    int device = (int)field_int(request, "device");
    int count = 0;
    int result = cuda.cudaGetDeviceCount(&count);
    /* CUDA ignores the first card of its list that it cannot use, and all later ones. So the ranks
     * of those leave the report to the rank of that card. */
    bool is_counted = result == CU_SUCCESS || result == CU_NO_DEVICE;
    while (is_counted && device > count)
        pause();
    check_cuda("cudaGetDeviceCount", result);
    if (device == count)
        fail(NULL, "nvidia-smi shows it, but CUDA does not");
    CUDA_CALL(cudaSetDevice, device);
    /* A blocking stream waits for earlier copies and fills, which may still run after their calls
     * return. */
    CUDA_CALL(cudaStreamCreateWithFlags, &stream, CU_BLOCKING_STREAM);
    FOR_ARRAY (event, events, COUNT_OF(events))
        CUDA_CALL(cudaEventCreate, event);
}

/* NCCL always reads /etc/nccl.conf, once, into those variables that are not set. So we keep these
 * empty until NCCL has read the file, and then remove them: for some names an empty value is not
 * the same as none. */
static void leave_out_settings(void)
{
    const json_t *names = json_object_get(request, "without");
    if (json_array_size(names))
        NCCL_CALL(ncclGetUniqueId, &(struct nc_id){0});
    for (size_t i = 0; i < json_array_size(names); i++)
        unsetenv(json_string_value(json_array_get(names, i)));
}

static void connect_ranks(void)
{
    struct nc_id id = {0};
    json_t *offer = json_array();
    if (rank == 0) {
        NCCL_CALL(ncclGetUniqueId, &id);
        FOR_ARRAY (byte, id.bytes, COUNT_OF(id.bytes))
            json_array_append_new(offer, json_integer(*byte));
    }
    offer = gather(offer, "offer");
    for (size_t i = 0; i < sizeof id.bytes; i++)
        id.bytes[i] = (unsigned char)json_integer_value(json_array_get(offer, i));
    NCCL_CALL(ncclCommInitRank, &comm, ranks, id, rank);
}

/* The pattern's period is odd, so data misplaced by a power of two is caught. Its sums stay below
 * 2^24, where floats are exact, up to 11,000 ranks. */
enum { PERIOD = 1021 * 7, CHUNK = PERIOD * 64 };

/* One chunk of the sum of what ranks `first` to `last` send. */
static float *pattern(int first, int last)
{
    int weight = 0;
    for (int sender = first; sender <= last; sender++)
        weight += sender % 64;
    float *values = xcalloc(CHUNK, sizeof *values);
    for (int i = 0; i < CHUNK; i++)
        values[i] = (float)(((last - first + 1) * ((i % 1021) + 1)) + (weight * ((i % 7) + 1)));
    return values;
}

/* Fills the start of `sent` with copies of the chunk. */
static void upload(const void *chunk, size_t chunk_bytes, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += chunk_bytes)
        CUDA_CALL(cudaMemcpy, (char *)sent + at, chunk, MIN(bytes - at, chunk_bytes),
                  CU_HOST_TO_DEVICE);
}

/* Says how the start of `received` differs from copies of the chunk, or returns NULL. */
static char *compare(const float *chunk, size_t length, size_t count)
{
    AUTO_FREE float *got = xcalloc(length, sizeof *got);
    AUTO_FREE char *first = NULL;
    size_t wrong = 0;
    for (size_t at = 0; at < count; at += length) {
        size_t part = MIN(count - at, length);
        CUDA_CALL(cudaMemcpy, got, received + at, part * sizeof *got, CU_DEVICE_TO_HOST);
        if (memcmp(got, (const char *)chunk, part * sizeof *got) == 0) /* many times faster */
            continue;
        for (size_t i = 0; i < part; i++)
            if (got[i] != chunk[i] && !wrong++)
                first = xformat("element %zu is %.9g, not %.9g", at + i, got[i], chunk[i]);
    }
    return wrong ? xformat("%zu of %zu elements; %s", wrong, count, first) : NULL;
}

/* Fails unless `received` begins with the sum of what ranks `first` to `last` send. */
static void verify(int first, int last, size_t bytes)
{
    AUTO_FREE float *expected = pattern(first, last);
    AUTO_FREE char *wrong = compare(expected, CHUNK, bytes / sizeof(float));
    if (wrong)
        fail("wrong", "wrong %s in %s", peer < 0 ? "sum" : "data", wrong);
}

static void allocate(void)
{
    channel_announce("allocate");
    size_t free_bytes = 0;
    size_t total;
    CUDA_CALL(cudaMemGetInfo, &free_bytes, &total);
    /* Two buffers take half of what is free: NCCL allocates its own at the first collective. */
    double least_free = -greatest(-(double)free_bytes);
    capacity = (size_t)MAX(field_int(request, "bytes"), field_int(request, "most_bytes"));
    while ((double)capacity > least_free / 4 && capacity > 4096)
        capacity /= 2;
    buffer_bytes = MIN(capacity, (size_t)field_int(request, "bytes"));
    CUDA_CALL(cudaMalloc, (void **)&sent, capacity);
    CUDA_CALL(cudaMalloc, (void **)&received, capacity);
    CUDA_CALL(cudaMemset, received, 0xff, buffer_bytes); /* NaN, which equals no sum */
}

enum collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, EXCHANGE };

static void exchange(size_t count)
{
    check_nccl("ncclGroupStart", nccl.ncclGroupStart());
    NCCL_CALL(ncclSend, sent, count, NC_FLOAT32, peer, comm, stream);
    NCCL_CALL(ncclRecv, received, count, NC_FLOAT32, peer, comm, stream);
    check_nccl("ncclGroupEnd", nccl.ncclGroupEnd());
}

static void enqueue(enum collective collective, size_t bytes, int rounds)
{
    size_t count = bytes / sizeof(float);
    size_t share = count / (size_t)ranks / 4 * 4; /* NCCL is faster on multiples of 16 bytes */
    for (int i = 0; i < rounds; i++) {
        if (collective == ALL_REDUCE)
            NCCL_CALL(ncclAllReduce, sent, received, count, NC_FLOAT32, NC_SUM, comm, stream);
        else if (collective == ALL_GATHER)
            NCCL_CALL(ncclAllGather, sent, received, share, NC_FLOAT32, comm, stream);
        else if (collective == REDUCE_SCATTER)
            NCCL_CALL(ncclReduceScatter, sent, received, share, NC_FLOAT32, NC_SUM, comm, stream);
        else if (collective == BROADCAST)
            NCCL_CALL(ncclBroadcast, sent, received, count, NC_FLOAT32, 0, comm, stream);
        else if (peer >= 0)
            exchange(count);
    }
}

/* Returns the mean seconds of a round, by the host's clock. */
static double timed(enum collective collective, size_t bytes, int rounds)
{
    double start = clock_now();
    enqueue(collective, bytes, rounds);
    await_stream();
    return fmax(clock_now() - start, 1e-9) / rounds;
}

/* How many rounds fit into `wanted` seconds on the slowest rank, if one takes `seconds` here. */
static int rounds_in(double wanted, double seconds, int most)
{
    return (int)fmax(2, fmin(most, wanted / greatest(seconds)));
}

/* From this event to the next. */
static double seconds_after(int event)
{
    float milliseconds = 0;
    CUDA_CALL(cudaEventElapsedTime, &milliseconds, events[event], events[event + 1]);
    return fmax(milliseconds / 1e3, 1e-9);
}

/* It sorts them. Of two in the middle it returns the less. */
static double median(double *values, int count)
{
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return values[(count - 1) / 2];
}

/* Returns the median seconds of a round. Of two it is the shorter, since the first includes the
 * wait for the last peer to begin. */
static double measure(enum collective collective, size_t bytes)
{
    /* NCCL connects at the first use of each algorithm. A slow link then gets fewer rounds, so that
     * a measurement stays near a second. */
    timed(collective, bytes, 1);
    int most = bytes > PROBE_BYTES || collective == EXCHANGE ? MOST_ROUNDS / 4 : MOST_ROUNDS;
    int rounds = rounds_in(1, timed(collective, bytes, 1), most);
    CUDA_CALL(cudaEventRecord, events[0], stream);
    for (int i = 0; i < rounds; i++) {
        enqueue(collective, bytes, 1);
        CUDA_CALL(cudaEventRecord, events[i + 1], stream);
    }
    await_stream();
    double seconds[MOST_ROUNDS];
    for (int i = 0; i < rounds; i++)
        seconds[i] = seconds_after(i);
    return median(seconds, rounds);
}

static json_t *measure_smaller_sizes(void)
{
    json_t *rows = json_array();
    for (size_t bytes = 4096; bytes < buffer_bytes; bytes *= 16)
        json_array_append_new(rows, json_pack("{sI sf}", "bytes", (json_int_t)bytes, "seconds",
                                              mean(measure(ALL_REDUCE, bytes))));
    return rows;
}

/* NVML is started first, so that the GPU is still at work when it is read. A link may need a moment
 * to leave its idle state, so it is read again at the end. */
static json_t *read_under_load(double seconds)
{
    nv_device device = nvml_open_device(field_text(request, "uuid"));
    enqueue(ALL_REDUCE, buffer_bytes, rounds_in(0.1, seconds, 2 * MOST_ROUNDS));
    json_t *load = nvml_read_under_load(device);
    await_stream();
    json_auto_t *again = nvml_read_under_load(device);
    static const char *const keys[] = {"pcie_width", "pcie_generation"};
    FOR_ARRAY (key, keys, COUNT_OF(keys))
        if (field_int(again, *key) > field_int(load, *key))
            json_object_set(load, *key, json_object_get(again, *key));
    return load;
}

static json_t *measure_collectives(void)
{
    static const char *const names[] = {[ALL_GATHER] = "all-gather",
                                        [REDUCE_SCATTER] = "reduce-scatter",
                                        [BROADCAST] = "broadcast"};
    channel_announce("collectives");
    json_t *busbw = json_object();
    for (enum collective collective = ALL_GATHER; collective <= BROADCAST; collective++) {
        double factor = collective == BROADCAST ? 1 : (ranks - 1.0) / ranks;
        double seconds = greatest(measure(collective, buffer_bytes));
        json_object_set_new(busbw, names[collective],
                            json_real((double)buffer_bytes / seconds / 1e9 * factor));
    }
    return busbw;
}

/* One pair at a time sends both ways, while the other ranks only keep step. */
static json_t *measure_pairs(void)
{
    channel_announce("pairs");
    size_t bytes = MIN(buffer_bytes, PAIR_BYTES);
    AUTO_FREE double *best = xcalloc((size_t)ranks, sizeof *best);
    for (int turn = 0; turn < PASSES * ranks * ranks; turn++) {
        int one = turn / ranks % ranks;
        int other = turn % ranks;
        if (other >= one)
            continue;
        greatest(0);
        if (rank == one || rank == other)
            peer = one + other - rank;
        double seconds = measure(EXCHANGE, bytes);
        if (peer < 0)
            continue;
        if (best[peer] == 0)
            verify(peer, peer, bytes);
        best[peer] = fmax(best[peer], (double)bytes / seconds / 1e9);
        peer = -1;
    }
    json_t *pairs = json_array();
    FOR_ARRAY (gbps, best, ranks)
        json_array_append_new(pairs, json_real(*gbps));
    return pairs;
}

/* Returns GB/s. */
static double measure_copy(void *to, const void *from, int direction)
{
    double start = clock_now();
    for (int i = 0; i < COPY_ROUNDS; i++)
        CUDA_CALL(cudaMemcpy, to, from, buffer_bytes, direction);
    return (double)buffer_bytes * COPY_ROUNDS / fmax(clock_now() - start, 1e-9) / 1e9;
}

/* One rank at a time: GPUs behind one PCI switch share its link to the host. */
static json_t *measure_copies(void)
{
    channel_announce("copies");
    greatest(0);
    /* The kernel takes new pages from the NUMA node of the CPU that asks. */
    bool is_near = nvml_move_near(nvml_open_device(field_text(request, "uuid")));
    void *pinned;
    CUDA_CALL(cudaMallocHost, &pinned, buffer_bytes);
    double down = 0;
    double up = 0;
    for (int turn = 0; turn < PASSES * ranks; turn++) {
        greatest(0);
        if (turn % ranks != rank)
            continue;
        down = fmax(down, measure_copy(pinned, received, CU_DEVICE_TO_HOST));
        up = fmax(up, measure_copy(received, pinned, CU_HOST_TO_DEVICE));
    }
    return json_pack("{sf sf sb}", "to_host_gbps", down, "to_gpu_gbps", up, "copies_are_near",
                     is_near);
}

/* Returns the fields of struct rank_result that the request's depth asks for. */
static json_t *measure_all(void)
{
    channel_announce("measure");
    greatest(0); /* a barrier, since the ranks finish verifying at different times */
    if (capacity > buffer_bytes && greatest(timed(ALL_REDUCE, buffer_bytes, 1)) < FAST_ROUND)
        buffer_bytes = capacity;
    double seconds = mean(measure(ALL_REDUCE, buffer_bytes));
    AUTO_FREE char *version = nccl_version(&nccl);
    json_t *result = json_pack("{sI sf ss so so}", "bytes", (json_int_t)buffer_bytes, "seconds",
                               seconds, "nccl_version", version, "nccl",
                               encode_text(dl_path(&nccl)), "cudart", encode_text(dl_path(&cuda)));
    if (depth == PROBE_TABLE) {
        json_object_set_new(result, "sizes", measure_smaller_sizes());
        fields_add(result, read_under_load(seconds));
    } else if (depth == PROBE_DEEP) {
        json_object_set_new(result, "collectives", measure_collectives());
        json_object_set_new(result, "pairs", measure_pairs());
        fields_add(result, measure_copies());
    }
    return result;
}

/* The load test multiplies a square matrix of 16-bit floats with its transpose. Its values are
 * integers up to LARGEST, so every sum stays below 2^23 and is exact in whatever order it is added.
 * Its columns repeat, so the host can afford to compute the right product. */
enum { LARGEST = 31, COLUMNS = 61, SLICES = 15 };

static bool has_multiplied;

/* An error before the first product is one of a cuBLAS that does not fit this GPU or driver. */
static void check_cublas(const char *call, int result)
{
    if (result != 0)
        fail(has_multiplied ? NULL : "missing", "%s: cuBLAS error %d", call, result);
}

static uint16_t as_float16(int value)
{
    if (!value)
        return 0;
    int exponent = ilogb(value);
    int fraction = (abs(value) << (10 - exponent)) & 0x3ff;
    return (uint16_t)((value < 0 ? 0x8000 : 0) | (exponent + 15) << 10 | fraction);
}

/* Puts the matrix into `sent`, and returns the first COLUMNS columns of the product. */
static float *make_matrix(size_t side)
{
    size_t count = COLUMNS * side;
    AUTO_FREE int *values = xcalloc(count, sizeof *values);
    AUTO_FREE uint16_t *halves = xcalloc(count, sizeof *halves);
    uint64_t state = 1;
    for (size_t i = 0; i < count; i++) {
        state = state * 48271 % INT32_MAX;
        values[i] = (int)(state % ((2 * LARGEST) + 1)) - LARGEST;
        halves[i] = as_float16(values[i]);
    }
    upload(halves, count * sizeof *halves, side * side * sizeof *halves);
    float *product = xcalloc(count, sizeof *product);
    for (size_t i = 0; i < count; i++) {
        size_t row = i % side;
        int sum = 0;
        for (size_t k = 0; row < COLUMNS && k < side; k++)
            sum += values[(row * side) + k] * values[i - row + k];
        product[i] = row < COLUMNS ? (float)sum : product[i - COLUMNS];
    }
    return product;
}

/* Queues an odd number of products between two events. They are added to `received` and subtracted
 * from it in turn, so that one product is left, with the errors of all. */
static void multiply(int side, int rounds)
{
    CUDA_CALL(cudaEventRecord, events[0], stream);
    for (int i = 0; i < rounds; i++) {
        float sign = i % 2 ? -1 : 1;
        float kept = (float)(i > 0);
        check_cublas("cublasGemmEx",
                     cublas.cublasGemmEx(handle, CB_TRANSPOSED, CB_PLAIN, side, side, side, &sign,
                                         sent, CB_FLOAT16, side, sent, CB_FLOAT16, side, &kept,
                                         received, CB_FLOAT32, side, CB_SUM_IN_FLOAT32,
                                         CB_ANY_ALGORITHM));
        has_multiplied = true;
    }
    CUDA_CALL(cudaEventRecord, events[1], stream);
}

/* Returns the fields of struct rank_result for PROBE_LOAD. */
static json_t *test_under_load(void)
{
    channel_announce("compute");
    loaded = nvml_open_device(field_text(request, "uuid"));
    json_t *result = nvml_read_under_load(loaded);
    json_int_t old_errors = field_int(result, "ecc_uncorrected");
    check_cublas("cublasCreate", cublas.cublasCreate_v2(&handle));
    check_cublas("cublasSetStream", cublas.cublasSetStream_v2(handle, stream));
    size_t side = (size_t)sqrt((double)buffer_bytes / sizeof(float)) / 32 * 32;
    AUTO_FREE float *product = make_matrix(side);
    multiply((int)side, 1); /* the first loads the kernel */
    await_stream();
    greatest(0);
    double tflops[SLICES] = {0};
    double spent = 0;
    json_int_t products = 0;
    json_int_t slowdown = 0;
    AUTO_FREE char *wrong = NULL;
    for (int slice = 0, rounds = 1; slice < SLICES && !wrong; slice++) {
        multiply((int)side, rounds);
        json_t *now = nvml_read_under_load(loaded);
        /* A reason to slow down counts once two readings in a row have it. */
        slowdown |= MAX(field_int(now, "slowdown"), 0) & MAX(field_int(result, "slowdown"), 0);
        fields_add(result, now);
        await_stream();
        double seconds = seconds_after(0);
        tflops[slice] = 2 * pow((double)side, 3) * rounds / seconds / 1e12;
        spent += seconds;
        products += rounds;
        wrong = compare(product, COLUMNS * side, side * side);
        double fitting = field_number(request, "sustain") / (SLICES - 1) / (seconds / rounds);
        rounds = (int)fmin(fitting, (double)side / 2) | 1;
    }
    json_auto_t *after = nvml_read_under_load(loaded);
    if (field_int(result, "slowdown") >= 0)
        json_object_set_new(result, "slowdown", json_integer(slowdown));
    json_int_t new_errors = old_errors < 0 ? -1 : field_int(after, "ecc_uncorrected") - old_errors;
    fields_add(result, json_pack("{sf sI so sf sf sI sI}", "seconds", spent, "products", products,
                                 "wrong", encode_text(wrong), "first_tflops", median(tflops + 1, 3),
                                 "tflops", median(tflops + (SLICES / 2), SLICES - (SLICES / 2)),
                                 "new_ecc_errors", new_errors, "xid", field_int(after, "xid")));
    return result;
}

int probe_helper_main(void)
{
    request = channel_request();
    if (!request)
        _exit(1);
    rank = (int)field_int(request, "rank");
    ranks = (int)field_int(request, "ranks");
    depth = (int)field_int(request, "depth");
    load_libraries();
    open_device();
    if (depth == PROBE_LOAD) {
        allocate();
        channel_send(CHANNEL_FD, json_pack("{so}", "result", test_under_load()));
        _exit(0);
    }
    channel_announce("init");
    leave_out_settings();
    connect_ranks();
    allocate();
    AUTO_FREE float *values = pattern(rank, rank);
    upload(values, CHUNK * sizeof *values, buffer_bytes);
    channel_announce("verify");
    timed(ALL_REDUCE, buffer_bytes, 1);
    verify(0, ranks - 1, buffer_bytes);
    json_t *result = measure_all();
    fflush(NULL); /* NCCL's diagnostics */
    channel_send(CHANNEL_FD, json_pack("{so}", "result", result));
    /* An orderly end lets NCCL remove its files in /dev/shm. */
    nccl.ncclCommDestroy(comm);
    cuda.cudaFree(sent);
    cuda.cudaFree(received);
    _exit(0);
}
