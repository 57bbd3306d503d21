#include "launcher/cluster/search.h"

#include "launcher/console/console.h"
#include "rendezvous/admission.h"

#define SECONDS_TO_CONNECT 4
#define SECONDS_TO_GREET 15
#define SECONDS_TO_GREET_IN_A_HURRY 3 /* where another port, or this node, may be the right one */
/* Between passes over the addresses: a quarter of the time so far, within these limits. */
#define SHORTEST_PAUSE 0.02
#define LONGEST_PAUSE 1
#define RESOLVER_PAUSE 0.01 /* between two looks for a name server's answer */
#define FIRST_NOTICE_AFTER 1
#define NOTICE_EVERY 30

struct search search;

static char *describe_endpoint(void)
{
    const struct rdzv_settings *rdzv = &search.rdzv;
    return xformat(strchr(rdzv->host, ':') ? "[%s]:%d" : "%s:%d", rdzv->host, rdzv->port);
}

/* Whether it has no link, or listens while another launcher may be the real endpoint. */
static bool is_searching(void)
{
    bool may_yield = search.has_server && search.rdzv.is_host != 1;
    return !search.is_stopped && (!search.link || may_yield);
}

/* To stop listening now would leave another node without its endpoint. That node may leave again,
 * and it may have used another address, so it does not prove that this is the real endpoint. */
static bool is_paused(void)
{
    return search.link && search.has_server && server_has_peers();
}

static void close_link(struct link **link)
{
    conn_close((struct conn *)*link);
    *link = NULL;
}

/* Ends the job for this node, unless it has ended. Takes ownership of `why`. */
static void give_up(char *why)
{
    if (!search.is_over)
        cause_set(&search.ending, CAUSE_NODE, EXIT_SETUP, "%s", why);
    free(why);
    search.is_over = true;
    search_stop();
    close_link(&search.link);
}

/* Even a normal close may come from a proxy or NAT, while the other nodes keep running. */
void search_lose_endpoint(const char *why)
{
    AUTO_FREE char *endpoint = describe_endpoint();
    search.lost_endpoint = !search.is_over;
    give_up(xformat("%s at %s %s\nthe job cannot continue without it",
                    search.rdzv.is_static ? "node 0" : "the endpoint's node", endpoint, why));
    if (search.lost_endpoint)
        search.ending.host = xstrndup(search.endpoint_name, HOST_NAME_MAX);
}

static void end_call(void)
{
    close_link(&search.call);
    loop_timer_set(&search.step, 0);
}

static void note_failure(const char *why)
{
    text_item(&search.tried, "; ", "%s port %d: %s", search.callee.text, search.port, why);
    end_call();
}

/* Handles a refusal, which a retry would not change. `why` is a phrase as from wire_fault. */
static void handle_refusal(const char *why, bool by_gpulaunch)
{
    bool has_other_ports = search.rdzv.port_choices > 1 && !search.cannot_listen;
    if (has_other_ports || (search.has_server && !by_gpulaunch)) {
        note_failure(why);
        return;
    }
    AUTO_FREE char *endpoint = describe_endpoint();
    struct text text = {0};
    text_printf(&text, "cannot join the job: the program at %s %s", endpoint, why);
    if (search.cannot_listen)
        text_printf(&text, "\nas node 0, this node should listen there, but %s",
                    search.cannot_listen);
    give_up(text.data);
}

static void handle_welcome(json_t *welcome)
{
    struct rdzv_settings *rdzv = &search.rdzv;
    search.link = search.call;
    search.call = NULL;
    end_call();
    search.link->wire.limit = WIRE_MESSAGE_MAX;
    set_text(&search.endpoint_name, field_text(welcome, "host"));
    rdzv->port = search.port;
    rdzv->silence = field_number(welcome, "silence");
    rdzv->link_timeout = field_number(welcome, "link_timeout");
    int restarts = (int)field_int(welcome, "max_restarts");
    if (restarts != rdzv->max_restarts)
        say_warning("the endpoint's --max-restarts %d is used for the job, not this node's %d",
                    restarts, rdzv->max_restarts);
    rdzv->max_restarts = restarts;
    if (rdzv->notifies && !field_bool(welcome, "notifies"))
        say_warning("the endpoint's node runs --notify for the job, but was not given it; give it "
                    "to every node");
    search.on_message(welcome);
}

