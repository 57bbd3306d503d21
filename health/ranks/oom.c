#include "health/ranks/oom.h"

#include "base/file.h"
#include "base/host_limits.h"

#include <sys/statvfs.h>

struct oom_counters oom_read(void)
{
    long long kills = host_limits_oom_kills();
    return (struct oom_counters){kills,
                                 kills < 0 ? file_number("/proc", "vmstat", "\noom_kill ") : -1};
}

static void add_limit_and_peak(struct text *text)
{
    struct host_memory memory = host_limits_memory();
    text_printf(text, "; %s %s", memory.is_cgroups ? "the limit is" : "the machine has",
                show_size((uint64_t)memory.limit).text);
    if (memory.peak >= 0)
        text_printf(text, ", and the peak was %s", show_size((uint64_t)memory.peak).text);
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
