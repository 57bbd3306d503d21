/* Preloaded, this puts gpulaunch's clocks ahead by one second for each byte in the file
 * $SKIPPED_SECONDS, so that a test need not wait for minutes. A process notices when it next wakes.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = (int)syscall(SYS_clock_gettime, clock, now);
    const char *path = getenv("SKIPPED_SECONDS");
    struct stat info;
    /* Python sleeps until a time that the kernel's clock would reach much later. */
    if (strcmp(program_invocation_short_name, "gpulaunch") != 0)
        return result;
    if (result == 0 && (clock == CLOCK_REALTIME || clock == CLOCK_MONOTONIC) && path &&
        stat(path, &info) == 0)
        now->tv_sec += info.st_size;
    return result;
}
