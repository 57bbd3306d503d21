/* Preloaded, this makes the wall clock jump by a year, forwards and backwards in turn, every 20 ms.
 * The real one belongs to the whole machine: no namespace has its own. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { YEAR = 365 * 24 * 60 * 60, PERIOD_NS = 20 * 1000 * 1000 };

int clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = (int)syscall(SYS_clock_gettime, clock, now);
    if (result == 0 && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        now->tv_sec += now->tv_nsec / PERIOD_NS % 2 ? YEAR : -YEAR;
    return result;
}

time_t time(time_t *copy)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (copy)
        *copy = now.tv_sec;
    return now.tv_sec;
}
