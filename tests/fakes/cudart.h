/* What the stand-in NCCL needs of the stand-in CUDA runtime. */
#pragma once

#include "node.h"

#include <cuda_runtime_api.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* The GPU of cudaSetDevice, or -1. */
int fake_cuda_gpu(void);
/* The memory behind a range of device addresses; NULL for a host pointer or an overrun. */
void *fake_cuda_memory(const void *device_pointer, size_t size);
/* Runs `work` later, in order, on the stream's thread. False for a stream that was never made. */
bool fake_cuda_enqueue(cudaStream_t stream, void (*work)(void *), void *argument);
/* Lets this much time pass, really or on the clock of clock.c. */
void fake_cuda_spend(double seconds);

/* Sleeps while `counter` is `seen`, for 10 ms at most. It may be in memory that processes share. */
static inline void fake_wait(atomic_uint *counter, unsigned seen)
{
    syscall(SYS_futex, counter, FUTEX_WAIT, seen, &(struct timespec){0, 10000000});
}

static inline void fake_wake(atomic_uint *counter)
{
    syscall(SYS_futex, counter, FUTEX_WAKE, MOST_GPUS);
}
