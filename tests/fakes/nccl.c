/* A stand-in for libnccl that really sums across processes, through a shared file.
 *
 * Beside faults on its calls it plays three on the stream: "transfer" (a hang, or an asynchronous
 * error), "sum" (the last element is off by the result code) and "speed" (slower by that factor).
 */
#include "cudart.h"

#include <errno.h>
#include <fcntl.h>
#include <nccl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHUNK = 1 << 18 };

struct shared {
    atomic_uint arrived;
    int gpus[MOST_GPUS];
    char hosts[MOST_GPUS][512];
    float chunks[MOST_GPUS][CHUNK];
};

struct ncclComm {
    struct shared *shared;
    int rank, ranks;
    unsigned barriers;
    unsigned involved;
    atomic_int late_error;
};

struct operation {
    ncclComm_t comm;
    const float *send;
    float *receive;
    size_t count;
    double bus_factor; /* 0 for an all-reduce; the other collectives only take their time */
};

static char last_error[256];

static ncclResult_t refuse(int result, const char *why)
{
    snprintf(last_error, sizeof last_error, "%s", why);
    return (ncclResult_t)result;
}

static void barrier(ncclComm_t comm)
{
    comm->barriers += (unsigned)comm->ranks;
    if (++comm->shared->arrived == comm->barriers)
        fake_wake(&comm->shared->arrived);
    for (unsigned seen; (seen = comm->shared->arrived) < comm->barriers;)
        fake_wait(&comm->shared->arrived, seen);
}

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const texts[] = {"no error",
                                        "unhandled cuda error",
                                        "unhandled system error",
                                        "internal error",
                                        "invalid argument",
                                        "invalid usage",
                                        "remote process exited or there was a network error"};
    return result < sizeof texts / sizeof *texts ? texts[result] : "unknown result code";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return last_error;
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = (int)node_number(node_config(), "nccl_version", NCCL_VERSION_CODE);
    return ncclSuccess;
}

static void read_settings_file(const char *path)
{
    FILE *file = fopen(path, "re");
    for (char line[1024]; file && fgets(line, sizeof line, file);) {
        char *equals = strchr(line, '=');
        *strchrnul(line, '\n') = '\0';
        if (*line != '#' && equals) {
            *equals = '\0';
            setenv(line, equals + 1, 0);
        }
    }
    if (file)
        fclose(file);
}

/* Once, at the first call that needs them, and never over a variable that is set, even if empty. */
static void read_settings(void)
{
    static bool done;
    if (done)
        return;
    done = true;
    char own[4096];
    const char *home = getenv("HOME");
    const char *chosen = getenv("NCCL_CONF_FILE");
    snprintf(own, sizeof own, "%s/.nccl.conf", home ? home : "");
    read_settings_file(chosen && *chosen ? chosen : own);
    read_settings_file("/etc/nccl.conf");
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    read_settings();
    /* Every byte counts, and some are zero or above 127. */
    for (size_t i = 0; i < sizeof id->internal; i++)
        id->internal[i] = (char)(i * 2);
    pid_t maker = getpid();
    memcpy(id->internal, &maker, sizeof maker);
    return refuse(node_fault(__func__, fake_cuda_gpu(), 0),
                  "Bootstrap : no socket interface found");
}

static struct shared *attach(const ncclUniqueId *id)
{
    pid_t maker;
    memcpy(&maker, id->internal, sizeof maker);
    for (size_t i = sizeof maker; i < sizeof id->internal; i++)
        if (id->internal[i] != (char)(i * 2))
            return NULL;
    if (kill(maker, 0) < 0 && errno == ESRCH)
        return NULL; /* the real id is a socket in the process that made it */
    char path[4096];
    const char *fabric = getenv("FAKE_GPU_FABRIC");
    snprintf(path, sizeof path, "%s/comm.%d", fabric ? fabric : node_path("."), maker);
    int fd = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0666);
    if (fd < 0)
        return NULL;
    void *shared =
        ftruncate(fd, sizeof(struct shared)) < 0
            ? MAP_FAILED
            : mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return shared == MAP_FAILED ? NULL : shared;
}

