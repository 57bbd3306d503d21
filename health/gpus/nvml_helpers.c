/* The two helpers that read NVML: one for the inventory, and one that watches the job's GPUs. They
 * create no CUDA context. A reading that the card or the driver does not support stays -1. The
 * inventory's helper reads the GPUs only once, so it does not free what it has read.
 *
 * To add a reading, declare its call in nvidia.h, add a member to struct gpu and to gpu_fields, and
 * fill it here. Its rule goes into health/checks/gpus.c, and its stand-in into tests/fakes. */
#include "base/channel.h"
#include "base/file.h"
#include "health/gpus/inventory.h"
#include "health/gpus/link_errors.h"
#include "health/gpus/nvidia.h"
#include "health/machine_facts.h"

#include <sys/socket.h>
#include <sys/un.h>

/* How much memory can be in use although no job is there. */
#define LARGEST_RESERVE (768LL << 20) /* the driver's own */
#define FIRST_DRIVER_TO_COUNT_RESERVE 510
#define LARGEST_DESKTOP_PROGRAM (640LL << 20) /* GNOME's remote desktop has been seen with 504 */
#define ALL_DESKTOP_PROGRAMS (2LL << 30)      /* beyond that, it is a job with many simulators */
#define LARGEST_DESKTOP (6LL << 30)
/* How often things are read. */
#define SECONDS_FOR_STEADY_LOAD 1.5
#define SECONDS_BETWEEN_LOOKS 1
#define LOOKS_FOR_PROCESSES 3
#define LOOKS_FOR_LINK_ERRORS 5 /* sooner than a hang or a lost link is noticed */
#define MOST_LOOKS_FOR_OTHERS 60
/* Sizes. */
#define MOST_NVLINKS 36
#define MOST_PEERS 62 /* each has a bit in a positive int64_t */

static struct nvml nvml;

/* The request that the inventory's helper is answering. */
static json_int_t depth;
static double deadline; /* by clock_now; until then we wait for readings that are about to change */

static bool is_success(int result)
{
    return result == NV_SUCCESS;
}

/* Calls a function of NVML, and returns whether it succeeded. This driver may lack it. */
#define NVML(function, ...)                                                                        \
    is_success(nvml.function ? nvml.function(__VA_ARGS__) : NV_NOT_SUPPORTED)

static int64_t read_number(int (*function)(nv_device, unsigned *), nv_device device)
{
    unsigned value = 0;
    if (!function || function(device, &value) != NV_SUCCESS)
        return -1;
    return value;
}

/* Who uses a GPU */

typedef int list_call(nv_device, unsigned *, struct nv_process *);

/* Uses the newest of the three versions of a call that this driver has. */
static struct gpu_processes read_list(nv_device device, list_call *v3, list_call *v2,
                                      int (*v1)(nv_device, unsigned *, struct nv_process_v1 *))
{
    enum { MOST = 1024, LONGEST_ENTRY = 32 };
    AUTO_FREE void *entries = xcalloc(MOST, LONGEST_ENTRY);
    unsigned count = MOST;
    size_t stride = sizeof(struct nv_process_v1);
    int result = NV_NOT_SUPPORTED;
    if (v3) {
        stride = nvml.process_stride;
        result = v3(device, &count, entries);
    } else if (v2) {
        stride = sizeof(struct nv_process);
        result = v2(device, &count, entries);
    } else if (v1) {
        result = v1(device, &count, entries);
    }
    struct gpu_processes list = {.known = result == NV_SUCCESS};
    for (size_t i = 0; list.known && i < count; i++) {
        struct nv_process_v1 entry; /* every later version starts with these fields */
        memcpy(&entry, (char *)entries + (i * stride), sizeof entry);
        *APPEND(list.items, list.count) =
            (struct gpu_process){(pid_t)entry.pid, (int64_t)entry.bytes};
    }
    return list;
}

static bool lists(const struct gpu_processes *list, struct gpu_process process)
{
    FOR_EACH (listed, *list)
        if (listed->pid == process.pid)
            return true;
    return false;
}

/* A killed daemon leaves its socket file behind. A connection of the wrong type fails with
 * EPROTOTYPE only if the daemon is running, and the daemon does not notice it. */
