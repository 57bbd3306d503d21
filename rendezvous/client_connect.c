/* Which node listens: node 0 of a static job. Under c10d, the node with is_host=1, or the first on
 * the machine that has the endpoint's address, or else the one with node rank 0.
 *
 * A node that listens although the address is not its own, as behind a Kubernetes service, also
 * connects to that address. If another launcher answers, this node stops listening. */
#include "rendezvous/client_connect.h"

#include "base/host.h"
#include "rendezvous/interface.h"
#include "rendezvous/server.h"

#include <sys/epoll.h>

#define SECONDS_TO_CONNECT 4
#define SECONDS_TO_GREET 15
#define SECONDS_TO_GREET_AMONG_CHOICES 3
#define NOTICE_EVERY 30

char *connect_describe_endpoint(const struct rdzv_settings *rdzv)
{
    return xformat(strchr(rdzv->host, ':') ? "[%s]:%d" : "%s:%d", rdzv->host, rdzv->port);
}

static bool endpoint_is_here(const struct connection *connection)
{
    const struct resolved *found = resolver_result(connection->resolver);
    for (size_t i = 0; found && i < found->count; i++)
        if (!address_is_public(&found->addresses[i]) || *interface_of(&found->addresses[i]).text)
            return true;
    return interface_is_local(connection->rdzv.host);
}

static bool should_listen(const struct connection *connection)
{
    const struct rdzv_settings *rdzv = &connection->rdzv;
    if (rdzv->is_static)
        return rdzv->node_rank == 0;
    return rdzv->is_host >= 0 ? rdzv->is_host
                              : rdzv->node_rank == 0 || endpoint_is_here(connection);
}

static void begin_call(struct connection *connection, int fd)
{
    connection->call = link_open(fd, connection->epoll, NULL, false, connection->rdzv.secret);
    connection->called_at = connection->now;
    connection->sent_join = false;
}

static void try_listening(struct connection *connection)
{
    struct rdzv_settings *rdzv = &connection->rdzv;
    struct port port = PORT_NONE;
    struct error err;
    int choice = 0;
    while (choice < rdzv->port_choices && port_reserve(&port, rdzv->port + choice, true, &err))
        choice++;
    int own = -1;
    if (choice < rdzv->port_choices &&
        (connection->server = server_open(rdzv, port, connection->reduce, &own, connection->now))) {
        rdzv->port += choice;
        epoll_ctl(connection->epoll, EPOLL_CTL_ADD, connection->server->epoll,
                  &(struct epoll_event){.events = EPOLLIN});
        connection->callee = (struct label){""};
        connection->port = rdzv->port;
        begin_call(connection, own);
        return;
    }
    if (connection->cannot_listen)
        return;
    struct text why = {0};
    text_printf(&why, "port %d ", rdzv->port);
    /* Under c10d the holder is most likely another of the job's launchers. */
    if (errno != EADDRINUSE || !rdzv->is_static) {
        text_printf(&why, "cannot be used here (%s)", strerror(errno));
    } else {
        text_printf(&why, "is in use by ");
        port_describe_holder(&why, rdzv->port);
    }
    connection->cannot_listen = text_take(&why);
}

static void note_failure(struct connection *connection, const char *why)
{
    text_item(&connection->tried, "; ", "%s port %d: %s", connection->callee.text, connection->port,
              why);
    link_close(&connection->call);
}

/* Handles a refusal, which a retry would not change. `why` is a phrase as from wire_fault. */
static void refused(struct connection *connection, const char *why, bool by_gpulaunch)
{
    AUTO_FREE char *endpoint = connect_describe_endpoint(&connection->rdzv);
    const char *cannot_listen = connection->rdzv.is_static ? connection->cannot_listen : NULL;
    if ((connection->server && !by_gpulaunch) ||
        (connection->rdzv.port_choices > 1 && !cannot_listen))
        note_failure(connection, why);
    else
        connection->failure =
            xformat("cannot join the job: the program at %s %s%s%s%s", endpoint, why,
                    cannot_listen ? "\nas node 0, this node should listen there, but " : "",
                    cannot_listen ? cannot_listen : "",
                    cannot_listen ? "; choose another --master-port" : "");
}

