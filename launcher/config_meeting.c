#include "launcher/config_meeting.h"

#include "base/parse.h"
#include "launcher/config.h"
#include "rendezvous/endpoint.h"

#include <limits.h>
#include <string.h>

static void read_nodes(struct reader *reader, bool is_static)
{
    const char *nodes = value_given(reader, OPT_NNODES) ? "" : "1";
    value_word(reader, OPT_NNODES, &nodes);
    const char *colon = strchr(nodes, ':');
    AUTO_FREE char *first = xstrndup(nodes, strcspn(nodes, ":"));
    int least;
    int most;
    if (!parse_int(first, 1, INT_MAX, &least) ||
        !parse_int(colon ? colon + 1 : first, least, INT_MAX, &most))
        value_reject(reader, OPT_NNODES, "give a number of nodes, or MIN:MAX with 0 < MIN <= MAX");
    else if (most > 1 && !(least == 1 && value_given(reader, OPT_STANDALONE)))
        value_reject(reader, OPT_NNODES,
                     "this gpulaunch runs a job on one node only; use torchrun for several");
    int node_rank = 0;
    value_int(reader, OPT_NODE_RANK, 0, INT_MAX, &node_rank);
    if (node_rank > 0 && is_static)
        value_reject(reader, OPT_NODE_RANK, "the only node of a job is node 0; see --nnodes");
}

static void read_settings(struct reader *reader)
{
    const char *text = "";
    value_word(reader, OPT_RDZV_CONF, &text);
    AUTO_STRV struct strv settings = strv_split(text, ",");
    for (size_t i = 0; i < settings.count; i++) {
        const char *setting = settings.items[i] + strspn(settings.items[i], " ");
        const char *equals = strchr(setting, '=');
        if (!equals || equals == setting || !equals[1])
            value_reject(reader, OPT_RDZV_CONF, "write KEY=VALUE,KEY=VALUE");
    }
}

static const char *read_host(struct reader *reader, enum option_id id, int *port)
{
    const char *text = NULL;
    value_word(reader, id, &text);
    char *host = text ? endpoint_parse(text, port) : NULL;
    if (text && !host)
        value_reject(reader, id, "write HOST, HOST:PORT or [IPV6]:PORT, with a port up to 65535");
    const char *kept = host ? value_keep(reader, host) : "";
    return *kept ? kept : NULL;
}

static bool read_backend(struct reader *reader)
{
    const char *backend = "static";
    value_word(reader, OPT_RDZV_BACKEND, &backend);
    if (value_given(reader, OPT_STANDALONE))
        return false;
    if (strcmp(backend, "static") != 0 && strcmp(backend, "c10d") != 0)
        value_reject(
            reader, OPT_RDZV_BACKEND,
            "etcd and other back ends are Python plug-ins; use c10d, which needs no server");
    return strcmp(backend, "static") == 0;
}

void config_read_meeting(struct config *config, struct reader *reader)
{
    struct meeting_config *meeting = &config->meeting;
    bool is_static = read_backend(reader);
    read_nodes(reader, is_static);
    read_settings(reader);
    int port = -1;
    const char *master = read_host(reader, OPT_MASTER_ADDR, &port);
    const char *port_text = NULL;
    value_word(reader, OPT_MASTER_PORT, &port_text);
    if (port_text)
        value_int(reader, OPT_MASTER_PORT, 0, 65535, &port);
    const char *endpoint = read_host(reader, OPT_RDZV_ENDPOINT, &port);
    const char *local = read_host(reader, OPT_LOCAL_ADDR, &(int){0});
    const char *id = "none";
    value_text(reader, OPT_RDZV_ID, &id);

    if (value_given(reader, OPT_STANDALONE))
        *meeting = (struct meeting_config){.address = local};
    else if (!is_static)
        *meeting = (struct meeting_config){.address = local, .run_id = id};
    else if (!endpoint && port < 0) /* torchrun takes this for --standalone */
        *meeting =
            (struct meeting_config){.address = local ? local : master, .address_is_hint = !local};
    else
        *meeting = (struct meeting_config){
            .address = endpoint ? endpoint : master, .port = port < 0 ? 0 : port, .run_id = id};
}