static bool has_mps_daemon(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control",
             text_or(getenv("CUDA_MPS_PIPE_DIRECTORY"), "/tmp/nvidia-mps"));
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return fd >= 0 &&
           (connect(fd, (struct sockaddr *)&address, sizeof address) == 0 || errno == EPROTOTYPE);
}

/* Before Volta no client is listed, and their memory counts as the server's. */
static bool is_mps_server(struct gpu_process process, bool clients_listed)
{
    char name[256] = "";
    bool small = process.bytes > 0 && process.bytes < LEAST_CONTEXT;
    if (!NVML(nvmlSystemGetProcessName, (unsigned)process.pid, name, sizeof name - 1))
        return small && has_mps_daemon(); /* from a container, its pid has no name */
    return same_text(path_name(name), "nvidia-cuda-mps-server") && (small || clients_listed);
}

/* Sorts the processes on a GPU into jobs, the MPS server and a desktop's programs. Fills
 * `processes`, `mps` and `memory_explained`, and returns the desktop's memory. */
static int64_t read_processes(nv_device device, struct gpu *gpu)
{
    struct gpu_processes compute = read_list(device, nvml.nvmlDeviceGetComputeRunningProcesses_v3,
                                             nvml.nvmlDeviceGetComputeRunningProcesses_v2,
                                             nvml.nvmlDeviceGetComputeRunningProcesses);
    struct gpu_processes graphics = read_list(device, nvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
                                              nvml.nvmlDeviceGetGraphicsRunningProcesses_v2,
                                              nvml.nvmlDeviceGetGraphicsRunningProcesses);
    struct gpu_processes clients =
        read_list(device, nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
                  nvml.nvmlDeviceGetMPSComputeRunningProcesses_v2, NULL);
    struct gpu_processes jobs = {.known = compute.known};
    int64_t drawing = 0; /* the memory of those that both compute and draw */
    int64_t server = 0;
    int64_t desktop = 0;
    gpu->mps = has_mps_daemon();
    FOR_EACH (job, compute)
        if (lists(&graphics, *job))
            drawing += MAX(job->bytes, 0);
    FOR_EACH (process, compute) {
        if (is_mps_server(*process, clients.known)) {
            server += MAX(process->bytes, 0);
            gpu->mps = true;
        } else if (!lists(&graphics, *process) || process->bytes > LARGEST_DESKTOP_PROGRAM ||
                   drawing > ALL_DESKTOP_PROGRAMS) {
            *APPEND(jobs.items, jobs.count) = *process;
        }
    }
    FOR_EACH (client, clients)
        if (jobs.known && !lists(&jobs, *client))
            *APPEND(jobs.items, jobs.count) = *client;
    FOR_EACH (graphic, graphics)
        if (!lists(&jobs, *graphic))
            desktop += MAX(graphic->bytes, 0);
    free(compute.items);
    free(graphics.items);
    free(clients.items);
    gpu->processes = jobs;
    gpu->memory_explained = server + desktop;
    return desktop;
}

/* Returns how much of the used memory may be the driver's own. */
static int64_t read_memory(nv_device device, struct gpu *gpu)
{
    struct nv_memory_v2 exact = {.version = NV_MEMORY_V2};
    struct nv_memory memory;
    char driver[NV_TEXT_SIZE] = "";
    if (NVML(nvmlDeviceGetMemoryInfo_v2, device, &exact))
        memory = (struct nv_memory){exact.total, exact.free, exact.used};
    else if (NVML(nvmlDeviceGetMemoryInfo, device, &memory))
        NVML(nvmlSystemGetDriverVersion, driver, sizeof driver);
    else
        return 0;
    gpu->memory_total = (int64_t)memory.total;
    gpu->memory_free = (int64_t)memory.free;
    gpu->memory_used = (int64_t)memory.used;
    /* Only the old call counts the driver's reserve as used. */
    return strtol(driver, NULL, 10) >= FIRST_DRIVER_TO_COUNT_RESERVE ? LARGEST_RESERVE : 0;
}

static int64_t read_load(nv_device device)
{
    struct nv_load load = {0};
    if (!NVML(nvmlDeviceGetUtilizationRates, device, &load))
        return -1;
    return load.gpu;
}

