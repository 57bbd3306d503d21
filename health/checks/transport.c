#include "health/checks/transport.h"

/* NCCL always opens a network. But launchers on one host, and nodes that NVLink joins, may send
 * nothing through it. If NVLS carries all, the log names no transport. */
static bool uses_network(const struct probe_result *result)
{
    return contains_any(result->transports, "NET/");
}

bool transport_is_tcp(const struct probe_result *result)
{
    return uses_network(result) && strcasecmp(result->network.text, "Socket") == 0;
}

/* The words are those of NCCL 2.18 to 2.32. */
struct tcp_reason transport_tcp_reason(const struct probe_result *result,
                                       const struct rdma_use *ports)
{
    const char *log = result->log;
    if (!transport_is_tcp(result) || !ports->wanted)
        return (struct tcp_reason){0};
    if (!ports->count)
        return (struct tcp_reason){RDMA_NO_DEVICE, RDMA_DEVICE_FIX};
    if (ports->needs_plugin && contains_any(log, "NET/Plugin: Could not find|No plugin found"))
        return (struct tcp_reason){
            "NCCL finds no network plug-in, which this adapter needs",
            "install the plug-in (aws-ofi-nccl for EFA), and add it to LD_LIBRARY_PATH"};
    if (contains_any(log, "Failed to open libibverbs|not open libibverbs.so.1"))
        return (struct tcp_reason){
            "NCCL cannot load libibverbs",
            "install rdma-core (on Debian: libibverbs1 and ibverbs-providers)"};
    if (!ports->needs_plugin && contains_any(log, "NET/IB : No device found"))
        return (struct tcp_reason){
            "NCCL finds no adapter through libibverbs",
            "see whether ibv_devinfo lists it; if not, install ibverbs-providers"};
    return (struct tcp_reason){"the reason is unknown",
                               "look for NET/ in the output of NCCL_DEBUG=INFO"};
}

json_t *transport_describe(const struct probe_result *result, const struct rdma_use *ports)
{
    if (!uses_network(result))
        return json_pack("{so}", "direct", encode_text(result->transports));
    struct tcp_reason tcp = transport_tcp_reason(result, ports);
    json_t *post =
        json_pack("{so sb ss? ss?}", "network", encode_text(result->network.text), "gpudirect",
                  contains_any(result->log, GPUDIRECT_IN_LOG), "why", tcp.why, "fix", tcp.fix);
    if (transport_is_tcp(result) && !ports->wanted && *ports->excluded_by.text)
        json_object_set_new(post, "setting", encode_text(ports->excluded_by.text));
    return post;
}

json_t *transport_reduce(const json_t *posts)
{
    json_t *answer = json_object();
    size_t users = 0;
    size_t gpudirect = 0;
    AUTO_TEXT struct text warning = {0};
    AUTO_TEXT struct text fix = {0};
    size_t node;
    json_t *post;
    json_array_foreach (posts, node, post) {
        json_object_update_missing(answer, post);
        users += *field_text(post, "network") != '\0';
        gpudirect += field_bool(post, "gpudirect");
        const char *why = field_text(post, "why");
        if (strstr(text_get(&warning), why))
            continue;
        AUTO_NUMBERS struct numbers same = {0};
        for (size_t other = node; other < json_array_size(posts); other++)
            if (same_text(why, field_text(json_array_get(posts, other), "why")))
                numbers_add(&same, (int)other);
        text_item(&warning, "\n", "NCCL uses TCP (Socket), although an RDMA port is active on ");
        text_add_list(&warning, "node", &same);
        text_printf(&warning, ": %s", why);
        text_printf(&fix, "%s\n", field_text(post, "fix"));
    }
    text_printf(&fix, "if you want TCP, export NCCL_NET=Socket");
    const char *network = text_or(field_text(answer, "network"), field_text(answer, "direct"));
    AUTO_TEXT struct text route = {0};
    text_printf(&route, "%.200s", network);
    if (*field_text(answer, "setting"))
        text_printf(&route, ", because of %s", field_text(answer, "setting"));
    if (gpudirect)
        text_printf(&route, " with GPUDirect RDMA");
    if (gpudirect && gpudirect < users)
        text_printf(&route, " on only %zu of %zu nodes", gpudirect, users);
    fields_add(answer, json_pack("{so so so so}", "network", encode_text(network), "route",
                                 encode_text(route.data), "warning", encode_text(warning.data),
                                 "fix", encode_text(fix.data)));
    return answer;
}

void check_cluster_transport(struct findings *findings, const json_t *answer)
{
    if (*field_text(answer, "warning"))
        WARN(findings, CLUSTER_TRANSPORT, field_text(answer, "fix"), "%s",
             field_text(answer, "warning"));
    if (*field_text(answer, "route"))
        PASS(findings, CLUSTER_TRANSPORT, "%s", field_text(answer, "route"));
    SKIP(findings, CLUSTER_TRANSPORT, "NCCL's log did not name it");
}