static void log_transport(const struct ncclComm *comm)
{
    const char *path = getenv("NCCL_DEBUG_FILE");
    FILE *log = path && getenv("NCCL_DEBUG") && comm->ranks > 1 ? fopen(path, "we") : NULL;
    if (!log)
        return;
    const char *without_p2p =
        getenv("NCCL_SHM_DISABLE") ? "[send] via NET/Socket/0" : "via SHM/direct";
    fprintf(log, "NCCL INFO Channel 00/0 : %d[0] -> 1[1] %s\n", comm->rank,
            getenv("NCCL_P2P_DISABLE") ? without_p2p : "via P2P/CUMEM");
    fclose(log);
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int ranks, ncclUniqueId id, int rank)
{
    read_settings();
    int gpu = fake_cuda_gpu();
    if (gpu < 0)
        return refuse(ncclUnhandledCudaError, "no device was set");
    if (rank < 0 || rank >= ranks || ranks > MOST_GPUS)
        return refuse(ncclInvalidArgument, "Invalid rank requested");
    struct shared *shared = attach(&id);
    if (!shared)
        return refuse(ncclSystemError, "socketStartConnect: Connection refused");
    ncclComm_t comm = *made = calloc(1, sizeof *comm);
    *comm = (struct ncclComm){.shared = shared, .rank = rank, .ranks = ranks};
    const char *host = getenv("NCCL_HOSTID");
    struct stat folder = {0}; /* by its inode, since each machine may mount its own at one path */
    stat(node_path("."), &folder);
    shared->gpus[rank] = gpu;
    snprintf(shared->hosts[rank], sizeof shared->hosts[rank], "%s %ju", host ? host : "",
             (uintmax_t)folder.st_ino);
    barrier(comm);
    for (int peer = 0; peer < ranks; peer++) {
        bool here = strcmp(shared->hosts[peer], shared->hosts[rank]) == 0;
        comm->involved |= 1U << (here ? shared->gpus[peer] : ANOTHER_NODE);
        if (peer != rank && shared->gpus[peer] == gpu && here)
            return refuse(ncclInvalidUsage, "Duplicate GPU detected");
    }
    int fault = node_fault(__func__, gpu, comm->involved);
    if (fault)
        return refuse(fault, "planted fault in init");
    barrier(comm);
    log_transport(comm);
    return refuse(ncclSuccess, "");
}

static void spend_link_time(const struct ncclComm *comm, double bus_bytes)
{
    double busbw = json_number_value(json_object_get(node_config(), "busbw"));
    int slower = node_fault("speed", fake_cuda_gpu(), comm->involved);
    static int operations;
    if (operations++ > node_number(node_config(), "tires_after", 1 << 30))
        busbw /= 2;
    if (busbw > 0)
        fake_cuda_spend(bus_bytes / (busbw * 1e9) * (slower ? slower : 1));
}

static void run_collective(void *argument)
{
    struct operation operation = *(struct operation *)argument;
    free(argument);
    ncclComm_t comm = operation.comm;
    int fault = node_fault("transfer", fake_cuda_gpu(), comm->involved);
    if (fault) {
        comm->late_error = (int)refuse(fault, "planted fault in transfer");
        for (;;)
            pause(); /* as a kernel does whose peer is gone */
    }
    if (operation.bus_factor > 0) {
        barrier(comm);
        spend_link_time(comm, (double)(operation.count * sizeof(float)) * operation.bus_factor);
        return;
    }
    for (size_t at = 0; at < operation.count; at += CHUNK) {
        size_t count = operation.count - at < CHUNK ? operation.count - at : CHUNK;
        memcpy(comm->shared->chunks[comm->rank], operation.send + at, count * sizeof(float));
        barrier(comm);
        memset(operation.receive + at, 0, count * sizeof(float));
        for (int peer = 0; peer < comm->ranks; peer++)
            for (size_t i = 0; i < count; i++)
                operation.receive[at + i] += comm->shared->chunks[peer][i];
        barrier(comm);
    }
    operation.receive[operation.count - 1] +=
        (float)node_fault("sum", fake_cuda_gpu(), comm->involved);
    spend_link_time(comm, (double)(operation.count * sizeof(float)) * 2 * (comm->ranks - 1) /
                              comm->ranks);
}

static ncclResult_t submit(const char *call, struct operation operation, bool float_sum,
                           cudaStream_t stream)
{
    if (!float_sum || !operation.count)
        return refuse(ncclInvalidArgument, "the stand-in only sums floats");
    if (!operation.send || !operation.receive)
        return refuse(ncclInvalidArgument, "a buffer is not a valid device pointer");
    int fault = node_fault(call, fake_cuda_gpu(), operation.comm->involved);
    if (fault)
        return refuse(fault, "planted fault in a collective");
    struct operation *queued = malloc(sizeof *queued);
    *queued = operation;
    if (fake_cuda_enqueue(stream, run_collective, queued))
        return ncclSuccess;
    free(queued);
    return refuse(ncclUnhandledCudaError, "invalid stream");
}

static float *floats(const void *device_pointer, size_t count)
{
    return fake_cuda_memory(device_pointer, count * sizeof(float));
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__,
                  (struct operation){comm, floats(send, count), floats(receive, count), count, 0},
                  type == ncclFloat32 && op == ncclSum, stream);
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__,
                  (struct operation){comm, floats(send, count),
                                     floats(receive, count * (size_t)comm->ranks), count,
                                     comm->ranks - 1},
                  type == ncclFloat32, stream);
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__,
                  (struct operation){comm, floats(send, count * (size_t)comm->ranks),
                                     floats(receive, count), count, comm->ranks - 1},
                  type == ncclFloat32 && op == ncclSum, stream);
}

ncclResult_t ncclBroadcast(const void *send, void *receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__,
                  (struct operation){comm, floats(send, count), floats(receive, count), count, 1},
                  type == ncclFloat32 && root < comm->ranks, stream);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error)
{
    if (!comm)
        return ncclInvalidArgument;
    *error = (ncclResult_t)comm->late_error;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    node_fault(__func__, fake_cuda_gpu(), comm->involved);
    munmap(comm->shared, sizeof *comm->shared);
    free(comm);
    return ncclSuccess;
}