/* Reads everything that gpu_is_busy needs. */
static void read_users(nv_device device, struct gpu *gpu)
{
    int64_t desktop = read_processes(device, gpu);
    gpu->memory_explained += read_memory(device, gpu);
    int64_t node = read_number(nvml.nvmlDeviceGetNumaNodeId, device);
    gpu->numa_node = node >= 0 && node != UINT_MAX;
    gpu->wsl = access("/dev/dxg", F_OK) == 0;
    bool has_display = read_number(nvml.nvmlDeviceGetDisplayActive, device) > 0;
    /* A desktop's programs are listed with as little as half of what they take. */
    gpu->memory_slack = desktop * 3 / 2;
    if (gpu->numa_node)
        gpu->memory_slack = gpu->memory_total / 2;
    else if (gpu->wsl || has_display || gpu->memory_slack > LARGEST_DESKTOP)
        gpu->memory_slack = MIN(gpu->memory_total / 2, LARGEST_DESKTOP);
    if (gpu->memory_slack <= LEAST_CONTEXT || gpu->processes.count)
        return;
    /* The load is of the last second, so it may be that of a job or probe that has ended. */
    double until = fmin(deadline, clock_now() + SECONDS_FOR_STEADY_LOAD);
    while ((gpu->unlisted_load = read_load(device)) >= BUSY_LOAD && clock_now() < until)
        usleep(100000);
}

/* A GPU's health */

static int64_t read_slowdown(nv_device device)
{
    unsigned long long reasons = 0;
    if (NVML(nvmlDeviceGetCurrentClocksEventReasons, device, &reasons) ||
        NVML(nvmlDeviceGetCurrentClocksThrottleReasons, device, &reasons))
        return (int64_t)reasons;
    return -1;
}

/* For a while after the boot, the fabric manager is still setting the GPUs up. */
static void read_fabric(nv_device device, struct gpu *gpu)
{
    struct nv_fabric fabric;
    for (;; usleep(200000)) {
        fabric = (struct nv_fabric){.version = NV_FABRIC_V2};
        if (!NVML(nvmlDeviceGetGpuFabricInfoV, device, &fabric) || fabric.state == NV_FABRIC_NONE)
            return;
        if (fabric.state != NV_FABRIC_IN_PROGRESS || clock_now() >= deadline)
            break;
    }
    gpu->fabric_state = fabric.state;
    if (fabric.state == NV_FABRIC_COMPLETED) {
        gpu->fabric_error = fabric.status != NV_SUCCESS;
        gpu->fabric_health = fabric.health;
        FOR_ARRAY (byte, fabric.cluster, COUNT_OF(fabric.cluster))
            gpu->has_fabric_cluster |= *byte != 0;
    }
}

static int64_t read_ecc_errors(nv_device device)
{
    unsigned long long errors = 0;
    if (!NVML(nvmlDeviceGetTotalEccErrors, device, NV_UNCORRECTED, NV_SINCE_LOAD, &errors))
        return -1;
    return (int64_t)errors;
}

static int64_t field_value(const struct nv_field *field)
{
    if (field->result != NV_SUCCESS)
        return -1;
    return field->type == NV_VALUE_UNSIGNED ? field->value.small : (int64_t)field->value.large;
}

static void read_faults(nv_device device, struct gpu *gpu)
{
    gpu->ecc_uncorrected = read_ecc_errors(device);
    unsigned rows = 0;
    unsigned pending = 0;
    unsigned failed = 0;
    if (NVML(nvmlDeviceGetRemappedRows, device, &rows, &rows, &pending, &failed)) {
        gpu->remap_pending = pending;
        gpu->remap_failed = failed;
    }
    gpu->retirement_pending = read_number(nvml.nvmlDeviceGetRetiredPagesPendingStatus, device);
    struct nv_field field = {.id = NV_RECOVERY_ACTION};
    if (NVML(nvmlDeviceGetFieldValues, device, 1, &field) && field.result == NV_SUCCESS)
        gpu->recovery = field.value.small;
    gpu->compute_mode = read_number(nvml.nvmlDeviceGetComputeMode, device);
    gpu->persistence = read_number(nvml.nvmlDeviceGetPersistenceMode, device);
    read_fabric(device, gpu);
}

