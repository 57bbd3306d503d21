#include "health/ranks/oom.h"

#include "base/file.h"

#include <sys/statvfs.h>

#define CGROUPS "/sys/fs/cgroup"
#define NO_LIMIT (1LL << 60) /* version 1 writes a huge number for "max" */

struct cgroup_version {
    const char *line; /* of /proc/self/cgroup */
    const char *mount;
    const char *events, *limit, *peak;
};

static const struct cgroup_version versions[] = {
    {":memory:", CGROUPS "/memory", "memory.oom_control", "memory.limit_in_bytes",
     "memory.max_usage_in_bytes"},
    {"0::", CGROUPS, "memory.events", "memory.max", "memory.peak"},
};

static long long number_in(const char *folder, const char *file, const char *label)
{
    AUTO_FREE char *content = file_read("%s/%s", folder, file);
    const char *at = content ? strstr(content, label) : NULL;
    char *end;
    long long number = at ? strtoll(at + strlen(label), &end, 10) : -1;
    return at && end != at + strlen(label) ? number : -1;
}

static bool go_up(char *folder, const struct cgroup_version *version)
{
    if (strlen(folder) <= strlen(version->mount))
        return false;
    *strrchr(folder, '/') = '\0';
    return true;
}

/* The nearest that accounts for memory. A container often sees its own at the mount's root. */
static char *own_cgroup(const struct cgroup_version **found)
{
    AUTO_FREE char *lines = file_read("/proc/self/cgroup");
    for (size_t i = 0; lines && i < COUNT_OF(versions); i++) {
        const char *path = strstr(lines, versions[i].line);
        if (!path)
            continue;
        path += strlen(versions[i].line);
        AUTO_FREE char *folder =
            xformat("%s%.*s", versions[i].mount, (int)strcspn(path, "\n"), path);
        *found = &versions[i];
        do {
            if (number_in(folder, versions[i].events, "oom_kill ") >= 0)
                return xstrdup(folder);
        } while (go_up(folder, &versions[i]));
    }
    return NULL;
}

struct oom_counters oom_read(void)
{
    const struct cgroup_version *version;
    AUTO_FREE char *folder = own_cgroup(&version);
    if (folder)
        return (struct oom_counters){number_in(folder, version->events, "oom_kill "), -1};
    return (struct oom_counters){-1, number_in("/proc", "vmstat", "\noom_kill ")};
}

static void add_limit_and_peak(struct text *text)
{
    const struct cgroup_version *version;
    AUTO_FREE char *folder = own_cgroup(&version);
    if (!folder)
        return;
    long long peak = number_in(folder, version->peak, "");
    long long limit = NO_LIMIT;
    do {
        long long here = number_in(folder, version->limit, "");
        limit = here >= 0 && here < limit ? here : limit;
    } while (go_up(folder, version));
    if (limit < NO_LIMIT)
        text_printf(text, "; the limit is %s", show_size((uint64_t)limit).text);
    else
        text_printf(text, "; the machine has %s",
                    show_size((uint64_t)(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))).text);
    if (peak >= 0)
        text_printf(text, ", and the peak was %s", show_size((uint64_t)peak).text);
}

void oom_explain(struct text *text, struct oom_counters before)
{
    struct oom_counters now = oom_read();
    if (now.cgroup_kills > before.cgroup_kills || now.host_kills > before.host_kills) {
        text_printf(text,
                    "the kernel's OOM killer killed a process %s during the job: host RAM ran out, "
                    "not GPU memory",
                    now.cgroup_kills >= 0 ? "in this cgroup" : "on this machine");
        add_limit_and_peak(text);
    } else if (now.cgroup_kills >= 0 || now.host_kills >= 0) {
        text_printf(text, "the kernel counted no out-of-memory kill, so a person, a scheduler or a "
                          "daemon such as earlyoom sent the signal");
    } else {
        text_printf(text, "the kernel's out-of-memory counters cannot be read here; the usual "
                          "cause is host RAM, so see dmesg");
    }
}

void shm_describe(struct text *text)
{
    struct statvfs shm;
    if (statvfs("/dev/shm", &shm) < 0)
        text_printf(text, "/dev/shm cannot be read");
    else
        text_printf(text, "/dev/shm holds %s, of which %s is free now",
                    show_size(shm.f_blocks * shm.f_frsize).text,
                    show_size(shm.f_bavail * shm.f_frsize).text);
}
