#include "launcher/cluster/host_node.h"

#include "base/channel.h"
#include "base/host.h"
#include "launcher/cluster/frame.h"
#include "launcher/process/supervisor.h"
#include "rendezvous/net.h"

#include <pthread.h>
#include <sys/prctl.h>

#define SECONDS_TO_CONNECT 8
#define MILLISECONDS_FOR_THE_BEST_ADDRESS 200

struct host_node host_node;

void host_node_tell(json_t *news)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    AUTO_TEXT struct text frame = {0};
    frame_add_json(&frame, FRAME_NEWS, news);
    pthread_mutex_lock(&lock);
    if (host_node.id) /* the agent never blocks, so this does not */
        send(AGENT_FD, frame.data, frame.length, MSG_NOSIGNAL);
    pthread_mutex_unlock(&lock);
}

/* The user knows the job by the id that it has on their machine. */
static void tell_message(enum style style, const char *text)
{
    AUTO_FREE char *safe = printable(text);
    char *id = strstr(safe, make_label(" %s", host_node.id).text);
    if (id)
        memcpy(id + 1, host_node.part_of, strnlen(host_node.part_of, strlen(host_node.id)));
    host_node_tell(json_pack("{so si}", "say", encode_text(safe), "style", style));
}

void host_node_open(void)
{
    static char *words;
    if (!(words = copy_or_null(getenv(HOST_NODE_VARIABLE))))
        return;
    char *rest = words;
    host_node.id = strsep(&rest, " ");
    host_node.part_of = strsep(&rest, " ");
    host_node.log = or_empty(rest);
    fcntl(AGENT_FD, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_NAME, "gpulaunch"); /* otherwise ps shows "exe" */
    messages_sink = tell_message;
}

/* Those of bridges and tunnels come last. */
static json_t *list_addresses(void)
{
    AUTO_FREE char *lines = interface_all_addresses();
    AUTO_STRV struct strv texts = strv_split(lines, "\n");
    json_t *list = json_array();
    size_t real = 0;
    FOR_EACH (text, texts) {
        union address address = address_parse(*text);
        if (!address_is_public(&address) || starts_with(*text, "fe80:"))
            continue;
        bool is_worse =
            interface_is_virtual(interface_of(&address).text) || address_is_temporary(&address);
        json_array_insert_new(list, is_worse ? json_array_size(list) : real++, json_string(*text));
    }
    return list;
}

/* Tries all addresses side by side, and returns the first in the list that answers, or NULL. */
static char *find_reachable(const struct strv *addresses, int port)
{
    AUTO_FREE struct pollfd *calls = xcalloc(addresses->count + 1, sizeof *calls);
    for (size_t i = 0; i < addresses->count; i++) {
        union address address = address_parse(addresses->items[i]);
        /* Every host has the same address on Docker's bridge. */
        calls[i].fd = address_is_local(&address) ? -1 : address_dial(address, port);
        calls[i].events = POLLOUT;
    }
    poll(calls, addresses->count > 0, MILLISECONDS_FOR_THE_BEST_ADDRESS);
    char *found = NULL;
    double deadline = loop_now() + SECONDS_TO_CONNECT;
    do {
        poll(calls, addresses->count, 0);
        for (size_t i = addresses->count; i-- > 0;)
            if (calls[i].revents == POLLOUT)
                found = addresses->items[i];
    } while (!found && supervisor_keep_waiting(deadline));
    FOR_ARRAY (call, calls, addresses->count)
        close_at(&call->fd);
    return found;
}

/* Returns node 0's offer once all nodes have reached this stage, or NULL. */
static json_t *pass_stage(json_t *news)
{
    static struct channel agent = {.fd = AGENT_FD};
    json_t *reply;
    host_node_tell(news);
    /* The loop cannot watch the socket, since host_node_tell needs it to block. */
    while (!(reply = channel_next(&agent)) && !supervisor_stop_requests()->first) {
        if (poll(&(struct pollfd){AGENT_FD, POLLIN, 0}, 1, 20) > 0 && !channel_fill(&agent))
            supervisor_request_stop(); /* the connection was lost before the start */
        supervisor_wait(loop_now());
    }
    return reply;
}

/* Returns the problem, or NULL. */
static char *choose_endpoint(struct rdzv_settings *rdzv, const json_t *offer)
{
    static struct strv addresses;
    rdzv->port = (int)field_int(offer, "port");
    rdzv->is_host = rdzv->node_rank == 0;
    if (same_text(field_text(offer, "place"), host_namespace_id(0).text))
        return NULL; /* the default is loopback */
    addresses = decode_texts(json_object_get(offer, "addresses"));
    char *found = find_reachable(&addresses, rdzv->port);
    AUTO_FREE char *tried = strv_join(&addresses, ", ");
    if (!found)
        return xformat("it cannot connect to the first host, at port %d of %s\nlet the hosts "
                       "reach each other on all TCP ports; behind NAT, give --master-addr",
                       rdzv->port, text_or(tried, "no address"));
    rdzv->host = found;
    return NULL;
}

void host_node_meet(const struct config *config, struct rdzv_settings *rdzv, size_t gpus)
{
    static bool has_met;
    if (!host_node.id || has_met)
        return;
    has_met = rdzv->signalled_together = true;
    bool chooses = rdzv->most > 1 && !config->nodes.master.host;
    struct port port = PORT_NONE;
    struct error err = {0};
    if (chooses && rdzv->node_rank == 0)
        port_reserve(&port, MAX(config->nodes.master_port, 0), true, &err);
    json_auto_t *offer = pass_stage(
        json_pack("{si si sI so s{ss so si}}", "stage", 1, "ranks", rdzv->local_ranks, "gpus",
                  (json_int_t)gpus, "problem", encode_text(err.text), "offer", "place",
                  host_namespace_id(0).text, "addresses", list_addresses(), "port", port.number));
    AUTO_FREE char *problem = offer && chooses ? choose_endpoint(rdzv, offer) : NULL;
    if (offer)
        json_decref(pass_stage(json_pack("{si ss?}", "stage", 2, "problem", problem)));
    port_release(&port);
}
