/* Preloaded, this makes the stand-in NCCL's time imaginary: from its first call on, the process's
 * monotonic clock moves only by what the collectives take. A test of the bandwidth arithmetic is
 * then exact however busy the machine is. */
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void fake_clock_advance(double seconds);

static atomic_llong nanoseconds;

void fake_clock_advance(double seconds)
{
    nanoseconds += 1 + (long long)(seconds * 1e9);
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
    long long imagined = nanoseconds;
    if (clock != CLOCK_MONOTONIC || !imagined)
        return (int)syscall(SYS_clock_gettime, clock, now);
    *now = (struct timespec){imagined / 1000000000, imagined % 1000000000};
    return 0;
}
