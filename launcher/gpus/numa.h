/* The CPUs near a rank's GPU, by torchrun's four rules, from sysfs. */
#pragma once

#include "health/gpus/inventory.h"
#include "launcher/config/config.h"

#include <sched.h>

/* One cpu_set_t holds only 1,024 CPUs. */
struct cpus {
    cpu_set_t words[8];
};

#define MOST_CPUS (8 * sizeof(struct cpus))

struct cpus cpus_allowed(void);
/* From the kernel's "0-3,8". */
struct cpus cpus_parse(const char *list);
int cpus_count(const struct cpus *cpus);

/* Narrows `cpus` to those for gpus->gpus[position]. `sysfs` is where sysfs is mounted. */
int numa_narrow(struct cpus *cpus, enum numa_mode mode, const struct gpu_set *gpus, size_t position,
                const char *sysfs, struct error *err);
