/* Who listens: node 0 of a static job. Under c10d, the node told so by is_host, or the first on
 * the machine that has the endpoint's address, or else the one given node rank 0.
 *
 * A node that listens although the address is not its own, as behind a Kubernetes service, also
 * calls that address. If another launcher answers, it gives way. */
#include "rendezvous/client.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/proc.h"
#include "rendezvous/interface.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define SECONDS_TO_CONNECT 4
#define SECONDS_TO_GREET 15
#define SECONDS_TO_GREET_AMONG_CHOICES 3
#define NOTICE_EVERY 30

char *search_describe_endpoint(const struct rdzv_settings *rdzv)
{
    return xformat(strchr(rdzv->host, ':') ? "[%s]:%d" : "%s:%d", rdzv->host, rdzv->port);
}

static bool endpoint_is_here(const struct client *client)
{
    const struct resolved *found = resolver_result(client->search.resolver);
    for (size_t i = 0; found && i < found->count; i++)
        if (!address_is_public(&found->addresses[i]) || *interface_of(&found->addresses[i]).text)
            return true;
    return interface_is_local(client->rdzv.host);
}

static bool should_listen(const struct client *client)
{
    const struct rdzv_settings *rdzv = &client->rdzv;
    if (rdzv->is_static)
        return rdzv->node_rank == 0;
    return rdzv->is_host >= 0 ? rdzv->is_host : rdzv->node_rank == 0 || endpoint_is_here(client);
}

static void call(struct client *client, int fd, const char *callee, int port)
{
    struct search *search = &client->search;
    search->call = link_open(fd, client->epoll, NULL, false, client->rdzv.secret);
    search->called_at = client->now;
    search->introduced = false;
    search->port = port;
    snprintf(search->callee.text, sizeof search->callee.text, "%s", callee);
}

static void try_listening(struct client *client)
{
    struct rdzv_settings *rdzv = &client->rdzv;
    struct port port = PORT_NONE;
    struct error err;
    int choice = 0;
    while (choice < rdzv->port_choices && port_reserve(&port, rdzv->port + choice, true, &err))
        choice++;
    int own = -1;
    if (choice < rdzv->port_choices &&
        (client->server = server_open(rdzv, port, client->judge, &own, client->now))) {
        rdzv->port += choice;
        epoll_ctl(client->epoll, EPOLL_CTL_ADD, server_fd(client->server),
                  &(struct epoll_event){.events = EPOLLIN});
        call(client, own, "", rdzv->port);
        return;
    }
    if (client->search.obstacle)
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
    client->search.obstacle = text_take(&why);
}

static void note_failure(struct client *client, const char *why)
{
    struct search *search = &client->search;
    text_item(&search->tried, "; ", "%s port %d: %s", search->callee.text, search->port, why);
    link_close(&search->call);
}

/* An answer that waiting will not change. */
static void refused(struct client *client, const char *predicate, bool by_gpulaunch)
{
    AUTO_FREE char *endpoint = search_describe_endpoint(&client->rdzv);
    const char *obstacle = client->rdzv.is_static ? client->search.obstacle : NULL;
    if ((client->server && !by_gpulaunch) || (client->rdzv.port_choices > 1 && !obstacle))
        note_failure(client, predicate);
    else
        client_give_up(client, "cannot join the job: what listens at %s %s%s%s%s", endpoint,
                       predicate,
                       obstacle ? "\nas node 0, this node should listen there, but " : "",
                       obstacle ? obstacle : "", obstacle ? "; choose another --master-port" : "");
}

static void introduce(struct client *client)
{
    const struct rdzv_settings *rdzv = &client->rdzv;
    client->search.introduced = true;
    client->lease_from = client->pinged_at = client->now;
    link_send(client->search.call, "join",
              json_pack("{sI so ss so sb si si si si so so}", "uid", (json_int_t)geteuid(), "user",
                        encode_text(user_name(geteuid()).text), "purpose", rdzv->purpose, "run_id",
                        encode_text(rdzv->run_id), "static", rdzv->is_static, "least", rdzv->least,
                        "most", rdzv->most, "node_rank", rdzv->node_rank, "ranks",
                        rdzv->local_ranks, "host", encode_text(host_name()), "local_addr",
                        encode_text(rdzv->local_addr)));
}

static void settle(struct client *client, const json_t *welcome)
{
    struct rdzv_settings *rdzv = &client->rdzv;
    client->link = client->search.call;
    client->search.call = NULL;
    client->link->wire.limit = WIRE_MESSAGE_MAX;
    client->awaits_pong = false;
    rdzv->port = client->search.port;
    rdzv->silence = field_number(welcome, "silence");
    rdzv->link_timeout = field_number(welcome, "link_timeout");
    int restarts = (int)field_int(welcome, "max_restarts");
    AUTO_FREE char *text = xformat("the endpoint's --max-restarts %d holds for the job, not this "
                                   "node's %d",
                                   restarts, rdzv->max_restarts);
    if (restarts != rdzv->max_restarts)
        client->notice(text, true);
    rdzv->max_restarts = restarts;
    client->said_ready = false;
}

static void give_way(struct client *client)
{
    epoll_ctl(client->epoll, EPOLL_CTL_DEL, server_fd(client->server), NULL);
    link_close(&client->link);
    server_close(&client->server);
    client->rdzv.is_host = 0;
}