/* After the handshake. */
static void ask_to_join(void)
{
    if (*search.callee.text && wire_is_loop(&search.call->wire)) {
        search.rdzv.is_host = 1; /* the address leads to this very launcher */
        end_call();
        return;
    }
    if (*search.callee.text && search.has_server) {
        close_link(&search.link);
        server_close();
        search.has_server = false;
        search.rdzv.is_host = 0;
    }
    search.sent_join = true;
    search.call->heard_at = loop_awake(); /* the welcome will prove that much */
    link_send(search.call, "join", admission_request(&search.rdzv));
}

static void serve_call(void)
{
    struct link *call = search.call;
    json_auto_t *reply = link_next(call);
    if (!is_searching() || is_paused()) {
        end_call();
    } else if (same_text(field_text(reply, "is"), "welcome") && search.sent_join) {
        handle_welcome(reply);
    } else if (reply) {
        AUTO_FREE char *why = xformat("has refused this node: %s", field_text(reply, "why"));
        handle_refusal(why, true);
    } else if (wire_fault(&call->wire)) {
        handle_refusal(wire_fault(&call->wire), call->wire.state != WIRE_FOREIGN);
    } else if (call->conn.ended) {
        note_failure(call->conn.error ? strerror(call->conn.error) : "it closed the connection");
    } else if (call->wire.state == WIRE_OPEN && !search.sent_join) {
        ask_to_join();
    }
}

static void on_received(struct conn *conn)
{
    struct link *link = (struct link *)conn;
    if (link == search.call)
        serve_call();
    for (json_t *message; link == search.link && (message = link_next(link)); json_decref(message))
        search.on_message(message);
    AUTO_FREE char *why = link_describe_break(link);
    if (why && link == search.link)
        search_lose_endpoint(why);
}

static void on_closing(struct conn *conn)
{
    wire_close(&((struct link *)conn)->wire);
}

static double seconds_to_greet(void)
{
    if (search.rdzv.port_choices > 1 || search.rdzv.node_rank == 0)
        return SECONDS_TO_GREET_IN_A_HURRY;
    return fmin(SECONDS_TO_GREET, search.rdzv.dial_timeout / 2);
}

/* `fd` may be -1, with the cause in errno. */
static void begin_call(int fd, struct label callee, int port)
{
    static const struct conn_kind kind = {.size = sizeof(struct link),
                                          .most_unsent = 4 * WIRE_MESSAGE_MAX,
                                          .received = on_received,
                                          .closing = on_closing};
    search.call = conn_open(fd, &kind, NULL);
    search.callee = callee;
    search.port = port;
    search.sent_join = false;
    if (!search.call) {
        note_failure(strerror(errno));
        return;
    }
    link_begin(search.call, false, search.rdzv.secret);
    loop_timer_set(&search.step, fmin(SECONDS_TO_CONNECT, seconds_to_greet()));
}

static void check_call(void)
{
    bool is_connected =
        getpeername(search.call->conn.channel.fd, &(struct sockaddr){0}, &(socklen_t){0}) == 0;
    double limit = is_connected ? seconds_to_greet() : SECONDS_TO_CONNECT;
    double left = search.call->heard_at + limit - loop_awake();
    if (left > 0)
        loop_timer_set(&search.step, left);
    else if (is_connected)
        handle_refusal("does not answer as gpulaunch does: it is a torchrun, or the store of a job "
                       "that has already started; all nodes of a job must run gpulaunch",
                       false);
    else
        note_failure("no answer; a firewall may block it, or the machine may be down");
}

static bool endpoint_is_here(void)
{
    const struct resolved *found = resolver_result(search.resolver);
    for (size_t i = 0; found && i < found->count; i++)
        if (address_is_local(&found->addresses[i]))
            return true;
    return interface_is_local(search.rdzv.host);
}

static bool should_listen(void)
{
    const struct rdzv_settings *rdzv = &search.rdzv;
    if (rdzv->is_static)
        return rdzv->node_rank == 0;
    if (rdzv->is_host >= 0)
        return rdzv->is_host;
    return rdzv->node_rank == 0 || endpoint_is_here();
}

static void try_listening(void)
{
    struct rdzv_settings *rdzv = &search.rdzv;
    for (int choice = 0; choice < rdzv->port_choices; choice++) {
        struct port port = PORT_NONE;
        if (port_reserve(&port, rdzv->port + choice, true, &(struct error){0}) < 0)
            continue;
        int own = server_open(rdzv, port, search.reduce);
        search.has_server = own >= 0;
        if (!search.has_server)
            break;
        rdzv->port += choice;
        if (rdzv->port_choices > 1) /* Slurm has named this node */
            rdzv->is_host = 1;
        begin_call(own, (struct label){""}, rdzv->port);
        return;
    }
    /* Under c10d the holder is most likely another of the job's launchers. */
    if (!rdzv->is_static || search.cannot_listen)
        return;
    AUTO_FREE char *why = port_describe_failure(rdzv->port);
    search.cannot_listen = xformat("%s; choose another --master-port", why);
}

