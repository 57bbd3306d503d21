#include "launcher/gpus/numa.h"

#include "base/file.h"

#define SIZE sizeof(struct cpus)

struct cpus cpus_allowed(void)
{
    struct cpus cpus = {0};
    if (sched_getaffinity(0, SIZE, cpus.words) < 0)
        CPU_SET_S(0, SIZE, cpus.words);
    return cpus;
}

struct cpus cpus_parse(const char *list)
{
    struct cpus cpus = {0};
    for (char *end; list && isdigit((unsigned char)*list); list = end + (*end == ',')) {
        size_t first = strtoul(list, &end, 10);
        size_t last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        for (size_t cpu = first; cpu <= last && cpu < MOST_CPUS; cpu++)
            CPU_SET_S(cpu, SIZE, cpus.words);
    }
    return cpus;
}

int cpus_count(const struct cpus *cpus)
{
    return CPU_COUNT_S(SIZE, cpus->words);
}

/* Frees `content`, which comes from file_read and may be NULL. */
static struct cpus as_cpus(char *content)
{
    struct cpus cpus = cpus_parse(content);
    free(content);
    return cpus;
}

/* MOST_CPUS if there is none. */
static size_t first_cpu(const struct cpus *cpus)
{
    size_t cpu = 0;
    while (cpu < MOST_CPUS && !CPU_ISSET_S(cpu, SIZE, cpus->words))
        cpu++;
    return cpu;
}

static long long node_of(const struct gpu *gpu, const char *sysfs)
{
    struct label name =
        make_label("bus/pci/devices/%s/numa_node", pci_sysfs_name(gpu->bus_id).text);
    return MAX(file_number(sysfs, name.text, ""), 0);
}

/* The CPUs that share its socket, its core or its last-level cache, which has the last index. */
static struct cpus neighbours(size_t cpu, enum numa_mode mode, const char *sysfs)
{
    static const char *const lists[] = {[NUMA_SOCKET] = "topology/core_siblings_list",
                                        [NUMA_EXCLUSIVE] = "topology/thread_siblings_list",
                                        [NUMA_CORE_COMPLEX] = "cache/index?/shared_cpu_list"};
    AUTO_FREE char *folder = xformat("%s/devices/system/cpu/cpu%zu", sysfs, cpu);
    AUTO_STRV struct strv paths = file_glob(folder, lists[mode]);
    return as_cpus(paths.count ? file_read("%s", paths.items[paths.count - 1]) : NULL);
}

/* The part of a node's CPUs for the `nth` of the GPUs that share it. */
static struct cpus share_of(struct cpus node, enum numa_mode mode, size_t nth, size_t sharers,
                            const char *sysfs)
{
    /* The physical cores in order, or the last-level caches with the largest first. */
    AUTO_FREE struct cpus *groups = NULL;
    size_t count = 0;
    for (size_t cpu; (cpu = first_cpu(&node)) < MOST_CPUS;) {
        struct cpus group = neighbours(cpu, mode, sysfs);
        CPU_SET_S(cpu, SIZE, group.words);
        CPU_AND_S(SIZE, group.words, group.words, node.words);
        CPU_XOR_S(SIZE, node.words, node.words, group.words);
        struct cpus *place = APPEND(groups, count);
        for (; mode == NUMA_CORE_COMPLEX && place > groups &&
               cpus_count(place - 1) < cpus_count(&group);
             place--)
            *place = place[-1];
        *place = group;
    }
    if (mode == NUMA_CORE_COMPLEX && count)
        return groups[nth % count];
    struct cpus share = {0};
    size_t each = count / MAX(sharers, 1);
    size_t extra = count - (each * sharers);
    size_t first = (nth * each) + MIN(nth, extra);
    for (size_t i = first; each && i < first + each + (nth < extra); i++)
        CPU_OR_S(SIZE, share.words, share.words, groups[i].words);
    return share;
}

int numa_narrow(struct cpus *cpus, enum numa_mode mode, const struct gpu_set *gpus, size_t position,
                const char *sysfs, struct error *err)
{
    if (position >= gpus->count)
        return FAIL(err, EXIT_USAGE, "it has no GPU to be near");
    long long node = node_of(gpus->items[position], sysfs);
    struct cpus near = as_cpus(file_read("%s/devices/system/node/node%lld/cpulist", sysfs, node));
    if (mode == NUMA_SOCKET)
        near = neighbours(first_cpu(&near), mode, sysfs);
    CPU_AND_S(SIZE, near.words, near.words, cpus->words);
    if (mode == NUMA_EXCLUSIVE || mode == NUMA_CORE_COMPLEX) {
        size_t sharers = 0;
        size_t nth = 0;
        for (size_t i = 0; i < gpus->count; i++) {
            bool same = node_of(gpus->items[i], sysfs) == node;
            sharers += same;
            nth += same && i < position;
        }
        near = share_of(near, mode, nth, sharers, sysfs);
    }
    if (!cpus_count(&near))
        return FAIL(err, EXIT_USAGE, "NUMA node %lld has too few CPUs that this job may use", node);
    *cpus = near;
    return 0;
}
