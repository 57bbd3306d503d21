/* Who uses a GPU, and how much of its memory can be in use although no job is there. */
#include "base/file.h"
#include "health/gpus/inventory.h"
#include "health/gpus/nvml.h"

#include <sys/socket.h>
#include <sys/un.h>

#define LARGEST_RESERVE (768LL << 20)
#define FIRST_DRIVER_TO_COUNT_RESERVE 510
#define LARGEST_DESKTOP_PROGRAM (640LL << 20) /* GNOME's remote desktop has been seen with 504 */
#define ALL_DESKTOP_PROGRAMS (2LL << 30)      /* beyond that, it is a job with many simulators */
#define LARGEST_DESKTOP (6LL << 30)

typedef int list_call(nv_device, unsigned *, struct nv_process *);
typedef int old_list_call(nv_device, unsigned *, struct nv_process_v1 *);

static json_t *read_list(const struct nvml *nvml, nv_device device, list_call *v3, list_call *v2,
                         old_list_call *v1)
{
    enum { MOST = 1024, LONGEST_ENTRY = 32 };
    AUTO_FREE void *entries = xcalloc(MOST, LONGEST_ENTRY);
    unsigned count = MOST;
    size_t stride = sizeof(struct nv_process_v1);
    int result = NV_NOT_SUPPORTED;
    if (v3 || v2) {
        stride = v3 ? nvml->process_stride : sizeof(struct nv_process);
        result = (v3 ? v3 : v2)(device, &count, entries);
    } else if (v1) {
        result = v1(device, &count, entries);
    }
    json_t *list = result == NV_SUCCESS ? json_array() : NULL;
    for (size_t i = 0; list && i < count; i++) {
        struct nv_process_v1 process; /* every later version starts with these fields */
        memcpy(&process, (char *)entries + (i * stride), sizeof process);
        json_array_append_new(list, json_pack("{sI so}", "pid", (json_int_t)process.pid, "bytes",
                                              encode_known((json_int_t)process.bytes)));
    }
    return list;
}

static bool lists(const json_t *list, const json_t *process)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (field_int(json_array_get(list, i), "pid") == field_int(process, "pid"))
            return true;
    return false;
}

static json_int_t known_bytes(const json_t *process)
{
    return json_integer_value(json_object_get(process, "bytes"));
}

/* A killed daemon leaves its socket file behind. A connection of the wrong type fails with
 * EPROTOTYPE only if the daemon is running, and the daemon does not notice it. */
static bool has_mps_daemon(void)
{
    const char *folder = getenv("CUDA_MPS_PIPE_DIRECTORY");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control",
             folder ? folder : "/tmp/nvidia-mps");
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return fd >= 0 &&
           (connect(fd, (struct sockaddr *)&address, sizeof address) == 0 || errno == EPROTOTYPE);
}

/* Before Volta no client is listed, and their memory counts as the server's. */
static bool is_mps_server(const struct nvml *nvml, const json_t *process, bool clients_listed)
{
    char name[256] = "";
    bool small = known_bytes(process) > 0 && known_bytes(process) < LEAST_CONTEXT;
    if (NVML_TRY(nvml, nvmlSystemGetProcessName, (unsigned)field_int(process, "pid"), name,
                 sizeof name - 1) != NV_SUCCESS)
        return small && has_mps_daemon(); /* from a container, its pid has no name */
    return strcmp(path_name(name), "nvidia-cuda-mps-server") == 0 && (small || clients_listed);
}

struct users {
    json_t *jobs; /* NULL if NVML does not say */
    json_int_t desktop_bytes;
    json_int_t server_bytes;
    bool mps;
};

static struct users read_users(const struct nvml *nvml, nv_device device)
{
    json_auto_t *compute = read_list(nvml, device, nvml->nvmlDeviceGetComputeRunningProcesses_v3,
                                     nvml->nvmlDeviceGetComputeRunningProcesses_v2,
                                     nvml->nvmlDeviceGetComputeRunningProcesses);
    json_auto_t *graphics = read_list(nvml, device, nvml->nvmlDeviceGetGraphicsRunningProcesses_v3,
                                      nvml->nvmlDeviceGetGraphicsRunningProcesses_v2,
                                      nvml->nvmlDeviceGetGraphicsRunningProcesses);
    json_auto_t *clients = read_list(nvml, device, nvml->nvmlDeviceGetMPSComputeRunningProcesses_v3,
                                     nvml->nvmlDeviceGetMPSComputeRunningProcesses_v2, NULL);
    struct users users = {.jobs = compute ? json_array() : NULL, .mps = has_mps_daemon()};
    size_t i;
    json_t *process;
    json_int_t drawing = 0;
    json_array_foreach (compute, i, process)
        drawing += lists(graphics, process) ? known_bytes(process) : 0;
    json_array_foreach (compute, i, process) {
        if (is_mps_server(nvml, process, clients != NULL)) {
            users.server_bytes += known_bytes(process);
            users.mps = true;
        } else if (!lists(graphics, process) || known_bytes(process) > LARGEST_DESKTOP_PROGRAM ||
                   (drawing > ALL_DESKTOP_PROGRAMS)) {
            json_array_append(users.jobs, process);
        }
    }
    json_array_foreach (clients, i, process)
        if (!lists(users.jobs, process))
            json_array_append(users.jobs, process);
    json_array_foreach (graphics, i, process)
        users.desktop_bytes += lists(users.jobs, process) ? 0 : known_bytes(process);
    return users;
}

