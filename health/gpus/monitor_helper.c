#include "base/channel.h"
#include "health/gpus/inventory.h"
#include "health/gpus/nvml.h"

#define LOOK_EVERY_MS 1000
#define LOOKS_FOR_PROCESSES 3

static void wait_for_xids(const struct nvml *nvml, nv_event_set events, const nv_device *devices,
                          size_t count)
{
    double until = clock_now() + (LOOK_EVERY_MS / 1000.0);
    while (clock_now() < until) {
        struct nv_event event = {0};
        int result = events ? NVML_TRY(nvml, nvmlEventSetWait_v2, events, &event, LOOK_EVERY_MS)
                            : NV_NOT_SUPPORTED;
        if (result != NV_SUCCESS && result != NV_TIMEOUT)
            sleep(1);
        for (size_t i = 0; result == NV_SUCCESS && i < count; i++)
            if (devices[i] == event.device && event.type == NV_XID_EVENT)
                channel_send(CHANNEL_FD,
                             json_pack("{si sI}", "gpu", (int)i, "xid", (json_int_t)event.data));
    }
}

static nv_device *find_devices(const struct nvml *nvml, const json_t *uuids)
{
    nv_device *devices = xcalloc(json_array_size(uuids), sizeof *devices);
    for (size_t i = 0; i < json_array_size(uuids); i++)
        NVML_TRY(nvml, nvmlDeviceGetHandleByUUID, json_string_value(json_array_get(uuids, i)),
                 &devices[i]);
    return devices;
}

static bool send_jobs(const struct nvml *nvml, const char *key, const nv_device *devices,
                      size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (devices[i] && channel_send(CHANNEL_FD, json_pack("{si so?}", key, (int)i, "processes",
                                                             nvml_jobs(nvml, devices[i]))) < 0)
            return false;
    return true;
}

static bool send_use(const struct nvml *nvml, const nv_device *devices, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!devices[i])
            continue;
        json_t *use = json_object();
        nvml_read_use(nvml, devices[i], use);
        nvml_read_memory(nvml, devices[i], use);
        nvml_read_slowdown(nvml, devices[i], use);
        if (channel_send(CHANNEL_FD, json_pack("{si so}", "gpu", (int)i, "use", use)) < 0)
            return false;
    }
    return true;
}

int monitor_helper_main(void)
{
    signal(SIGTERM, SIG_IGN); /* a scheduler signals every process of a job */
    signal(SIGUSR1, SIG_IGN);
    struct channel channel = {.fd = CHANNEL_FD};
    json_auto_t *request = channel_receive(&channel);
    text_free(&channel.unread);
    struct nvml nvml;
    struct error err;
    if (nvml_load(&nvml, &err) < 0 || nvml.nvmlInit_v2() != NV_SUCCESS)
        return 1;
    const json_t *uuids = json_object_get(request, "uuids");
    size_t count = json_array_size(uuids);
    AUTO_FREE nv_device *devices = find_devices(&nvml, uuids);
    AUTO_FREE nv_device *others = find_devices(&nvml, json_object_get(request, "others"));
    nv_event_set events = NULL;
    NVML_TRY(&nvml, nvmlEventSetCreate, &events);
    for (size_t i = 0; i < count; i++)
        if (devices[i] && events)
            NVML_TRY(&nvml, nvmlDeviceRegisterEvents, devices[i], NV_XID_EVENT, events);
    size_t other_count = json_array_size(json_object_get(request, "others"));
    for (unsigned look = 1, connected = true; connected; look++) {
        wait_for_xids(&nvml, events, devices, count);
        connected = send_use(&nvml, devices, count);
        if (connected && look % LOOKS_FOR_PROCESSES == 0)
            connected = send_jobs(&nvml, "gpu", devices, count) &&
                        send_jobs(&nvml, "other", others, other_count);
    }
    return 0;
}
