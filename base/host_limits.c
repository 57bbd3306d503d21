#include "base/host_limits.h"

#include "base/file.h"

#define CGROUPS "/sys/fs/cgroup"
#define NO_LIMIT (1LL << 60) /* version 1 writes a huge number for "max" */

struct cgroup_version {
    const char *line; /* of /proc/self/cgroup */
    const char *mount;
    const char *events, *limit, *peak;
    const char *anonymous, *shared; /* in memory.stat */
};

static const struct cgroup_version versions[] = {
    {":memory:", CGROUPS "/memory", "memory.oom_control", "memory.limit_in_bytes",
     "memory.max_usage_in_bytes", "total_rss ", "total_shmem "},
    {"0::", CGROUPS, "memory.events", "memory.max", "memory.peak", "anon ", "shmem "},
};

static bool go_up(char *folder, const char *mount)
{
    if (strlen(folder) <= strlen(mount))
        return false;
    *strrchr(folder, '/') = '\0';
    return true;
}

static char *find_folder(const char *line, const char *mount)
{
    AUTO_FREE char *lines = file_read("/proc/self/cgroup");
    const char *path = lines ? strstr(lines, line) : NULL;
    path = path ? path + strlen(line) : NULL;
    return path ? xformat("%s%.*s", mount, (int)strcspn(path, "\n"), path) : NULL;
}

/* The nearest that accounts for memory. A container often sees its own at the mount's root. */
static char *memory_cgroup(const struct cgroup_version **found)
{
    for (*found = versions; *found < versions + COUNT_OF(versions); ++*found) {
        AUTO_FREE char *folder = find_folder((*found)->line, (*found)->mount);
        for (bool more = folder; more; more = go_up(folder, (*found)->mount))
            if (file_number(folder, (*found)->events, "oom_kill ") >= 0)
                return xstrdup(folder);
    }
    return NULL;
}

long long host_limits_oom_kills(void)
{
    const struct cgroup_version *version;
    AUTO_FREE char *folder = memory_cgroup(&version);
    return folder ? file_number(folder, version->events, "oom_kill ") : -1;
}

struct host_memory host_limits_memory(void)
{
    const struct cgroup_version *version;
    AUTO_FREE char *folder = memory_cgroup(&version);
    long long machine = (long long)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    long long available = file_number("/proc", "meminfo", "MemAvailable:");
    struct host_memory memory = {.limit = NO_LIMIT,
                                 .peak = folder ? file_number(folder, version->peak, "") : -1,
                                 .left = available < 0 ? -1 : available * 1024,
                                 .left_under = machine};
    for (bool more = folder; more; more = go_up(folder, version->mount)) {
        long long limit = file_number(folder, version->limit, "");
        if (limit < 0 || limit >= NO_LIMIT)
            continue;
        memory.limit = limit < memory.limit ? limit : memory.limit;
        long long used = file_number(folder, "memory.stat", version->anonymous) +
                         file_number(folder, "memory.stat", version->shared);
        if (used >= 0 && limit - used < memory.left) {
            memory.left = limit > used ? limit - used : 0;
            memory.left_under = limit;
        }
    }
    memory.is_cgroups = memory.limit < NO_LIMIT;
    memory.limit = memory.is_cgroups ? memory.limit : machine;
    return memory;
}

int host_limits_cpus(int allowed)
{
    static const struct {
        const char *line, *mount, *quota, *period, *before_period;
    } quotas[] = {
        {":cpu:", CGROUPS "/cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us", ""},
        {":cpu,cpuacct:", CGROUPS "/cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us", ""},
        {"0::", CGROUPS, "cpu.max", "cpu.max", " "},
    };
    double cpus = allowed;
    for (size_t i = 0; i < COUNT_OF(quotas); i++) {
        AUTO_FREE char *folder = find_folder(quotas[i].line, quotas[i].mount);
        for (bool more = folder; more; more = go_up(folder, quotas[i].mount)) {
            long long quota = file_number(folder, quotas[i].quota, "");
            long long period = file_number(folder, quotas[i].period, quotas[i].before_period);
            if (quota > 0 && period > 0)
                cpus = fmin(cpus, ceil((double)quota / (double)period));
        }
    }
    return (int)cpus;
}