json_t *nvml_jobs(const struct nvml *nvml, nv_device device)
{
    return read_users(nvml, device).jobs;
}

/* `reserved` is how much of `used` may be the driver's own. */
static bool read_memory(const struct nvml *nvml, nv_device device, struct nv_memory_v2 *memory)
{
    *memory = (struct nv_memory_v2){.version = NV_MEMORY_V2};
    if (NVML_TRY(nvml, nvmlDeviceGetMemoryInfo_v2, device, memory) == NV_SUCCESS) {
        memory->reserved = 0;
        return true;
    }
    struct nv_memory old;
    char driver[NV_TEXT_SIZE] = "";
    if (NVML_TRY(nvml, nvmlDeviceGetMemoryInfo, device, &old) != NV_SUCCESS)
        return false;
    NVML_TRY(nvml, nvmlSystemGetDriverVersion, driver, sizeof driver);
    *memory = (struct nv_memory_v2){.total = old.total, .free = old.free, .used = old.used};
    if (strtol(driver, NULL, 10) >= FIRST_DRIVER_TO_COUNT_RESERVE)
        memory->reserved = LARGEST_RESERVE;
    return true;
}

static void put_memory(json_t *record, const struct nv_memory_v2 *memory)
{
    fields_add(record,
               json_pack("{so so so}", "memory_total", encode_known((json_int_t)memory->total),
                         "memory_used", encode_known((json_int_t)memory->used), "memory_free",
                         encode_known((json_int_t)memory->free)));
}

void nvml_read_memory(const struct nvml *nvml, nv_device device, json_t *record)
{
    struct nv_memory_v2 memory;
    if (read_memory(nvml, device, &memory))
        put_memory(record, &memory);
}

/* The load is of the last second or less, so it may be that of a job or a probe that has ended. */
static json_int_t steady_load(const struct nvml *nvml, nv_device device, double deadline)
{
    struct nv_load load;
    for (double until = fmin(deadline, clock_now() + 1.5);; usleep(100000)) {
        if (NVML_TRY(nvml, nvmlDeviceGetUtilizationRates, device, &load) != NV_SUCCESS)
            return -1;
        if (load.gpu < BUSY_LOAD || clock_now() >= until)
            return load.gpu;
    }
}

void nvml_read_users(const struct nvml *nvml, nv_device device, json_t *record, double deadline)
{
    struct users users = read_users(nvml, device);
    struct nv_memory_v2 memory = {0};
    bool measured = read_memory(nvml, device, &memory);
    unsigned node = 0;
    unsigned display = 0;
    bool wsl = access("/dev/dxg", F_OK) == 0;
    bool numa = NVML_TRY(nvml, nvmlDeviceGetNumaNodeId, device, &node) == NV_SUCCESS && node != ~0U;
    NVML_TRY(nvml, nvmlDeviceGetDisplayActive, device, &display);
    json_int_t half = (json_int_t)(memory.total / 2);
    /* A desktop's programs are listed with as little as half of what they take. */
    json_int_t slack = users.desktop_bytes * 3 / 2;
    if (numa || wsl || display || slack > LARGEST_DESKTOP)
        slack = numa || half < LARGEST_DESKTOP ? half : LARGEST_DESKTOP;
    bool go_by_load = slack > LEAST_CONTEXT && !json_array_size(users.jobs);
    fields_add(record,
               json_pack("{so* sb sb sb sI sI so}", "processes", users.jobs, "mps", users.mps,
                         "numa_node", numa, "wsl", wsl, "memory_slack", slack, "memory_explained",
                         (json_int_t)memory.reserved + users.desktop_bytes + users.server_bytes,
                         "unlisted_load",
                         encode_known(go_by_load ? steady_load(nvml, device, deadline) : -1)));
    if (measured)
        put_memory(record, &memory);
}
