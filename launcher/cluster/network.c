#include "launcher/cluster/network.h"

#include "base/host.h"
#include "health/advice_rules.h"
#include "launcher/console/console.h"
#include "launcher/process/supervisor.h"

#define SECONDS_TO_REACH 4

enum library { NCCL = 0, GLOO = 1, LIBRARIES = 2 };
static const char *const variables[] = {
    [NCCL] = "NCCL_SOCKET_IFNAME", [GLOO] = "GLOO_SOCKET_IFNAME"};

static void warn_of_absent_entries(const char *pattern, const struct strv *names)
{
    int exact = *pattern == '=';
    AUTO_STRV struct strv entries = strv_split(pattern + exact, ",");
    for (size_t i = 0; *pattern != '^' && i < entries.count; i++) {
        AUTO_FREE char *alone = xformat("%.*s%s", exact, pattern, entries.items[i]);
        if (!interface_first_match(alone, names))
            say_warning("--nccl-ifname: this node has no interface '%s'; NCCL will use the others",
                        entries.items[i]);
    }
}

int network_check_interfaces(const struct config *config, struct error *err)
{
    AUTO_NCCL_SETTINGS struct nccl_settings settings =
        nccl_settings_read(config->env, blocking_read);
    const struct nccl_setting *inherited = nccl_settings_find(&settings, variables[NCCL]);
    AUTO_STRV struct strv names = interface_list();
    AUTO_FREE char *existing = strv_join(&names, ", ");
    if (config->nccl_ifname && !interface_first_match(config->nccl_ifname, &names))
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
    AUTO_STRV struct strv wanted = strv_split(env_get(config->env, variables[GLOO]), ",");
    FOR_EACH (name, wanted)
        if (!strv_has(&names, *name))
            say_warning("GLOO_SOCKET_IFNAME names '%s', which is not an interface on this node, so "
                        "gloo will not start; choose from %s",
                        *name, existing);
    return 0;
}

static struct label link_interface(void)
{
    union address own = address_parse(cluster_own_address().text);
    return interface_of(&own);
}

/* The user's value of the library's variable, or else ours, or else "". */
static const char *value_for(struct network network, enum library library)
{
    const char *given = library == GLOO ? env_get(network.env, variables[GLOO])
                                        : nccl_settings_get(network.settings, variables[NCCL]);
    return text_or(given, or_empty(env_get(network.chosen->items, variables[library])));
}

static bool move_to_link(struct network network, enum library library)
{
    struct label name = link_interface();
    if (!*name.text || *value_for(network, library))
        return false;
    AUTO_STRV struct strv names = interface_list();
    const char *exactly = ""; /* NCCL takes a name as a prefix */
    FOR_EACH (other, names)
        if (library == NCCL && has_text(after_prefix(*other, name.text)))
            exactly = "=";
    env_set(network.chosen, variables[library], "%s%s", exactly, name.text);
    return true;
}

bool network_move_nccl_to_link(struct network network)
{
    AUTO_STRV struct strv names = interface_list();
    const char *own = interface_nccl_choice("", &names);
    bool differs = own && !same_text(own, link_interface().text);
    return cluster_membership()->apart && differs && move_to_link(network, NCCL);
}

/* The address that the library will hand to its peers. */
static union address choice_of(struct network network, enum library library)
{
    const char *value = value_for(network, library);
    if (library == NCCL) {
        AUTO_STRV struct strv names = interface_list();
        return interface_address(interface_nccl_choice(value, &names));
    }
    if (!*value) /* gloo uses the host name's address, or else loopback */
        return cluster_resolve_own_name();
    AUTO_FREE char *first = copy_until(value, ",");
    return interface_address(first);
}

json_t *network_reduce_addresses(const json_t *posts)
{
    json_t *each = json_array();
    for (size_t node = 0; node < json_array_size(posts); node++)
        json_array_append(each, json_array_get(posts, (node + 1) % json_array_size(posts)));
    return json_pack("{so}", "each", each);
}

/* The real interfaces of this node, besides the one with this address. */
static json_t *other_interfaces(const union address *address)
{
    AUTO_STRV struct strv names = interface_list();
    struct label used = interface_of(address);
    AUTO_TEXT struct text others = {0};
    FOR_EACH (name, names)
        if (!interface_is_virtual(*name) && !same_text(*name, used.text))
            text_item(&others, ", ", "%s", *name);
    return encode_text(text_get(&others));
}

static json_t *describe_failure(const json_t *next_node, const char *variable, int error)
{
    static const struct advice_rule rules[] = {
        {"same-address !other-interfaces",
         "both nodes have that address, as containers on Docker's default bridge do, behind NAT",
         "use the host's network (docker run --network host)"},
        {"", "[same-address] both nodes have that address",
         "set {variable-name} to an interface that reaches the other nodes ({host-name} also has "
         "{other-interfaces}); [!same-address] open the firewall between the nodes; "
         "[!other-interfaces] if they are containers behind NAT, use the host's network (docker "
         "run --network host)"}};
    const char *host = field_text(next_node, "host");
    const char *text = field_text(next_node, variable);
    const char *others = field_text(json_object_get(next_node, "others"), variable);
    union address address = address_parse(text);
    bool elsewhere = !same_text(field_text(next_node, "place"), host_namespace_id(0).text);
    AUTO_STRV struct strv facts = {0};
    fact_set_if(&facts, "same-address",
                elsewhere && address_is_public(&address) && address_is_local(&address));
    env_set(&facts, "variable-name", "%s", variable);
    env_set(&facts, "host-name", "%.64s", host);
    if (*others)
        env_set(&facts, "other-interfaces", "%.200s", others);
    AUTO_ADVICE struct advice advice = advice_choose(rules, &facts);
    AUTO_FREE char *failure = xformat("%s cannot reach %.64s at %.64s, port %lld (%s)", host_name(),
                                      host, text, field_int(next_node, "port"), strerror(error));
    return json_pack("{so so so}", "text", encode_text(failure), "cause", encode_text(advice.cause),
                     "fix", encode_text(advice.next_step));
}

