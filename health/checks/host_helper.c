/* Reads the host as a rank would find it: a helper has the user's own limits, and may wait for a
 * name server or a sleeping device. */
#include "base/channel.h"
#include "base/file.h"
#include "base/host.h"
#include "health/checks/checks.h"

#include <netdb.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

enum { EXTENDED_CAPABILITIES = 0x100, ACS = 0x000d, ACS_CONTROL = 6, ACS_REDIRECTS = 0x4 | 0x8 };

/* Frees `content`, which may be NULL. */
static json_t *first_line(char *content)
{
    AUTO_FREE char *owned = content;
    if (owned)
        owned[strcspn(owned, "\n")] = '\0';
    return encode_text(owned ? owned : "");
}

/* 1 if the bridge redirects, 0 if not, -1 if we may not read that far. */
static int acs_redirects(const char *bridge)
{
    unsigned char config[4096] = {0};
    AUTO_FREE char *path = xformat("%s/config", bridge);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, config, sizeof config) < EXTENDED_CAPABILITIES)
        return -1;
    size_t at = EXTENDED_CAPABILITIES;
    for (int hops = 0;
         hops < 256 && at >= EXTENDED_CAPABILITIES && at + ACS_CONTROL < sizeof config; hops++) {
        if ((config[at] | config[at + 1] << 8) == ACS)
            return (config[at + ACS_CONTROL] & ACS_REDIRECTS) != 0;
        at = (size_t)(config[at + 2] >> 4 | config[at + 3] << 4);
    }
    return 0;
}

static json_t *read_bus(const char *bus_id)
{
    AUTO_FREE char *link = xformat("/sys/bus/pci/devices/%s", pci_sysfs_name(bus_id).text);
    AUTO_FREE char *path = realpath(link, NULL);
    if (!path)
        return NULL;
    json_t *bus = json_pack("{s[] so sb}", "acs_bridges", "iommu",
                            first_line(file_read("%s/iommu_group/type", path)), "acs_read", true);
    /* The topmost bridge is the CPU's own port, where redirecting changes nothing. */
    for (char *slash; (slash = strrchr(path, '/'));) {
        *slash = '\0';
        AUTO_FREE char *above = path_folder(path);
        if (!strchr(path_name(above), '.'))
            break;
        int redirects = acs_redirects(path);
        if (redirects < 0)
            json_object_set_new(bus, "acs_read", json_false());
        if (redirects > 0)
            json_array_append_new(json_object_get(bus, "acs_bridges"),
                                  encode_text(path_name(path)));
    }
    return bus;
}

static json_t *read_ports(void)
{
    json_t *ports = json_array();
    AUTO_STRV struct strv adapters = file_list("/sys/class/infiniband");
    for (size_t i = 0; i < adapters.count; i++) {
        AUTO_STRV struct strv numbers =
            file_list("/sys/class/infiniband/%s/ports", adapters.items[i]);
        for (size_t j = 0; j < numbers.count; j++) {
            AUTO_FREE char *name = xformat("%s:%s", adapters.items[i], numbers.items[j]);
            AUTO_FREE char *port =
                xformat("/sys/class/infiniband/%s/ports/%s", adapters.items[i], numbers.items[j]);
            json_array_append_new(ports,
                                  json_pack("{so so so so}", "name", encode_text(name), "state",
                                            first_line(file_read("%s/state", port)), "physical",
                                            first_line(file_read("%s/phys_state", port)), "layer",
                                            first_line(file_read("%s/link_layer", port))));
        }
    }
    return ports;
}

static void read_devices(json_t *answer, const json_t *gpus)
{
    AUTO_STRV struct strv paths = strv_split("/dev/nvidiactl /dev/nvidia-uvm", " ");
    for (size_t i = 0; i < json_array_size(gpus); i++)
        strv_addf(&paths, "/dev/nvidia%lld", field_int(json_array_get(gpus, i), "minor"));
    json_t *denied = json_array();
    int found = 0;
    for (size_t i = 0; i < paths.count; i++) {
        if (access(paths.items[i], R_OK | W_OK) == 0)
            found++;
        else if (errno == EACCES || errno == EPERM)
            json_array_append_new(denied, encode_text(paths.items[i]));
    }
    json_object_set_new(answer, "devices", json_integer(found));
    json_object_set_new(answer, "denied_devices", denied);
}

static json_t *limit_of(int resource)
{
    struct rlimit limit;
    return getrlimit((__rlimit_resource_t)resource, &limit) < 0 || limit.rlim_cur == RLIM_INFINITY
               ? json_null()
               : json_integer((json_int_t)limit.rlim_cur);
}

int host_helper_main(void)
{
    struct channel channel = {.fd = CHANNEL_FD};
    json_auto_t *request = channel_receive(&channel);
    text_free(&channel.unread);
    const json_t *gpus = json_object_get(request, "gpus");
    json_t *buses = json_object();
    for (size_t i = 0; i < json_array_size(gpus); i++) {
        const char *bus_id = field_text(json_array_get(gpus, i), "bus_id");
        json_object_set_new(buses, bus_id, read_bus(bus_id));
    }
    struct statvfs shm = {0};
    statvfs("/dev/shm", &shm);
    json_t *answer = json_pack(
        "{sI so so so so so so}", "shm_free", (json_int_t)shm.f_bavail * (json_int_t)shm.f_frsize,
        "memlock", limit_of(RLIMIT_MEMLOCK), "files", limit_of(RLIMIT_NOFILE), "stack",
        limit_of(RLIMIT_STACK), "buses", buses, "ports", read_ports(), "kernel_module",
        first_line(file_read("/sys/module/nvidia/version")));
    read_devices(answer, gpus);
    return channel_send(CHANNEL_FD, json_pack("{so}", "host", answer)) < 0;
}

int name_helper_main(void)
{
    struct addrinfo *found;
    char address[NI_MAXHOST] = "";
    channel_announce("asking the name server");
    int result =
        getaddrinfo(host_name(), NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (result == 0) {
        getnameinfo(found->ai_addr, found->ai_addrlen, address, sizeof address, NULL, 0,
                    NI_NUMERICHOST);
        freeaddrinfo(found);
    }
    return channel_send(CHANNEL_FD, json_pack("{s{ss so}}", "name", "address", address, "problem",
                                              encode_text(result ? gai_strerror(result) : ""))) < 0;
}