static void follow_call(struct client *client)
{
    struct search *search = &client->search;
    struct link *link = search->call;
    link_pump(link);
    json_auto_t *reply = link_next(link);
    double waited = client->now - search->called_at;
    bool is_own = !*search->callee.text;
    if (link->wire.state == WIRE_OPEN && !is_own && wire_is_loop(&link->wire)) {
        client->rdzv.is_host = 1;
        link_close(&search->call);
    } else if (link->wire.state == WIRE_OPEN && !search->introduced) {
        if (client->server && !is_own)
            give_way(client);
        introduce(client);
    } else if (strcmp(field_text(reply, "is"), "welcome") == 0) {
        settle(client, reply);
    } else if (reply) {
        AUTO_FREE char *why = xformat("has refused this node: %s", field_text(reply, "why"));
        refused(client, why, true);
    } else if (wire_fault(&link->wire)) {
        refused(client, wire_fault(&link->wire), link->wire.state != WIRE_FOREIGN);
    } else if (link->ended) {
        note_failure(client, link->error ? strerror(link->error) : "it closed the connection");
    } else if (!is_own && !address_far(link->fd).any.sa_family) {
        if (waited > SECONDS_TO_CONNECT)
            note_failure(client, "no answer, as from a firewall or a machine that is down");
    } else if (!is_own && waited > (client->rdzv.port_choices > 1 || client->rdzv.node_rank == 0
                                        ? SECONDS_TO_GREET_AMONG_CHOICES
                                        : fmin(SECONDS_TO_GREET, client->rdzv.dial_timeout / 2))) {
        refused(client,
                "does not answer as gpulaunch does: it is a torchrun, or the store of a job "
                "that has already started; all nodes of a job must run gpulaunch",
                false);
    }
}

static void end_pass(struct client *client)
{
    struct search *search = &client->search;
    free(search->last_tried);
    search->last_tried = text_take(&search->tried);
    search->next = 0;
    search->retry_at = client->now + fmin(1, 0.02 + ((client->now - search->began) / 4));
    /* A pod's name resolves only once it runs, and to a new address each time. */
    resolver_drop(&search->resolver);
    if (search->obstacle && client->rdzv.is_static)
        client_give_up(client, "node 0 cannot listen: %s; choose another --master-port",
                       search->obstacle);
}

static void call_next(struct client *client)
{
    struct search *search = &client->search;
    const struct rdzv_settings *rdzv = &client->rdzv;
    search->resolver = search->resolver ? search->resolver : resolver_start(rdzv->host);
    if (!client->server && !search->next && should_listen(client))
        try_listening(client);
    const struct resolved *found = resolver_result(search->resolver);
    if (search->call || !found)
        return;
    if (client->server && endpoint_is_here(client)) {
        client->rdzv.is_host = 1;
    } else if (search->next < found->count * (size_t)rdzv->port_choices) {
        const union address *address = &found->addresses[search->next % found->count];
        search->port = rdzv->port + (int)(search->next++ / found->count);
        struct label callee = search->callee = address_text(address);
        int fd = address_dial(*address, search->port);
        if (fd < 0)
            note_failure(client, strerror(errno));
        else
            call(client, fd, callee.text, search->port);
    } else {
        if (!found->count)
            text_printf(&search->tried, "the name does not resolve here (%s)", found->problem);
        end_pass(client);
    }
}

static void mind_the_time(struct client *client)
{
    struct search *search = &client->search;
    const struct rdzv_settings *rdzv = &client->rdzv;
    bool expired = client->now - search->began > rdzv->dial_timeout;
    if (!expired && client->now < search->next_notice)
        return;
    search->next_notice = client->now + NOTICE_EVERY;
    const char *tried = search->last_tried ? search->last_tried : text_get(&search->tried);
    AUTO_FREE char *endpoint = search_describe_endpoint(rdzv);
    AUTO_FREE char *text =
        xformat("%s at %s: %s", rdzv->is_static ? "node 0" : "the endpoint", endpoint,
                *tried ? tried : (search->call ? "no answer yet" : "the name server is silent"));
    AUTO_FREE char *waiting = xformat("waiting for %s", text);
    if (expired)
        client_give_up(client, "gave up after %s on %s\nnobody is hosting the job there; %s",
                       show_duration(rdzv->dial_timeout).text, text,
                       rdzv->is_static
                           ? "start node 0, or mend --master-addr"
                           : "give the node at that address --rdzv-conf is_host=1, and start it");
    else
        client->notice(waiting, false);
}

bool search_goes_on(const struct client *client)
{
    if (client->ending || client->quitting)
        return false;
    return !client->link || (client->server && client->rdzv.is_host != 1 && !client->start &&
                             client->rdzv.port_choices == 1 && !server_peers(client->server));
}

void search_step(struct client *client)
{
    struct search *search = &client->search;
    if (search->call)
        follow_call(client);
    if (search_goes_on(client) && !search->call && client->now >= search->retry_at)
        call_next(client);
    /* With a MIN above 1, its own server keeps the time. */
    if (search_goes_on(client) && (!client->server || client->rdzv.least == 1))
        mind_the_time(client);
}

void search_free(struct search *search)
{
    resolver_drop(&search->resolver);
    link_close(&search->call);
    text_free(&search->tried);
    free(search->last_tried);
    free(search->obstacle);
}
