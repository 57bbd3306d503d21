/* Reads the rendezvous options as torchrun does. What they leave out may come from Slurm. */
#include "base/parse.h"
#include "launcher/config/scheduler.h"
#include "rendezvous/address.h"

#define STATIC_PORT 29500
#define C10D_PORT 29400

static void read_nodes(struct rdzv_settings *rdzv, const struct placement *placement,
                       struct reader *reader)
{
    AUTO_FREE char *placed = xformat("%d", placement->nodes);
    const char *nodes = value_given(reader, OPT_NNODES) ? "" : placed;
    value_word(reader, OPT_NNODES, &nodes);
    nodes = placement->has_nnodes ? placed : nodes;
    const char *colon = strchr(nodes, ':');
    AUTO_FREE char *first = xstrndup(nodes, strcspn(nodes, ":"));
    if (!parse_int(first, 1, INT_MAX, &rdzv->least) ||
        !parse_int(colon ? colon + 1 : first, rdzv->least, INT_MAX, &rdzv->most))
        value_reject(reader, OPT_NNODES, "give a number of nodes, or MIN:MAX with 0 < MIN <= MAX");
    else if (rdzv->least > 1 && value_given(reader, OPT_STANDALONE))
        value_reject(reader, OPT_NNODES, "--standalone means one node; leave out one of the two");
    else if (value_given(reader, OPT_STANDALONE))
        rdzv->most = 1;
    else if (rdzv->most > MAX_NODES)
        value_reject(reader, OPT_NNODES, "a job has at most %d nodes", MAX_NODES);
    if (rdzv->is_static && rdzv->least < rdzv->most && !reader->failed) {
        say_warning("--nnodes %s: a static job waits for all %d, as under torchrun; an elastic one "
                    "needs --rdzv-backend c10d",
                    nodes, rdzv->most);
        rdzv->least = rdzv->most;
    }
    rdzv->node_rank = rdzv->is_static ? 0 : -1;
    rdzv->node_rank = placement->node_rank < 0 ? rdzv->node_rank : placement->node_rank;
    if (rdzv->is_static && rdzv->node_rank >= rdzv->most && !value_given(reader, OPT_NODE_RANK))
        value_reject(
            reader, OPT_NNODES,
            "srun has started %d launchers; leave out --nnodes, or give srun as many nodes",
            placement->nodes);
    value_int(reader, OPT_NODE_RANK, 0, INT_MAX, &rdzv->node_rank);
    if (!rdzv->is_static && rdzv->node_rank >= rdzv->most)
        rdzv->node_rank = -1; /* torchrun ignores it there */
    else if (rdzv->node_rank >= rdzv->most && rdzv->most == 1)
        value_reject(reader, OPT_NODE_RANK, "the only node of a job is node 0; see --nnodes");
    else if (rdzv->node_rank >= rdzv->most)
        value_reject(reader, OPT_NODE_RANK, "the nodes are 0 to %d; see --nnodes", rdzv->most - 1);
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

static void read_address(struct meeting_config *meeting, const struct placement *placement,
                         struct reader *reader)
{
    struct rdzv_settings *rdzv = &meeting->rdzv;
    int port = -1;
    const char *master = read_host(reader, OPT_MASTER_ADDR, &port);
    const char *port_text = NULL;
    value_word(reader, OPT_MASTER_PORT, &port_text);
    if (port_text)
        value_int(reader, OPT_MASTER_PORT, 0, 65535, &port);
    int endpoint_port = -1;
    const char *endpoint = read_host(reader, OPT_RDZV_ENDPOINT, &endpoint_port);
    port = endpoint_port >= 0 || (endpoint && !rdzv->is_static) ? endpoint_port : port;
    const char *local = read_host(reader, OPT_LOCAL_ADDR, &(int){0});
    const char *id = placement->run_id ? placement->run_id : "none";
    value_text(reader, OPT_RDZV_ID, &id);

    rdzv->host = endpoint ? endpoint : (master ? master : placement->host);
    rdzv->port = port >= 0 ? port : (rdzv->is_static ? STATIC_PORT : C10D_PORT);
    if (port < 0 && placement->port) {
        rdzv->port = placement->port;
        rdzv->port_choices = SLURM_PORT_CHOICES;
    }
    rdzv->local_addr = rdzv->is_static ? NULL : local;
    rdzv->run_id = id;
    if (rdzv->most > 1 && rdzv->port == 0)
        value_reject(reader,
                     endpoint_port == 0 ? OPT_RDZV_ENDPOINT
                                        : (port_text ? OPT_MASTER_PORT : OPT_MASTER_ADDR),
                     "port 0 is not allowed with several nodes; give a fixed port");
    if (!rdzv->is_static || rdzv->most > 1) { /* --standalone is never static */
        meeting->address = local;
        meeting->run_id = value_given(reader, OPT_STANDALONE) ? NULL : id;
    } else if (!endpoint && port < 0) { /* torchrun treats this as --standalone */
        meeting->address = local ? local : master;
        meeting->address_is_hint = !local;
        meeting->run_id = placement->run_id ? id : NULL;
    } else {
        meeting->address = endpoint ? endpoint : master;
        meeting->port = port < 0 ? 0 : port;
        meeting->run_id = id;
    }
}

void config_read_meeting(struct config *config, struct reader *reader)
{
    struct rdzv_settings *rdzv = &config->meeting.rdzv;
    *rdzv = (struct rdzv_settings){
        .is_static = read_backend(reader), .port_choices = 1, .local_ranks = 1};
    struct placement placement = scheduler_place(config, reader);
    read_nodes(rdzv, &placement, reader);
    read_address(&config->meeting, &placement, reader);
    config_read_settings(rdzv, reader);
    config_read_secret(rdzv, reader);
    if (!reader->failed)
        scheduler_warn(config, &placement, reader);
}