static void read_nvlinks(nv_device device, struct gpu *gpu)
{
    for (unsigned link = 0, up = 0; link < MOST_NVLINKS; link++) {
        if (!NVML(nvmlDeviceGetNvLinkState, device, link, &up))
            continue;
        if (up) {
            unsigned type = 0;
            struct nv_pci pci = {0};
            NVML(nvmlDeviceGetNvLinkRemoteDeviceType, device, link, &type);
            NVML(nvmlDeviceGetNvLinkRemotePciInfo_v2, device, link, &pci);
            strv_add(&gpu->nvlink_ends, type == NV_LINK_TO_SWITCH ? "switch" : pci.bus_id);
        }
        gpu->nvlinks_active = (int64_t)gpu->nvlink_ends.count;
    }
}

static void read_peers(nv_device device, struct gpu *gpu)
{
    unsigned count = 0;
    nvml.nvmlDeviceGetCount_v2(&count);
    gpu->nvlink_peers = gpu->peers_without_p2p = 0;
    for (unsigned index = 0; index < count && index < MOST_PEERS; index++) {
        nv_device peer;
        unsigned status = 1; /* 0 means that it works */
        unsigned distance = NV_ACROSS_SOCKETS;
        if (NVML(nvmlDeviceGetHandleByIndex_v2, index, &peer)) {
            if (NVML(nvmlDeviceGetP2PStatus, device, peer, NV_P2P_NVLINK, &status) && status == 0)
                gpu->nvlink_peers |= 1LL << index;
            if (NVML(nvmlDeviceGetP2PStatus, device, peer, NV_P2P_READ, &status) && status != 0)
                gpu->peers_without_p2p |= 1LL << index;
            NVML(nvmlDeviceGetTopologyCommonAncestor, device, peer, &distance);
        }
        numbers_add(&gpu->pcie_distances, (int)distance);
    }
}

static void read_modes_and_links(nv_device device, struct gpu *gpu)
{
    gpu->pcie_max_generation = read_number(nvml.nvmlDeviceGetMaxPcieLinkGeneration, device);
    gpu->pcie_max_width = read_number(nvml.nvmlDeviceGetMaxPcieLinkWidth, device);
    gpu->slowdown = read_slowdown(device);
    int major = 0;
    int minor = 0;
    if (NVML(nvmlDeviceGetCudaComputeCapability, device, &major, &minor))
        gpu->capability = (10 * major) + minor;
    /* NVML's maximum is the card's, whatever slot it is in. A virtual machine's port says x32. */
    struct label port = make_label("/sys/bus/pci/devices/%s/..", pci_sysfs_name(gpu->bus_id).text);
    long long width = file_number(port.text, "max_link_width", "");
    long long speed = file_number(port.text, "max_link_speed", "");
    if (width > 0 && width <= 16) {
        gpu->pcie_port_width = width;
        if (speed > 0) /* 2.5, 5, 8, 16, 32 or 64 GT/s */
            gpu->pcie_port_generation = ilogb((double)speed);
    }
    read_nvlinks(device, gpu);
    read_peers(device, gpu);
}

/* The inventory */

/* Reads what cards and MIG slices have in common. */
static int read_device(nv_device device, struct gpu *gpu)
{
    char text[NV_TEXT_SIZE] = "";
    int result = nvml.nvmlDeviceGetUUID(device, text, sizeof text);
    if (result != NV_SUCCESS)
        return result;
    gpu->uuid = xstrdup(text);
    gpu->name =
        NVML(nvmlDeviceGetName, device, text, sizeof text) ? xstrdup(text) : "unknown model";
    read_users(device, gpu);
    return NV_SUCCESS;
}

static struct gpu *add_unknown_gpu(struct inventory *inventory, unsigned index)
{
    struct gpu *gpu = APPEND(inventory->items, inventory->count);
    fields_read(gpu, gpu_fields, NULL);
    gpu->index = (int)index;
    return gpu;
}

static void read_slices(struct inventory *inventory, nv_device card, unsigned index)
{
    int64_t most = read_number(nvml.nvmlDeviceGetMaxMigDeviceCount, card);
    for (unsigned i = 0; i < most; i++) {
        nv_device slice;
        if (!NVML(nvmlDeviceGetMigDeviceHandleByIndex, card, i, &slice))
            continue;
        struct gpu *gpu = add_unknown_gpu(inventory, index);
        gpu->is_slice = true;
        if (read_device(slice, gpu) != NV_SUCCESS)
            inventory->count--;
    }
}

