/* The helpers that read a node for `gpulaunch check`, as a rank would find it. A helper has the
 * user's own limits, and may wait for a library or a sleeping device. Each answers
 * once and exits, so it frees nothing. */
#include "base/channel.h"
#include "base/file.h"
#include "health/checks/checks.h"
#include "health/gpus/nvidia.h"
#include "health/machine_facts.h"

#include <sys/mman.h>
#include <sys/resource.h>

/* clang-format off */
static const struct field torch_fields[] = {
    FIELD(torch_facts, problem), FIELD(torch_facts, error), FIELD(torch_facts, architectures),
    FIELD(torch_facts, nccl), {0}};
static const struct field library_fields[] = {
    FIELD(library_facts, path), FIELD(library_facts, problem), FIELD(library_facts, is_named), {0}};
static const struct field software_fields[] = {
    FIELD(software_facts, problem), FIELD(software_facts, names_in_library),
    FIELD_STRUCT("cudart", software_facts, cudart, library_fields),
    FIELD_STRUCT("nccl", software_facts, nccl, library_fields),
    FIELD(software_facts, cudart_version), FIELD(software_facts, driver_cuda_version),
    FIELD(software_facts, nccl_version), FIELD(software_facts, interface),
    FIELD(software_facts, bootstrap_problem), {0}};
static const struct field bus_fields[] = {
    FIELD(pci_bus, found), FIELD(pci_bus, acs_read), FIELD(pci_bus, iommu),
    FIELD(pci_bus, acs_bridges), {0}};
static const struct field host_fields[] = {
    FIELD(host_facts, problem), FIELD(host_facts, machine),
    FIELD(host_facts, memlock), FIELD(host_facts, files), FIELD(host_facts, stack),
    FIELD(host_facts, has_devices),
    FIELD_LIST("buses", host_facts, buses, bus_count, bus_fields), {0}};
const struct field facts_fields[] = {
    FIELD_STRUCT("torch", facts, torch, torch_fields),
    FIELD_STRUCT("software", facts, software, software_fields),
    FIELD_STRUCT("host", facts, host, host_fields), {0}};
/* clang-format on */

/* A helper fills its own part of these. */
static struct facts facts;

/* It uses _exit, because a listener thread of NCCL may still wait for ranks. */
static _Noreturn void answer(const char *name)
{
    json_t *part = json_object_get(fields_write(&facts, facts_fields), name);
    _exit(channel_send(CHANNEL_FD, json_pack("{so}", name, part)) < 0);
}

/* The CUDA runtime and NCCL. To load them needs no GPU, and opens none. */

static struct software_facts *const software = &facts.software;

static void read_cudart(const char *file)
{
    struct cudart cuda;
    struct error err;
    software->cudart.is_named = *file;
    if (cudart_load(&cuda, file, &err) < 0) {
        software->cudart.problem = xstrdup(err.text);
        return;
    }
    software->cudart.path = dl_path(&cuda);
    if (cuda.cudaRuntimeGetVersion)
        cuda.cudaRuntimeGetVersion(&software->cudart_version);
    if (cuda.cudaDriverGetVersion)
        cuda.cudaDriverGetVersion(&software->driver_cuda_version);
}

