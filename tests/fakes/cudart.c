/* A stand-in for libcudart. Device addresses cannot be read by the host, and work on a stream
 * finishes later. It is stricter than CUDA where CUDA would hide a mistake: nothing works before
 * cudaSetDevice, and a copy is refused while the stream is busy. */
#include "cudart.h"

#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MOST_BLOCKS = 16, QUEUE = 1024 };

static struct block {
    char *address;
    char *memory;
    size_t size;
} blocks[MOST_BLOCKS];

static struct CUstream_st {
    bool made;
    sem_t queued;
    atomic_uint begun, done;
    struct {
        void (*work)(void *);
        void *argument;
    } queue[QUEUE];
} the_stream;

static int current = -1;
static long long held;

#define ENTER()                                                                                    \
    do {                                                                                           \
        int refused =                                                                              \
            current < 0 ? cudaErrorDeviceUninitialized : node_fault(__func__, current, 0);         \
        if (refused)                                                                               \
            return (cudaError_t)refused;                                                           \
    } while (0)

int fake_cuda_gpu(void)
{
    return current;
}

void *fake_cuda_memory(const void *device_pointer, size_t size)
{
    const char *start = device_pointer;
    for (const struct block *block = blocks; block < blocks + MOST_BLOCKS; block++)
        if (block->address && start >= block->address &&
            start + size <= block->address + block->size)
            return block->memory + (start - block->address);
    return NULL;
}

void fake_cuda_spend(double seconds)
{
    void (*advance)(double);
    *(void **)&advance = dlsym(RTLD_DEFAULT, "fake_clock_advance");
    if (advance)
        advance(seconds);
    else if (seconds > 0)
        usleep((useconds_t)(seconds * 1e6));
}

const char *cudaGetErrorString(cudaError_t error)
{
    static const char *const texts[] = {
        [cudaErrorInvalidValue] = "invalid argument",
        [cudaErrorMemoryAllocation] = "out of memory",
        [cudaErrorInsufficientDriver] =
            "CUDA driver version is insufficient for CUDA runtime version",
        [cudaErrorDevicesUnavailable] = "CUDA-capable device(s) is/are busy or unavailable",
        [cudaErrorNoDevice] = "no CUDA-capable device is detected",
        [cudaErrorInvalidDevice] = "invalid device ordinal",
        [cudaErrorDeviceUninitialized] = "invalid device context",
        [cudaErrorNotReady] = "device not ready",
        [cudaErrorSystemNotReady] = "system not yet initialized",
    };
    return error < sizeof texts / sizeof *texts && texts[error] ? texts[error] : "unknown error";
}

cudaError_t cudaRuntimeGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = (int)node_number(node_config(), "cuda", CUDART_VERSION);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **pointer, size_t size)
{
    ENTER();
    *pointer = calloc(1, size);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    int gpus[MOST_GPUS];
    int fault = node_fault(__func__, -1, 0);
    if (fault)
        return (cudaError_t)fault;
    *count = node_visible(gpus);
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device)
{
    int gpus[MOST_GPUS];
    if (device < 0 || device >= node_visible(gpus))
        return cudaErrorInvalidDevice;
    current = gpus[device];
    ENTER();
    node_hold(current, held);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total)
{
    ENTER();
    long long memory = node_number(node_gpu(current), "memory", 0);
    long long left = memory - node_used(current);
    *total = (size_t)memory;
    *free_bytes = (size_t)node_number(node_gpu(current), "cuda_free", left < 0 ? 0 : left);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t size)
{
    ENTER();
    struct block *block = blocks;
    while (block < blocks + MOST_BLOCKS && block->address)
        block++;
    if (block == blocks + MOST_BLOCKS ||
        node_used(current) + (long long)size > node_number(node_gpu(current), "memory", 0))
        return cudaErrorMemoryAllocation;
    *block = (struct block){mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                            malloc(size), size};
    *pointer = block->address;
    node_hold(current, held += (long long)size);
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer)
{
    ENTER();
    for (struct block *block = blocks; block < blocks + MOST_BLOCKS; block++) {
        if (block->address && block->address == pointer) {
            munmap(block->address, block->size);
            free(block->memory);
            node_hold(current, held -= (long long)block->size);
            block->address = NULL;
            return cudaSuccess;
        }
    }
    return pointer ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaMemset(void *pointer, int value, size_t size)
{
    ENTER();
    void *memory = fake_cuda_memory(pointer, size);
    if (!memory)
        return cudaErrorInvalidValue;
    memset(memory, value, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind)
{
    ENTER();
    if (the_stream.done != the_stream.begun)
        return cudaErrorNotReady;
    bool up = kind == cudaMemcpyHostToDevice;
    void *memory = fake_cuda_memory(up ? to : from, size);
    if (!memory || fake_cuda_memory(up ? from : to, 1) || (!up && kind != cudaMemcpyDeviceToHost))
        return cudaErrorInvalidValue;
    memcpy(up ? memory : to, up ? from : memory, size);
    fake_cuda_spend((double)size / 1e9 / (double)node_number(node_gpu(current), "copy_gbps", 1000));
    return cudaSuccess;
}

static void *serve_stream(void *unused)
{
    for (;;) {
        if (sem_wait(&the_stream.queued) < 0)
            continue;
        unsigned next = the_stream.done % QUEUE;
        the_stream.queue[next].work(the_stream.queue[next].argument);
        the_stream.done++;
        fake_wake(&the_stream.done);
    }
    return unused;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    ENTER();
    pthread_t thread;
    if (flags > cudaStreamNonBlocking || the_stream.made)
        return cudaErrorInvalidValue;
    sem_init(&the_stream.queued, 0, 0);
    the_stream.made = pthread_create(&thread, NULL, serve_stream, NULL) == 0;
    *stream = &the_stream;
    return cudaSuccess;
}

bool fake_cuda_enqueue(cudaStream_t stream, void (*work)(void *), void *argument)
{
    if (stream != &the_stream || stream->begun - stream->done >= QUEUE)
        return false;
    stream->queue[stream->begun % QUEUE].work = work;
    stream->queue[stream->begun % QUEUE].argument = argument;
    stream->begun++;
    return sem_post(&stream->queued) == 0;
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    ENTER();
    if (stream != &the_stream)
        return cudaErrorInvalidResourceHandle;
    unsigned done = stream->done;
    if (done == stream->begun)
        return cudaSuccess;
    fake_wait(&stream->done, done); /* the "GPU" needs the core on which the caller spins */
    return cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    cudaError_t result;
    while ((result = cudaStreamQuery(stream)) == cudaErrorNotReady)
        ;
    return result;
}