static void send_join(struct connection *connection)
{
    const struct rdzv_settings *rdzv = &connection->rdzv;
    connection->sent_join = true;
    connection->joined_at = connection->now;
    link_send(connection->call, "join",
              json_pack("{sI so ss so sb si si si si so so so sI}", "uid", (json_int_t)geteuid(),
                        "user", encode_text(user_name(geteuid()).text), "purpose", rdzv->purpose,
                        "run_id", encode_text(rdzv->run_id), "static", rdzv->is_static, "least",
                        rdzv->least, "most", rdzv->most, "node_rank", rdzv->node_rank, "ranks",
                        rdzv->local_ranks, "host", encode_text(host_name()), "local_addr",
                        encode_text(rdzv->local_addr), "script", encode_text(rdzv->script),
                        "checksum", (json_int_t)rdzv->script_checksum));
}

static void handle_welcome(struct connection *connection, const json_t *welcome)
{
    struct rdzv_settings *rdzv = &connection->rdzv;
    connection->link = connection->call;
    connection->call = NULL;
    connection->link->wire.limit = WIRE_MESSAGE_MAX;
    rdzv->port = connection->port;
    free(connection->endpoint_name);
    connection->endpoint_name = xstrndup(field_text(welcome, "host"), 64);
    rdzv->silence = field_number(welcome, "silence");
    rdzv->link_timeout = field_number(welcome, "link_timeout");
    int restarts = (int)field_int(welcome, "max_restarts");
    AUTO_FREE char *text =
        xformat("the endpoint's --max-restarts %d is used for the job, not this node's %d",
                restarts, rdzv->max_restarts);
    if (restarts != rdzv->max_restarts)
        connection->notice(text, true);
    rdzv->max_restarts = restarts;
    if (rdzv->notifies && !field_bool(welcome, "notifies"))
        connection->notice("the endpoint's node runs --notify for the job, but was not given it; "
                           "give it to every node",
                           true);
}

static void stop_being_endpoint(struct connection *connection)
{
    epoll_ctl(connection->epoll, EPOLL_CTL_DEL, connection->server->epoll, NULL);
    link_close(&connection->link);
    server_close(&connection->server);
    connection->rdzv.is_host = 0;
}

static void serve_call(struct connection *connection)
{
    struct link *link = connection->call;
    link_pump(link);
    json_auto_t *reply = link_next(link);
    double waited = connection->now - connection->called_at;
    bool is_own = !*connection->callee.text;
    if (link->wire.state == WIRE_OPEN && !is_own && wire_is_loop(&link->wire)) {
        connection->rdzv.is_host = 1;
        link_close(&connection->call);
    } else if (link->wire.state == WIRE_OPEN && !connection->sent_join) {
        if (connection->server && !is_own)
            stop_being_endpoint(connection);
        send_join(connection);
    } else if (strcmp(field_text(reply, "is"), "welcome") == 0) {
        handle_welcome(connection, reply);
    } else if (reply) {
        AUTO_FREE char *why = xformat("has refused this node: %s", field_text(reply, "why"));
        refused(connection, why, true);
    } else if (wire_fault(&link->wire)) {
        refused(connection, wire_fault(&link->wire), link->wire.state != WIRE_FOREIGN);
    } else if (link->ended) {
        note_failure(connection, link->error ? strerror(link->error) : "it closed the connection");
    } else if (!is_own && !address_far(link->fd).any.sa_family) {
        if (waited > SECONDS_TO_CONNECT)
            note_failure(connection,
                         "no answer; a firewall may block it, or the machine may be down");
    } else if (!is_own &&
               waited > (connection->rdzv.port_choices > 1 || connection->rdzv.node_rank == 0
                             ? SECONDS_TO_GREET_AMONG_CHOICES
                             : fmin(SECONDS_TO_GREET, connection->rdzv.dial_timeout / 2))) {
        refused(connection,
                "does not answer as gpulaunch does: it is a torchrun, or the store of a job "
                "that has already started; all nodes of a job must run gpulaunch",
                false);
    }
}

