#include "health/checks/rdma_ports.h"

#include "base/blocking.h"
#include "base/file.h"
#include "health/machine_facts.h"

static struct label first_line(const char *folder, const char *name)
{
    AUTO_FREE char *text = file_read("%s/%s", folder, name);
    return make_label("%.*s", (int)strcspn(or_empty(text), "\n"), or_empty(text));
}

/* Returns whether the port leads to a network. HGX B200 and B300 boards have four active ports that
 * only manage their NVSwitches, and an adapter in software, such as rxe, has no model. */
static bool read_port(struct rdma_port *port, const char *folder)
{
    AUTO_FREE char *all_ports = path_folder(folder);
    AUTO_FREE char *adapter = path_folder(all_ports);
    port->name = make_label("%s:%s", path_name(adapter), path_name(folder));
    struct label model = first_line(adapter, "board_id");
    if (!*model.text)
        model = first_line(adapter, "device/device");
    port->layer = first_line(folder, "link_layer");
    port->kind = make_label("%s %s", port->layer.text, model.text);
    port->state = first_line(folder, "state");
    port->is_active = strstr(port->state.text, "ACTIVE");
    port->is_disabled = strstr(first_line(folder, "phys_state").text, "Disabled");
    /* A container sees all of the host's adapters in /sys, whichever of them it was given. */
    AUTO_STRV struct strv files = file_list("%s/device/infiniband_verbs", adapter);
    port->has_device = files.count && access(make_label("/dev/infiniband/%s", files.items[0]).text,
                                             R_OK | W_OK) == 0;
    port->rate = (int)file_number(folder, "rate", "");
    return *model.text && !is_one_of(model.text, "MT_0000001121 NVD0000000079");
}

static void *read_ports(const char *path, const void *args)
{
    (void)path;
    (void)args;
    AUTO_STRV struct strv folders = machine_rdma_ports();
    struct rdma_ports *ports = xcalloc(1, sizeof *ports + (folders.count * sizeof *ports->items));
    FOR_EACH (folder, folders)
        ports->count += read_port(&ports->items[ports->count], *folder);
    return ports;
}

struct rdma_ports *rdma_ports_await(void)
{
    return blocking_call(read_ports, "", NULL, 0);
}

/* NCCL_IB_HCA is [^][=]NAME[:PORT],... Without "=" a name is a prefix, and "^" inverts the list. */
static bool is_chosen(const struct rdma_port *port, const char *list)
{
    bool inverts = *list == '^';
    bool exact = list[inverts] == '=';
    AUTO_STRV struct strv items = strv_split(list + inverts + exact, ",");
    bool is_listed = !items.count;
    FOR_EACH (item, items) {
        struct label start =
            make_label("%.*s%s", (int)strcspn(*item, ":"), *item, exact ? ":" : "");
        long long number = number_after(*item, ":");
        is_listed |= starts_with(port->name.text, start.text) &&
                     (number < 0 || number == number_after(port->name.text, ":"));
    }
    return is_listed != inverts;
}

static bool needs_plugin(const struct rdma_port *port)
{
    return !is_one_of(port->layer.text, "InfiniBand Ethernet");
}

const char *rdma_port_excluded_by(const struct rdma_port *port,
                                  const struct nccl_settings *settings)
{
    if (nccl_settings_has(settings, "NCCL_NET", "Socket"))
        return "NCCL_NET";
    if (needs_plugin(port))
        return nccl_settings_has(settings, "NCCL_NET_PLUGIN", "none") ? "NCCL_NET_PLUGIN" : NULL;
    if (strtol(nccl_settings_get(settings, "NCCL_IB_DISABLE"), NULL, 0))
        return "NCCL_IB_DISABLE";
    return is_chosen(port, nccl_settings_get(settings, "NCCL_IB_HCA")) ? NULL : "NCCL_IB_HCA";
}

bool rdma_port_is_usable(const struct rdma_port *port, const struct nccl_settings *settings)
{
    return port->is_active && port->has_device && !rdma_port_excluded_by(port, settings);
}

struct rdma_use rdma_ports_use(const struct rdma_ports *ports, const struct nccl_settings *settings)
{
    if (!ports)
        return (struct rdma_use){.count = -1, .rate = -1};
    struct rdma_use use = {0};
    FOR_EACH (port, *ports) {
        const char *name = rdma_port_excluded_by(port, settings);
        if (port->is_active && name)
            use.excluded_by = make_label("%s=%s", name, nccl_settings_get(settings, name));
        use.wanted += port->is_active && !name;
        if (rdma_port_is_usable(port, settings)) {
            use.count++;
            use.rate += MAX(port->rate, 0);
            use.needs_plugin |= needs_plugin(port);
        }
    }
    return use;
}
