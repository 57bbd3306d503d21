/* The memory and the CPUs that this process may use: by its cgroups, of either version, and by the
 * machine. A number that could not be read is -1. */
#pragma once

#include <stdbool.h>

struct host_memory {
    long long limit;
    bool is_cgroups;      /* otherwise the limit is the machine's memory */
    long long peak;       /* of the cgroup */
    long long left;       /* with the page cache counted as free */
    long long left_under; /* the limit that leaves the least */
};

struct host_memory host_limits_memory(void);
long long host_limits_oom_kills(void);
/* `allowed`, or fewer if a cgroup's quota is lower. */
int host_limits_cpus(int allowed);