/* `ordinal` counts the cards that can be opened. CUDA counts only those, too. */
static void read_card(struct inventory *inventory, unsigned index, int *ordinal)
{
    channel_announce(make_label("reading GPU %u", index).text);
    struct gpu *gpu = add_unknown_gpu(inventory, index);
    nv_device card;
    int result = nvml.nvmlDeviceGetHandleByIndex_v2(index, &card);
    if (result == NV_SUCCESS)
        result = read_device(card, gpu);
    if (result != NV_SUCCESS) {
        gpu->fault = nvml.nvmlErrorString(result);
        gpu->fault_code = result;
        return;
    }
    gpu->pci_ordinal = gpu->default_ordinal = (*ordinal)++;
    struct nv_pci pci;
    if (NVML(nvmlDeviceGetPciInfo_v3, card, &pci))
        gpu->bus_id = xstrdup(pci.bus_id);
    if (depth >= INVENTORY_USE) {
        gpu->minor = read_number(nvml.nvmlDeviceGetMinorNumber, card);
        gpu->load = read_load(card);
    }
    if (depth >= INVENTORY_FAULTS)
        read_faults(card, gpu);
    if (depth >= INVENTORY_ALL)
        read_modes_and_links(card, gpu);
    unsigned mig = 0;
    unsigned pending;
    gpu->mig_enabled = NVML(nvmlDeviceGetMigMode, card, &mig, &pending) && mig;
    if (gpu->mig_enabled)
        read_slices(inventory, card, index);
}

static void explain_failed_start(struct inventory *inventory, int result)
{
    if (result == NV_DRIVER_NOT_LOADED)
        inventory->driver = DRIVER_ABSENT;
    inventory->code = result;
    inventory->library = or_empty(realpath(dl_path(&nvml), NULL));
    inventory->failure =
        xformat("NVML cannot start: %s (error %d)", nvml.nvmlErrorString(result), result);
    struct advice advice = driver_advice(inventory->failure, inventory->library);
    inventory->problem = xformat("%s; %s%s%s", inventory->failure, advice.cause,
                                 *advice.cause ? ": " : "", advice.next_step);
}

static void read_inventory(struct inventory *inventory)
{
    struct error err;
    channel_announce("starting NVML");
    if (nvml_load(&nvml, &err) < 0) {
        inventory->problem = xstrdup(err.text);
        if (err.exit_code == EXIT_NOT_FOUND) {
            inventory->driver = DRIVER_ABSENT;
            inventory->problem = "no NVIDIA driver was found (libnvidia-ml.so.1)";
        }
        return;
    }
    unsigned count = 0;
    int result = nvml.nvmlInit_v2();
    if (result == NV_SUCCESS)
        result = nvml.nvmlDeviceGetCount_v2(&count);
    if (result != NV_SUCCESS) {
        explain_failed_start(inventory, result);
        return;
    }
    inventory->driver = DRIVER_READY;
    char version[NV_TEXT_SIZE];
    if (NVML(nvmlSystemGetDriverVersion, version, sizeof version))
        inventory->driver_version = xstrdup(version);
    NVML(nvmlSystemGetCudaDriverVersion_v2, &inventory->cuda_version);
    int ordinal = 0;
    for (unsigned index = 0; index < count; index++)
        read_card(inventory, index, &ordinal);
}

/* CUDA's default order follows a rule that only CUDA knows, and it may leave cards out. */
static json_t *read_cuda_order(bool all_cards)
{
    if (all_cards) {
        unsetenv("CUDA_VISIBLE_DEVICES");
        unsetenv("CUDA_DEVICE_ORDER");
    }
    struct cuda_driver cuda;
    struct error ignored;
    int count = 0;
    if (cuda_driver_load(&cuda, &ignored) < 0)
        return json_null();
    json_t *order = json_array();
    if (cuda.cuInit(0) || cuda.cuDeviceGetCount(&count))
        return order;
    for (int ordinal = 0, device; ordinal < count; ordinal++) {
        char bus_id[32] = "";
        if (!cuda.cuDeviceGet(&device, ordinal))
            cuda.cuDeviceGetPCIBusId(bus_id, sizeof bus_id, device);
        json_array_append_new(order, encode_text(bus_id));
    }
    return order;
}