/* A connection that only tests whether an address can be reached. */
struct trial {
    int fd;
    int error;
    struct fd_watch *watch; /* NULL once the result is known */
};

static void on_connected(void *context)
{
    struct trial *trial = context;
    /* libuv does not read the socket's error, so it is still there. */
    getsockopt(trial->fd, SOL_SOCKET, SO_ERROR, &trial->error, &(socklen_t){sizeof(int)});
    loop_unwatch(&trial->watch);
}

/* Returns the failures, by variable. */
static json_t *try_next_node(const json_t *next_node)
{
    struct trial trials[LIBRARIES];
    int port = (int)field_int(next_node, "port");
    for (int i = 0; i < LIBRARIES; i++) {
        int fd = address_dial(address_parse(field_text(next_node, variables[i])), port);
        trials[i] = (struct trial){.fd = fd, .error = fd < 0 ? errno : ETIMEDOUT};
        if (fd >= 0 && (trials[i].watch = loop_watch(fd, on_connected, &trials[i])))
            loop_watch_for(trials[i].watch, false, true);
    }
    json_t *failures = json_object();
    double deadline = loop_now() + SECONDS_TO_REACH;
    for (int i = 0; i < LIBRARIES; i++) {
        while (trials[i].watch && loop_now() < deadline && !cluster_is_stopping())
            supervisor_wait(deadline);
        loop_unwatch(&trials[i].watch);
        close_at(&trials[i].fd);
        if (trials[i].error && *field_text(next_node, variables[i]) && port > 0)
            json_object_set_new(failures, variables[i],
                                describe_failure(next_node, variables[i], trials[i].error));
    }
    return failures;
}

/* Each node tries the next one's addresses. Returns, by variable, a case in which that library's
 * choice could not be reached. */
static json_t *try_choices(struct network network, int number)
{
    struct port port = PORT_NONE;
    port_reserve(&port, 0, true, network.err);
    json_t *others = json_object();
    json_t *own = json_pack("{si so so so}", "port", port.number, "host", encode_text(host_name()),
                            "place", encode_text(host_namespace_id(0).text), "others", others);
    for (enum library i = NCCL; i < LIBRARIES; i++) {
        union address address = choice_of(network, i);
        json_object_set_new(own, variables[i], encode_text(address_text(&address).text));
        json_object_set_new(others, variables[i], other_interfaces(&address));
    }
    json_auto_t *next = cluster_agree(cluster_key("addresses", number).text, own, network.err);
    json_t *failures = NULL;
    if (next)
        failures = cluster_agree(cluster_key("reach", number).text,
                                 try_next_node(json_object_get(next, "own")), network.err);
    port_release(&port);
    return failures;
}

/* Moves the library to the link's interface if its choice is loopback or virtual, or if `failure`
 * says that a node could not reach another. */
static void correct_choice(struct network network, enum library library, const char *failure)
{
    struct label link = link_interface();
    union address of_link = interface_address(link.text);
    union address address = choice_of(network, library);
    struct label name = interface_of(&address);
    bool is_virtual = interface_is_virtual(name.text) && !same_text(name.text, link.text);
    bool is_unusable = !address_is_public(&address) || !*name.text || is_virtual;
    bool may_be_at_fault = *failure && !address_equal(&address, &of_link);
    if ((is_unusable || may_be_at_fault) && move_to_link(network, library))
        say("setting %s=%s: %s", variables[library], link.text,
            text_or(failure, "its own choice cannot reach other nodes"));
}

int network_choose_interfaces(struct network network, struct findings *findings)
{
    if (!cluster_membership()->apart) {
        SKIP(findings, CLUSTER_NETWORK, "all launchers are on one machine");
        return 0;
    }
    json_auto_t *failures = NULL;
    for (int turn = 0; turn < 2; turn++) {
        for (enum library i = NCCL; i < LIBRARIES; i++)
            correct_choice(network, i, field_text(json_object_get(failures, variables[i]), "text"));
        json_decref(failures);
        failures = try_choices(network, turn);
        if (!failures)
            return -1;
        if (!json_object_size(failures))
            break;
    }
    const char *variable;
    const json_t *failure;
    json_object_foreach (failures, variable, failure) {
        WARN(findings, CLUSTER_NETWORK, field_text(failure, "fix"), "%s, the address for %s",
             field_text(failure, "text"), variable);
        WARN(findings, CLUSTER_NETWORK, NULL, "%s", field_text(failure, "cause"));
    }
    PASS(findings, CLUSTER_NETWORK, "each node reaches the next where NCCL and gloo will listen");
    FOR_EACH (setting, *network.chosen)
        PASS(findings, CLUSTER_NETWORK, "a launch here sets %s", *setting);
    return 0;
}
