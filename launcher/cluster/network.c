#include "launcher/cluster/network.h"

#include "health/gpus/nccl_settings.h"
#include "launcher/process/file_task.h"
#include "rendezvous/interface.h"

static void warn_of_absent_entries(const char *pattern, const struct strv *names)
{
    bool exact = *pattern == '=';
    AUTO_STRV struct strv entries = strv_split(*pattern == '^' ? "" : pattern + exact, ",");
    for (size_t i = 0; i < entries.count; i++) {
        AUTO_FREE char *alone = xformat("%s%s", exact ? "=" : "", entries.items[i]);
        if (!interface_count_matches(alone, names))
            say_warning("--nccl-ifname: this node has no interface '%s'; NCCL will use the others",
                        entries.items[i]);
    }
}

int network_check_interfaces(const struct config *config, struct error *err)
{
    AUTO_NCCL_SETTINGS struct nccl_settings settings =
        nccl_settings_read(config->env, file_task_read);
    const struct nccl_setting *inherited = nccl_settings_find(&settings, "NCCL_SOCKET_IFNAME");
    const char *gloo = env_get(config->env, "GLOO_SOCKET_IFNAME");
    if (!config->nccl_ifname && !inherited && !gloo)
        return 0;
    AUTO_STRV struct strv names = interface_list();
    AUTO_FREE char *existing = strv_join(&names, ", ");
    if (config->nccl_ifname && !interface_count_matches(config->nccl_ifname, &names))
        return FAIL(
            err, EXIT_USAGE,
            "--nccl-ifname '%s': no running interface with an address matches; choose from %s",
            config->nccl_ifname, existing);
    if (config->nccl_ifname)
        warn_of_absent_entries(config->nccl_ifname, &names);
    /* Only a warning: the job may not use NCCL. */
    else if (inherited && !interface_nccl_choice(inherited->value, &names))
        say_warning("NCCL_SOCKET_IFNAME='%s', from %s, matches no interface, so NCCL will not "
                    "start; choose from %s",
                    inherited->value, inherited->source, existing);
    AUTO_STRV struct strv wanted = strv_split(gloo ? gloo : "", ",");
    for (size_t i = 0; i < wanted.count; i++)
        if (!strv_has(&names, wanted.items[i]))
            say_warning("GLOO_SOCKET_IFNAME names '%s', which is not an interface on this node, so "
                        "gloo will not start; choose from %s",
                        wanted.items[i], existing);
    return 0;
}

const char *network_master_addr(const struct config *config)
{
    const char *given = config->meeting.address;
    if (given && (!config->meeting.address_is_hint || interface_is_local(given)))
        return given;
    /* torchrun drops it too, so scripts pass a cluster's address even on one node. */
    if (given)
        say("--master-addr %s is not needed on one node; using 127.0.0.1", given);
    return "127.0.0.1";
}

int network_reserve_port(struct port *port, int wanted, bool listening, struct error *err)
{
    wanted = port->number ? port->number : wanted; /* the same in every attempt */
    if (port_reserve(port, wanted, listening, err) == 0)
        return 0;
    if (!wanted)
        return -1;
    AUTO_TEXT struct text why = {0};
    if (errno == EADDRINUSE) {
        text_printf(&why, "is in use by ");
        port_describe_holder(&why, wanted);
    } else {
        text_printf(&why, "cannot be used (%s)", strerror(errno));
    }
    if (port_reserve(port, 0, listening, err) < 0)
        return -1;
    say_warning("port %d %s; this job takes port %d", wanted, why.data, port->number);
    return 0;
}