int inventory_helper_main(void)
{
    /* NVML keeps each GPU's device file open for as long as this process waits here. */
    for (const json_t *request; (request = channel_request());) {
        depth = field_int(request, "depth");
        deadline = clock_now() + field_number(request, "patience");
        if (depth < 0) {
            json_t *order = read_cuda_order(field_bool(request, "all_cards"));
            channel_send(CHANNEL_FD, json_pack("{so}", "order", order));
            continue;
        }
        struct inventory inventory;
        inventory_from_json(&inventory, NULL);
        read_inventory(&inventory);
        channel_send(CHANNEL_FD,
                     json_pack("{so}", "inventory", fields_write(&inventory, inventory_fields)));
    }
    _exit(0);
}

/* Readings while the GPUs work */

static nv_event_set events;

static bool start_nvml(void)
{
    struct error ignored;
    if (nvml_load(&nvml, &ignored) < 0 || nvml.nvmlInit_v2() != NV_SUCCESS)
        return false;
    NVML(nvmlEventSetCreate, &events);
    return true;
}

static void register_for_xids(nv_device device)
{
    if (events)
        NVML(nvmlDeviceRegisterEvents, device, NV_XID_EVENT, events);
}

nv_device nvml_open_device(const char *uuid)
{
    nv_device device;
    if (!start_nvml() || !NVML(nvmlDeviceGetHandleByUUID, uuid, &device))
        return NULL;
    register_for_xids(device);
    return device;
}

bool nvml_move_near(nv_device device)
{
    return device && NVML(nvmlDeviceSetCpuAffinity, device);
}

static int64_t read_sensor(int (*function)(nv_device, int, unsigned *), nv_device device, int which)
{
    unsigned value = 0;
    if (!function || function(device, which, &value) != NV_SUCCESS)
        return -1;
    return value;
}

json_t *nvml_read_under_load(nv_device device)
{
    static int64_t first_xid = -1;
    json_t *readings = json_object();
    if (!device)
        return readings;
    struct nv_event event = {0};
    if (first_xid < 0 && events && NVML(nvmlEventSetWait_v2, events, &event, 0))
        first_xid = (int64_t)event.data;
    const struct {
        const char *name;
        int64_t value;
    } rows[] = {
        {"pcie_width", read_number(nvml.nvmlDeviceGetCurrPcieLinkWidth, device)},
        {"pcie_generation", read_number(nvml.nvmlDeviceGetCurrPcieLinkGeneration, device)},
        {"slowdown", read_slowdown(device)},
        {"clock_mhz", read_sensor(nvml.nvmlDeviceGetClockInfo, device, NV_CLOCK_SM)},
        {"celsius", read_sensor(nvml.nvmlDeviceGetTemperature, device, NV_TEMPERATURE_GPU)},
        {"power_limit_mw", read_number(nvml.nvmlDeviceGetEnforcedPowerLimit, device)},
        {"default_power_mw", read_number(nvml.nvmlDeviceGetPowerManagementDefaultLimit, device)},
        {"ecc_uncorrected", read_ecc_errors(device)},
        {"xid", first_xid},
    };
    FOR_ARRAY (row, rows, COUNT_OF(rows))
        json_object_set_new(readings, row->name, encode_known(row->value));
    return readings;
}

static struct watched {
    nv_device device;
    const char *key; /* "gpu" or "other" */
    int position;    /* in its list of the request */
} *watched;
static size_t watched_count;

static void watch(const json_t *uuids, const char *key)
{
    for (size_t i = 0; i < json_array_size(uuids); i++) {
        nv_device device;
        if (NVML(nvmlDeviceGetHandleByUUID, json_string_value(json_array_get(uuids, i)), &device))
            *APPEND(watched, watched_count) = (struct watched){device, key, (int)i};
    }
}

/* Ends the helper once the supervisor no longer reads. */
static void send_reading(const struct watched *gpu, const char *key, json_t *value)
{
    if (channel_send(CHANNEL_FD, json_pack("{si so}", gpu->key, gpu->position, key, value)) < 0)
        _exit(0);
}

