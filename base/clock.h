/* Times are seconds in a double. INFINITY is a deadline that never comes. */
#pragma once

#include <time.h>

static inline double clock_read(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + ((double)now.tv_nsec / 1e9);
}

static inline double clock_now(void)
{
    return clock_read(CLOCK_MONOTONIC);
}

/* The CPU time that this thread has used. */
static inline double clock_cpu_time(void)
{
    return clock_read(CLOCK_THREAD_CPUTIME_ID);
}

static inline struct timespec clock_timespec(double seconds)
{
    time_t whole = (time_t)seconds;
    return (struct timespec){whole, (long)((seconds - (double)whole) * 1e9)};
}