static void end_pass(struct connection *connection)
{
    free(connection->last_tried);
    connection->last_tried = text_take(&connection->tried);
    connection->next = 0;
    connection->retry_at =
        connection->now + fmin(1, 0.02 + ((connection->now - connection->began) / 4));
    /* A pod's name resolves only once it runs, and to a new address each time. */
    resolver_drop(&connection->resolver);
    if (connection->cannot_listen && connection->rdzv.is_static)
        connection->failure = xformat("node 0 cannot listen: %s; choose another --master-port",
                                      connection->cannot_listen);
}

static void call_next(struct connection *connection)
{
    const struct rdzv_settings *rdzv = &connection->rdzv;
    connection->resolver = connection->resolver ? connection->resolver : resolver_start(rdzv->host);
    if (!connection->server && !connection->next && should_listen(connection))
        try_listening(connection);
    const struct resolved *found = resolver_result(connection->resolver);
    if (connection->call || !found)
        return;
    if (connection->server && endpoint_is_here(connection)) {
        connection->rdzv.is_host = 1;
    } else if (connection->next < found->count * (size_t)rdzv->port_choices) {
        const union address *address = &found->addresses[connection->next % found->count];
        connection->port = rdzv->port + (int)(connection->next++ / found->count);
        connection->callee = address_text(address);
        int fd = address_dial(*address, connection->port);
        if (fd < 0)
            note_failure(connection, strerror(errno));
        else
            begin_call(connection, fd);
    } else {
        if (!found->count)
            text_printf(&connection->tried, "the name does not resolve here (%s)", found->problem);
        end_pass(connection);
    }
}

static void check_timeout(struct connection *connection)
{
    const struct rdzv_settings *rdzv = &connection->rdzv;
    double timeout = rdzv->dial_timeout + rdzv->wait_for_gpus;
    bool expired = connection->now - connection->began > timeout;
    if (!expired && connection->now < connection->next_notice)
        return;
    connection->next_notice = connection->now + NOTICE_EVERY;
    const char *tried =
        connection->last_tried ? connection->last_tried : text_get(&connection->tried);
    AUTO_FREE char *endpoint = connect_describe_endpoint(rdzv);
    AUTO_FREE char *text = xformat(
        "%s at %s: %s", rdzv->is_static ? "node 0" : "the endpoint", endpoint,
        *tried ? tried : (connection->call ? "no answer yet" : "the name server does not answer"));
    AUTO_FREE char *waiting = xformat("waiting for %s", text);
    if (expired)
        connection->failure = xformat(
            "gave up after %s on %s\nnobody is hosting the job there; %s",
            show_duration(timeout).text, text,
            rdzv->is_static ? "start node 0, or fix --master-addr"
                            : "give the node at that address --rdzv-conf is_host=1, and start it");
    else
        connection->notice(waiting, false);
}

bool connect_is_unfinished(const struct connection *connection)
{
    return !connection->link ||
           (connection->server && connection->rdzv.is_host != 1 &&
            connection->rdzv.port_choices == 1 && !server_peers(connection->server));
}

enum connect_result connect_step(struct connection *connection)
{
    const struct link *call = connection->call;
    if (call)
        serve_call(connection);
    if (call && connection->link == call)
        return CONNECT_WELCOMED;
    if (!connection->failure && connect_is_unfinished(connection) && !connection->call &&
        connection->now >= connection->retry_at)
        call_next(connection);
    /* With a MIN above 1, this node's own server applies the timeout. */
    if (!connection->failure && connect_is_unfinished(connection) &&
        (!connection->server || connection->rdzv.least == 1))
        check_timeout(connection);
    return connection->failure ? CONNECT_FAILED : CONNECT_WAITING;
}

void connect_close(struct connection *connection)
{
    link_close(&connection->link);
    link_close(&connection->call);
    resolver_drop(&connection->resolver);
    server_close(&connection->server);
    close_at(&connection->epoll);
    text_free(&connection->tried);
    free(connection->last_tried);
    free(connection->cannot_listen);
    free(connection->failure);
    free(connection->endpoint_name);
}