static void end_pass(void)
{
    free(search.last_tried);
    search.last_tried = text_take(&search.tried);
    search.next = 0;
    double searched = loop_awake() - search.began;
    loop_timer_set(&search.step, fmin(LONGEST_PAUSE, SHORTEST_PAUSE + (searched / 4)));
    /* A pod's name resolves only once it runs, and to a new address each time. */
    resolver_drop(&search.resolver);
    if (search.cannot_listen)
        give_up(xformat("node 0 cannot listen: %s", search.cannot_listen));
}

static void call_next(void)
{
    struct rdzv_settings *rdzv = &search.rdzv;
    if (!search.resolver)
        search.resolver = resolver_start(rdzv->host);
    if (!search.has_server && !search.next && should_listen())
        try_listening();
    const struct resolved *found = resolver_result(search.resolver);
    if (search.call)
        return;
    if (!found) {
        loop_timer_set(&search.step, RESOLVER_PAUSE);
    } else if (search.has_server && endpoint_is_here()) {
        rdzv->is_host = 1;
    } else if (search.next < found->count * (size_t)rdzv->port_choices) {
        const union address *address = &found->addresses[search.next % found->count];
        int port = rdzv->port + (int)(search.next++ / found->count);
        struct label callee = address_text(address);
        begin_call(address_dial(*address, port), callee, port);
    } else {
        if (!found->count)
            text_printf(&search.tried, "the name does not resolve here (%s)", found->problem);
        end_pass();
    }
}

static void step(void *unused)
{
    (void)unused;
    if (!is_searching()) {
        search_stop();
    } else if (is_paused()) {
        close_link(&search.call);
        loop_timer_set(&search.step, LONGEST_PAUSE);
    } else if (!search.call) {
        call_next();
    } else if (*search.callee.text) { /* our own server needs no timeout */
        check_call();
    }
}

/* Says what it has tried, and gives up at the timeout. */
static void report_progress(void *unused)
{
    (void)unused;
    const struct rdzv_settings *rdzv = &search.rdzv;
    double left = search.began + rdzv->dial_timeout - loop_awake();
    /* This node's own server applies the timeout while it has another node, or needs one. */
    bool is_up_to_server = is_paused() || (search.has_server && rdzv->least > 1);
    if (!is_searching())
        return;
    loop_timer_set(&search.notice, is_up_to_server ? FIRST_NOTICE_AFTER : fmin(NOTICE_EVERY, left));
    if (is_up_to_server)
        return;
    const char *tried = text_or(search.last_tried, text_get(&search.tried));
    if (!*tried)
        tried = search.call ? "no answer yet" : "the name server does not answer";
    AUTO_FREE char *endpoint = describe_endpoint();
    const char *who = rdzv->is_static ? "node 0" : "the endpoint";
    if (left > 0) {
        say("waiting for %s at %s: %s", who, endpoint, tried);
        return;
    }
    give_up(xformat("gave up after %s on %s at %s: %s\nnobody is hosting the job there; %s",
                    show_duration(rdzv->dial_timeout).text, who, endpoint, tried,
                    rdzv->is_static
                        ? "start node 0, or fix --master-addr"
                        : "give the node at that address --rdzv-conf is_host=1, and start it"));
}

void search_begin(void)
{
    search.began = loop_awake();
    search.step = (struct loop_timer){.fire = step, .when_suspended = true};
    search.notice = search.step;
    search.notice.fire = report_progress;
    loop_timer_set(&search.notice, fmin(FIRST_NOTICE_AFTER, search.rdzv.dial_timeout));
    loop_timer_set(&search.step, 0);
}

void search_stop(void)
{
    search.is_stopped = true;
    close_link(&search.call);
    resolver_drop(&search.resolver);
    loop_timer_cancel(&search.step);
    loop_timer_cancel(&search.notice);
}

void search_close(void)
{
    search_stop();
    close_link(&search.link);
    cause_free(&search.ending);
    if (search.has_server)
        server_close();
    text_free(&search.tried);
    free(search.last_tried);
    free(search.cannot_listen);
    free(search.endpoint_name);
}