static void wait_for_xids(void)
{
    double until = clock_now() + SECONDS_BETWEEN_LOOKS;
    while (clock_now() < until) {
        struct nv_event event = {0};
        int result = NV_NOT_SUPPORTED;
        if (events && nvml.nvmlEventSetWait_v2)
            result = nvml.nvmlEventSetWait_v2(events, &event, SECONDS_BETWEEN_LOOKS * 1000);
        if (result != NV_SUCCESS && result != NV_TIMEOUT)
            sleep(1);
        FOR_ARRAY (gpu, watched, watched_count)
            if (result == NV_SUCCESS && gpu->device == event.device && event.type == NV_XID_EVENT)
                send_reading(gpu, "xid", json_integer((json_int_t)event.data));
    }
}

static void send_use(const struct watched *own)
{
    struct gpu gpu = {.load = read_load(own->device), .memory_used = -1, .memory_total = -1};
    read_memory(own->device, &gpu);
    send_reading(own, "use",
                 json_pack("{sI sI sI sI}", "load", gpu.load, "memory_used", gpu.memory_used,
                           "memory_total", gpu.memory_total, "slowdown",
                           read_slowdown(own->device)));
}

static void send_processes(const struct watched *any)
{
    struct gpu gpu;
    read_processes(any->device, &gpu);
    send_reading(any, "processes", fields_write(&gpu.processes, gpu_processes_fields));
    free(gpu.processes.items);
}

/* As in DCGM, any error of an NVLink counts, and more PCIe replays than one bit in 10^12 causes on
 * the fastest link. NVLink 5 has its own counters, of which the scope UINT_MAX gives the sum. */
static void read_link_errors(const struct watched *own, const json_t *indices)
{
    static const struct {
        unsigned id, scope;
        const char *name;
        double harmless;
    } rows[] = {
        {NV_PCIE_REPLAYS, 0, "PCIe replays", 62},
        {NV_PCIE_FATAL_ERRORS, 0, "fatal PCIe errors", 0},
        {NV_NVLINK_REPLAYS, 0, "NVLink replays", 0},
        {NV_NVLINK_RECOVERIES, 0, "NVLink recoveries", 0},
        {NV_NVLINK5_RECEIVE_ERRORS, UINT_MAX, "NVLink receive errors", 0},
        {NV_NVLINK5_RECOVERIES, UINT_MAX, "NVLink recovery events", 0},
    };
    struct nv_field fields[COUNT_OF(rows)];
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        fields[i] = (struct nv_field){.id = rows[i].id, .scope = rows[i].scope};
    if (!NVML(nvmlDeviceGetFieldValues, own->device, COUNT_OF(rows), fields))
        return;
    struct label gpu =
        make_label("GPU %lld", json_integer_value(json_array_get(indices, (size_t)own->position)));
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        link_errors_note(gpu.text, rows[i].name, field_value(&fields[i]), rows[i].harmless);
}

int monitor_helper_main(void)
{
    signal(SIGTERM, SIG_IGN); /* a scheduler signals every process of a job */
    signal(SIGUSR1, SIG_IGN);
    const json_t *request = channel_request();
    if (!start_nvml())
        _exit(1);
    watch(json_object_get(request, "uuids"), "gpu");
    size_t own_count = watched_count;
    watch(json_object_get(request, "others"), "other");
    FOR_ARRAY (gpu, watched, own_count)
        register_for_xids(gpu->device);
    unsigned others_due = LOOKS_FOR_PROCESSES;
    for (unsigned look = 1;; look++) {
        if (look % LOOKS_FOR_LINK_ERRORS == 1) {
            link_errors_read_ports();
            FOR_ARRAY (gpu, watched, own_count)
                read_link_errors(gpu, json_object_get(request, "indices"));
        }
        wait_for_xids();
        FOR_ARRAY (gpu, watched, own_count) {
            send_use(gpu);
            if (look % LOOKS_FOR_PROCESSES == 0)
                send_processes(gpu);
        }
        if (look < others_due)
            continue;
        /* Each list takes a lock of the driver, which other jobs need too. A rank takes its GPU as
         * it starts, so the pause grows with the age of the job. */
        others_due += MAX(LOOKS_FOR_PROCESSES, MIN(look / 4, MOST_LOOKS_FOR_OTHERS));
        for (size_t i = own_count; i < watched_count; i++)
            send_processes(&watched[i]);
    }
}
