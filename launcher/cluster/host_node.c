#include "launcher/cluster/host_node.h"

#include "base/conn.h"
#include "base/host.h"
#include "launcher/cluster/frame.h"
#include "launcher/process/supervisor.h"
#include "rendezvous/net.h"

#include <pthread.h>

#define SECONDS_TO_CONNECT 8
#define SECONDS_FOR_A_BETTER_ADDRESS 0.2

struct host_node host_node;

void host_node_tell(json_t *news)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    AUTO_TEXT struct text frame = {0};
    frame_add_json(&frame, FRAME_NEWS, news);
    pthread_mutex_lock(&lock);
    if (host_node.id) /* the agent never blocks, so this does not */
        send(NEWS_FD, frame.data, frame.length, MSG_NOSIGNAL);
    pthread_mutex_unlock(&lock);
}

static void tell_message(enum verbosity least, enum style style, const char *text)
{
    AUTO_FREE char *safe = printable(text);
    host_node_tell(
        json_pack("{so si si}", "say", encode_text(safe), "least", least, "style", style));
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
    fcntl(NEWS_FD, F_SETFD, FD_CLOEXEC);
    fcntl(PROCEED_FD, F_SETFD, FD_CLOEXEC);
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
static const char *find_reachable(const struct strv *addresses, int port)
{
    AUTO_FREE struct pollfd *calls = xcalloc(addresses->count + 1, sizeof *calls);
    for (size_t i = 0; i < addresses->count; i++) {
        union address address = address_parse(addresses->items[i]);
        /* Every host has the same address on Docker's bridge. */
        calls[i].fd = address_is_local(&address) ? -1 : address_dial(address, port);
        calls[i].events = POLLOUT;
    }
    const char *found = NULL;
    double began = loop_now();
    for (bool is_pending = true; is_pending && !found;) {
        supervisor_wait(loop_now() + 0.001);
        poll(calls, addresses->count, 10);
        bool is_late = loop_now() > began + SECONDS_FOR_A_BETTER_ADDRESS;
        is_pending = false;
        for (size_t i = 0; i < addresses->count && !found; i++) {
            if (calls[i].revents == POLLOUT && (is_late || !is_pending))
                found = addresses->items[i];
            else if (calls[i].revents & ~POLLOUT)
                close_at(&calls[i].fd);
            is_pending |= calls[i].fd >= 0;
        }
        is_pending &= loop_now() < began + SECONDS_TO_CONNECT && !supervisor_stop_requests()->first;
    }
    FOR_ARRAY (call, calls, addresses->count)
        close_at(&call->fd);
    return found;
}

static void on_proceed(struct conn *conn)
{
    if (conn->ended) /* the connection was lost before the start */
        supervisor_request_stop();
}

/* Returns what node 0 has told of this stage, once all nodes have reached it; or NULL. */
static json_t *pass_stage(struct conn *conn, json_t *news)
{
    json_t *reply;
    host_node_tell(news);
    while (!(reply = channel_next(&conn->channel)) && supervisor_keep_waiting(INFINITY))
        ;
    return reply;
}

/* Returns the problem, or NULL. */
static char *choose_endpoint(struct rdzv_settings *rdzv, const json_t *first)
{
    static struct label chosen;
    rdzv->port = (int)field_int(first, "port");
    rdzv->is_host = rdzv->node_rank == 0;
    if (same_text(field_text(first, "place"), host_namespace_id(0).text))
        return NULL; /* the default is loopback */
    AUTO_STRV struct strv addresses = decode_texts(json_object_get(first, "addresses"));
    chosen = make_label("%s", or_empty(find_reachable(&addresses, rdzv->port)));
    AUTO_FREE char *tried = strv_join(&addresses, ", ");
    if (!*chosen.text)
        return xformat("it cannot connect to the first host, at port %d of %s\nlet the hosts "
                       "reach each other on all TCP ports; behind NAT, give --master-addr",
                       rdzv->port, text_or(tried, "no address"));
    rdzv->host = chosen.text;
    return NULL;
}

void host_node_meet(const struct config *config, struct rdzv_settings *rdzv, size_t gpus)
{
    static const struct conn_kind kind = {sizeof(struct conn), .received = on_proceed};
    static bool has_met;
    if (!host_node.id || has_met)
        return;
    has_met = rdzv->signalled_together = true;
    struct conn *conn = conn_open(PROCEED_FD, &kind, NULL);
    if (!conn) {
        supervisor_request_stop();
        return;
    }
    bool chooses = rdzv->most > 1 && !config->nodes.master.host;
    struct port port = PORT_NONE;
    struct error err = {0};
    if (chooses && rdzv->node_rank == 0)
        port_reserve(&port, MAX(config->nodes.master_port, 0), true, &err);
    json_auto_t *first = pass_stage(
        conn, json_pack("{si si sI ss so si so}", "stage", 1, "ranks", rdzv->local_ranks, "gpus",
                        (json_int_t)gpus, "place", host_namespace_id(0).text, "addresses",
                        list_addresses(), "port", port.number, "problem", encode_text(err.text)));
    AUTO_FREE char *problem = first && chooses ? choose_endpoint(rdzv, first) : NULL;
    if (first)
        json_decref(pass_stage(conn, json_pack("{si ss?}", "stage", 2, "problem", problem)));
    port_release(&port);
    conn_close(conn);
}
