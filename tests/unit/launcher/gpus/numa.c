#include "launcher/gpus/numa.h"
#include "base/file.h"
#include "tests/unit/unit.h"

#include <ftw.h>

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    remove(path);
    return 0;
}

static char sysfs[] = "/tmp/numa-XXXXXX";

static void put(char *name, char *content)
{
    AUTO_FREE char *path = xformat("%s/%s", sysfs, name);
    AUTO_FREE char *folder = path_folder(path);
    ck_assert(file_make_folders(folder) == 0 && file_replace(path, content) == 0);
    free(name);
    free(content);
}

/* One socket with two nodes of five cores; CPUs n and n+10 share a core, and the caches hold cores
 * 0-1, 2-4, 5-6 and 7-9. The first two GPUs are on node 1. */
static void plant_machine(void)
{
    static const char *const caches[] = {"0-1,10-11", "2-4,12-14", "5-6,15-16", "7-9,17-19"};
    ck_assert_ptr_nonnull(mkdtemp(sysfs));
    for (int cpu = 0; cpu < 20; cpu++) {
        int core = cpu % 10;
        put(xformat("devices/system/cpu/cpu%d/topology/core_siblings_list", cpu), xstrdup("0-19"));
        put(xformat("devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu),
            xformat("%d,%d", core, core + 10));
        put(xformat("devices/system/cpu/cpu%d/cache/index0/shared_cpu_list", cpu),
            xformat("%d", cpu));
        put(xformat("devices/system/cpu/cpu%d/cache/index3/shared_cpu_list", cpu),
            xstrdup(caches[(core / 5 * 2) + (core % 5 > 1)]));
    }
    put(xstrdup("devices/system/node/node0/cpulist"), xstrdup("0-4,10-14\n"));
    put(xstrdup("devices/system/node/node1/cpulist"), xstrdup("5-9,15-19\n"));
    for (int gpu = 0; gpu < 3; gpu++)
        put(xformat("bus/pci/devices/0000:a%d:00.0/numa_node", gpu), xstrdup(gpu < 2 ? "1" : "-1"));
}

static const struct {
    enum numa_mode mode;
    size_t rank;
    const char *allowed, *bound; /* NULL: refused */
} bindings[] = {
    {NUMA_NODE, 0, "0-19", "5-9,15-19"},
    {NUMA_NODE, 2, "3-12", "3-4,10-12"},
    {NUMA_NODE, 0, "0-4", NULL},
    {NUMA_SOCKET, 0, "1-19", "1-19"},
    {NUMA_EXCLUSIVE, 0, "0-19", "5-7,15-17"},
    {NUMA_EXCLUSIVE, 1, "0-19", "8-9,18-19"},
    {NUMA_EXCLUSIVE, 1, "5,15", NULL},
    {NUMA_CORE_COMPLEX, 0, "0-19", "7-9,17-19"},
    {NUMA_CORE_COMPLEX, 1, "0-19", "5-6,15-16"},
    {NUMA_NODE, 3, "0-19", NULL},
};

TABLE_TEST(binding, bindings)
{
    const struct gpu cards[] = {{.bus_id = "00000000:A0:00.0"},
                                {.bus_id = "00000000:A1:00.0"},
                                {.bus_id = "00000000:A2:00.0"}};
    const struct gpu_set gpus = {(const struct gpu *[]){&cards[0], &cards[1], &cards[2]}, 3};
    plant_machine();
    struct cpus cpus = cpus_parse(bindings[_i].allowed);
    struct cpus wanted = cpus_parse(bindings[_i].bound ? bindings[_i].bound : bindings[_i].allowed);
    struct error err;
    int result = numa_narrow(&cpus, bindings[_i].mode, &gpus, bindings[_i].rank, sysfs, &err);
    nftw(sysfs, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
    ck_assert_int_eq(result, bindings[_i].bound ? 0 : -1);
    ck_assert_mem_eq(&cpus, &wanted, sizeof cpus);
}
