#include "health/machine_facts.h"

#include "base/file.h"
#include "health/known_errors.h"

#include <sys/resource.h>
#include <sys/statvfs.h>

/* 0 if it can be used. EACCES comes from the file's mode, and EPERM from a device cgroup. */
static int access_error(const char *path)
{
    return access(path, R_OK | W_OK) == 0 ? 0 : errno;
}

static void add_device(struct strv *facts, const char *path)
{
    int error = access_error(path);
    if (error == EPERM)
        env_set(facts, "blocked-device", "%s", path);
    if (error == EACCES)
        env_set(facts, "denied-device", "%s", path);
}

/* Slurm denies a job the GPUs of other jobs, so there is a fault only if no GPU can be opened. */
static void add_gpu_files(struct strv *facts)
{
    AUTO_STRV struct strv paths = file_glob("/dev", "nvidia[0-9]*");
    const char *denied = NULL;
    bool blocked = false;
    FOR_EACH (path, paths) {
        int error = access_error(*path);
        if (!error)
            return;
        blocked |= error == EPERM;
        if (error == EACCES && !denied)
            denied = *path;
    }
    fact_set_if(facts, "withheld-gpus", blocked);
    if (denied)
        add_device(facts, denied);
}

static void add_driver(struct strv *facts)
{
    add_gpu_files(facts);
    add_device(facts, "/dev/nvidia-uvm");
    add_device(facts, "/dev/nvidiactl");
    bool has_control = access("/dev/nvidiactl", F_OK) == 0;
    fact_set_if(facts, "no-device-files", !has_control && access("/dev/dxg", F_OK) < 0);
    fact_set_if(facts, "no-uvm-file", has_control && access("/dev/nvidia-uvm", F_OK) < 0);
    AUTO_FREE char *version = file_read("/sys/module/nvidia/version");
    if (version)
        env_set(facts, "module-version", "%.*s", (int)strcspn(version, "\n"), version);
    AUTO_STRV struct strv channels = file_list("/dev/nvidia-caps-imex-channels");
    fact_set_if(facts, "imex-channel", channels.count > 0);
}

struct strv machine_rdma_ports(void)
{
    return file_glob("/sys/class/infiniband", "*/ports/*");
}

static void add_link_layer(struct strv *facts)
{
    AUTO_STRV struct strv ports = machine_rdma_ports();
    FOR_EACH (port, ports) {
        AUTO_FREE char *layer = file_read("%s/link_layer", *port);
        if (!starts_with(layer, "InfiniBand"))
            return;
    }
    fact_set_if(facts, "no-roce", ports.count > 0);
}

static void add_shm(struct strv *facts)
{
    struct statvfs shm;
    if (statvfs("/dev/shm", &shm) < 0 || shm.f_blocks == 0) /* a tmpfs may have no limit */
        return;
    uint64_t size = shm.f_blocks * shm.f_frsize;
    uint64_t left = shm.f_bavail * shm.f_frsize;
    env_set(facts, "shm-state", "/dev/shm holds %s, of which %s is free now", show_size(size).text,
            show_size(left).text);
    fact_set_if(facts, "shm-small", size < LEAST_SHM);
    fact_set_if(facts, "shm-full", size >= LEAST_SHM && left < LEAST_SHM);
}

static void add_limits(struct strv *facts)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
        env_set(facts, "memlock-limit", "%s", show_size(limit.rlim_cur).text);
        fact_set_if(facts, "memlock-capped", limit.rlim_max != RLIM_INFINITY);
    }
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        env_set(facts, "files-possible", "%.0f", fmin(65536, (double)limit.rlim_max));
        fact_set_if(facts, "files-capped", limit.rlim_max < LEAST_FILES);
    }
}

void machine_facts_add(struct strv *facts)
{
    add_driver(facts);
    add_link_layer(facts);
    add_shm(facts);
    add_limits(facts);
}

/* A library's name ends in its version, as in libnvidia-ml.so.535.104.05. */
static bool is_older_than(const char *library, const char *module_version)
{
    const char *version = or_empty(after_prefix(strstr(path_name(library), ".so."), ".so."));
    return module_version && strchr(version, '.') && strverscmp(version, module_version) < 0;
}

struct advice driver_advice(const char *failure, const char *library)
{
    AUTO_STRV struct strv facts = {0};
    machine_facts_add(&facts);
    if (is_older_than(library, env_get(facts.items, "module-version")))
        env_set(&facts, "older-library", "%s", library);
    const struct known_error *known_error = known_error_find(failure);
    return advice_choose(known_error ? known_error->rules : known_error_device_rules, &facts);
}

struct advice driver_advice_on_file(const char *path)
{
    AUTO_STRV struct strv facts = {0};
    add_device(&facts, path);
    return advice_choose(known_error_device_rules, &facts);
}