/* A newer NCCL reads names that are not in our list. Each is a string in its file. */
static void find_names(struct strv names)
{
    int fd = open(software->nccl.path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    size_t size = (size_t)lseek(fd, 0, SEEK_END);
    void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    FOR_EACH (name, names)
        if (bytes != MAP_FAILED && memmem(bytes, size, *name, strlen(*name) + 1))
            strv_add(&software->names_in_library, *name);
}

static void read_nccl(const char *file, const json_t *names)
{
    struct nccl nccl;
    struct error err;
    software->nccl.is_named = *file;
    if (nccl_load(&nccl, file, &err) < 0) {
        software->nccl.problem = xstrdup(err.text);
        return;
    }
    software->nccl.path = dl_path(&nccl);
    software->nccl_version = nccl_version(&nccl);
    find_names(decode_texts(names));
    if (nccl.ncclGetUniqueId(&(struct nc_id){0}) != NC_SUCCESS && nccl.ncclGetLastError) {
        const char *words = nccl.ncclGetLastError(NULL);
        if (contains_any(words, "no socket interface"))
            software->bootstrap_problem = words;
    }
}

int software_helper_main(void)
{
    const json_t *request = channel_request();
    /* Only NCCL's own log shows its interface. */
    struct label log_file = make_label("/proc/self/fd/%d", memfd_create("nccl.log", MFD_CLOEXEC));
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_SUBSYS", "INIT,BOOTSTRAP", 1);
    setenv("NCCL_DEBUG_FILE", log_file.text, 1);
    read_cudart(field_text(request, "cudart"));
    read_nccl(field_text(request, "nccl"), json_object_get(request, "names"));
    /* Older releases write a space before the colon. */
    const char *log = file_read("%s", log_file.text);
    software->interface = text_or(log_words_after(log, "Bootstrap: Using", ": \n"),
                                  log_words_after(log, "Bootstrap : Using", ": \n"));
    answer("software");
}

/* The host */

enum { EXTENDED_CAPABILITIES = 0x100, ACS = 0x000d, ACS_CONTROL = 6, ACS_REDIRECTS = 0x4 | 0x8 };

/* 1 if the bridge redirects, 0 if not, -1 if we may not read that far. */
static int acs_redirects(const char *bridge)
{
    unsigned char config[4096 + ACS_CONTROL] = {0}; /* a capability begins within 4096 bytes */
    AUTO_CLOSE int fd = open(xformat("%s/config", bridge), O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, config, sizeof config) < EXTENDED_CAPABILITIES)
        return -1;
    size_t at = EXTENDED_CAPABILITIES;
    for (int hops = 0; hops < 256 && at >= EXTENDED_CAPABILITIES; hops++) {
        if ((config[at] | config[at + 1] << 8) == ACS)
            return (config[at + ACS_CONTROL] & ACS_REDIRECTS) != 0;
        at = (size_t)(config[at + 2] >> 4 | config[at + 3] << 4);
    }
    return 0;
}

static void read_bus(struct pci_bus *bus, const char *bus_id)
{
    char *path = realpath(xformat("/sys/bus/pci/devices/%s", pci_sysfs_name(bus_id).text), NULL);
    if (!path)
        return;
    bus->found = bus->acs_read = true;
    bus->iommu = copy_until(or_empty(file_read("%s/iommu_group/type", path)), "\n");
    /* The topmost bridge is the CPU's own port, where redirecting changes nothing. */
    for (path = path_folder(path); strchr(path_name(path_folder(path)), '.');
         path = path_folder(path)) {
        int redirects = acs_redirects(path);
        if (redirects < 0)
            bus->acs_read = false;
        if (redirects > 0)
            strv_add(&bus->acs_bridges, path_name(path));
    }
}

/* RLIM_INFINITY becomes -1. */
static int64_t limit_of(__rlimit_resource_t resource)
{
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    getrlimit(resource, &limit);
    return (int64_t)limit.rlim_cur;
}

int host_helper_main(void)
{
    struct host_facts *host = &facts.host;
    struct strv bus_ids = decode_texts(json_object_get(channel_request(), "buses"));
    FOR_EACH (bus_id, bus_ids)
        read_bus(APPEND(host->buses, host->bus_count), *bus_id);
    host->has_devices = access("/dev/nvidiactl", F_OK) == 0;
    host->memlock = limit_of(RLIMIT_MEMLOCK);
    host->files = limit_of(RLIMIT_NOFILE);
    host->stack = limit_of(RLIMIT_STACK);
    machine_facts_add(&host->machine);
    if (access("/dev/shm", F_OK) < 0) {
        strv_add(&host->machine, "shm-state=there is no /dev/shm");
        strv_add(&host->machine, "shm-small=");
    }
    answer("host");
}
