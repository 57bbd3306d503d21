#include "rendezvous/server.h"

#include "base/cause.h"
#include "base/host.h"
#include "rendezvous/admission.h"
#include "rendezvous/link.h"

/* Times, in seconds. */
#define CHECK_EVERY 0.2
#define SECONDS_TO_JOIN 15
#define SECONDS_TO_KILL 2           /* for a node to kill its ranks after it loses its link */
#define SECONDS_OF_WRITING 5        /* how long one ping's "writing" stays valid */
#define SECONDS_FOR_EACH_NODE 0.002 /* for which an answer from the latest is reused */
#define ANNOUNCE_CHANGE_EVERY 1     /* in what the nodes are waiting for */
#define ANNOUNCE_AGAIN_EVERY 30
/* Limits on what others can make us keep or print. */
#define EXTRA_STRANGERS 256 /* connections that have not joined, beyond one for each node */
#define MOST_WARNINGS 20
#define MOST_BAD_NODES 256
#define LONGEST_BAD_NODE 1024
#define LONGEST_ADDRESS_LIST (WIRE_MESSAGE_MAX / 2)
#define NAMES_SHOWN 8

struct peer {
    struct link link;   /* conn.keep is set once it has joined */
    union address near; /* the address by which it reached us */
    union address far;
    size_t slot;
    json_t *description; /* see rendezvous/admission.h */
    char name[HOST_NAME_MAX + 1];
    char title[HOST_NAME_MAX + 32]; /* see title_of */
    double progress_at;             /* when its ranks last made progress */
    int spare_in_round;             /* the last round in which it was told that it is a spare */
};

static struct server {
    struct rdzv_settings *rdzv;
    server_reducer *reduce;
    int port_lock; /* the port's socket is in `listener` */
    struct conn_kind kind;
    struct conn_server listener;
    struct conn *own; /* this node's link, which is not among the listener's; or NULL */
    struct loop_timer check, advance;

    struct round round;
    json_t *exchanges;    /* by key: {"posts", "count"}, or true once it is answered */
    json_t *bad_nodes;    /* all that any node has reported */
    bool is_quiet;        /* no member runs a rank */
    double writing_until; /* some node's ranks are saving their work */
    struct strv warnings; /* their topics */
    char *announced;
    double announced_at;
} server;

/* Sending. */

enum audience { TO_ALL, TO_MEMBERS, TO_HOST };

/* Takes ownership of `fields`. If their "value" has an array "each", every member gets its own
 * entry of that instead, as "own". */
static void broadcast(enum audience audience, const char *kind, json_t *fields)
{
    json_t *value = json_object_get(fields, "value");
    json_auto_t *each = json_incref(json_object_get(value, "each"));
    json_object_del(value, "each");
    json_object_set_new(fields, "round", json_integer(server.round.number));
    FOR_EACH (slot, server.round) {
        const bool is_among[] = {
            [TO_ALL] = true, [TO_MEMBERS] = slot->rank >= 0, [TO_HOST] = slot->is_host};
        if (!slot->peer || !is_among[audience])
            continue;
        json_object_set(value, "own", json_array_get(each, (size_t)slot->rank));
        link_send(&slot->peer->link, kind, json_incref(fields));
        json_object_del(value, "own");
    }
    json_decref(fields);
}

/* The nodes print it. */
static void notify(enum audience audience, bool is_warning, const char *text)
{
    broadcast(audience, "notice",
              json_pack("{so sb}", "text", encode_text(text), "warning", is_warning));
}

/* Takes ownership of `text`, which may be NULL. A `topic` of NULL is the text itself. */
static void warn_once(enum audience audience, const char *topic, char *text)
{
    topic = text_or(topic, text);
    if (text && !strv_has(&server.warnings, topic) && server.warnings.count < MOST_WARNINGS) {
        strv_add(&server.warnings, topic);
        notify(audience, true, text);
    }
    free(text);
}

/* Takes ownership of `result`. */
static void end_job(json_t *result)
{
    /* First, so that the next job on this port does not meet this one. */
    server_stop_listening();
    broadcast(TO_ALL, "end", json_pack("{so}", "value", result));
}

/* Describing the nodes. */

/* "node 3 (gpu07)", or the host's name if the node has no rank yet. */
static const char *title_of(const struct slot *slot)
{
    struct peer *peer = slot->peer;
    int rank = slot->rank >= 0 ? slot->rank : slot->wanted;
    if (rank < 0)
        return peer->name;
    snprintf(peer->title, sizeof peer->title, "node %d (%s)", rank, peer->name);
    return peer->title;
}

static void add_names(struct text *text, const char *heading, enum slot_state state)
{
    int count = 0;
    FOR_EACH (slot, server.round)
        if (slot->state == state && !slot->leaving && ++count <= NAMES_SHOWN)
            text_printf(text, "%s%s", count == 1 ? heading : ", ", title_of(slot));
    if (count > NAMES_SHOWN)
        text_printf(text, " and %d more", count - NAMES_SHOWN);
}

static char *describe_gathering(void)
{
    const struct round *round = &server.round;
    const struct rdzv_settings *rdzv = server.rdzv;
    int present = round_present(round);
    int missing = rdzv->least - present;
    AUTO_TEXT struct text text = {0};
    if (missing > 0 && rdzv->is_static) {
        AUTO_FREE bool *is_present = xcalloc((size_t)rdzv->most, sizeof *is_present);
        FOR_EACH (slot, *round)
            if (slot->peer && !slot->leaving)
                is_present[slot->wanted] = true;
        AUTO_NUMBERS struct numbers ranks = {0};
        for (int rank = 0; rank < rdzv->most; rank++)
            if (!is_present[rank])
                numbers_add(&ranks, rank);
        text_add_list(&text, "missing: node", &ranks);
    } else if (missing > 0) {
        text_printf(&text, "missing: %d more node%s", missing, plural((size_t)missing));
    } else if (loop_awake() < round->lost_ranks_until) {
        text_printf(&text, "giving the lost node time to stop its ranks");
    } else if (!round->number && present < rdzv->most) {
        text_printf(
            &text,
            "enough nodes have joined, and up to %d more may join within %s (last_call_timeout)",
            rdzv->most - present, show_duration(rdzv->last_call).text);
    } else {
        add_names(&text, "the check is still running on ", SLOT_PREPARING);
        return xstrdup(text_or(text.data, "all have joined"));
    }
    add_names(&text, "; joined: ", SLOT_READY);
    add_names(&text, "; joined, and still checking: ", SLOT_PREPARING);
    if (missing > 0 && server.listener.pause.is_set)
        text_printf(&text, "; the endpoint has run out of file descriptors (ulimit -Hn)");
    return text_take(&text);
}

/* Tells the nodes what they wait for, when that has changed or was said long ago. */
static void announce_gathering(void)
{
    if (server.round.phase != ROUND_GATHERING) {
        free_at(&server.announced);
        server.announced_at = loop_awake();
    }
    double age = loop_awake() - server.announced_at;
    if (age < ANNOUNCE_CHANGE_EVERY)
        return;
    AUTO_FREE char *gathering = describe_gathering();
    AUTO_FREE char *text = xformat("waiting for the nodes: %s", gathering);
    if (same_text(server.announced, text) && age < ANNOUNCE_AGAIN_EVERY)
        return;
    notify(TO_ALL, false, text);
    set_text(&server.announced, text);
    server.announced_at = loop_awake();
}

static void notify_spares(void)
{
    const struct round *round = &server.round;
    if (round->phase != ROUND_RUNNING || round_has_room(round))
        return;
    const char *text = "the job is full; this node waits as a spare";
    if (round->nodes < round->rdzv->most)
        text = "the job is about to end, so this node is not added; it waits as a spare";
    FOR_EACH (slot, *round) {
        if (slot->state == SLOT_READY && slot->peer->spare_in_round != round->number) {
            slot->peer->spare_in_round = round->number;
            link_send(&slot->peer->link, "notice", json_pack("{ss}", "text", text));
        }
    }
}

/* Exchanges. One is answered when all members have posted, or as many as a post's "among" says. */

static json_t *exchange_of(const char *key)
{
    if (!json_object_get(server.exchanges, key)) {
        json_t *posts = json_array();
        for (int i = 0; i < server.round.nodes; i++)
            json_array_append_new(posts, json_null());
        json_object_set_new(server.exchanges, key,
                            json_pack("{so si}", "posts", posts, "count", 0));
    }
    return json_object_get(server.exchanges, key);
}

/* Closes the exchange, so that later posts are ignored, and returns the reducer's answer. */
static json_t *close_exchange(const char *key)
{
    json_t *answer = server.reduce(key, json_object_get(exchange_of(key), "posts"));
    json_object_set_new(server.exchanges, key, json_true());
    return answer;
}

/* Returns how many nodes have posted, or 0 if this post is ignored. */
static json_int_t add_post(json_t *exchange, const struct slot *slot, json_t *value)
{
    json_t *posts = json_object_get(exchange, "posts");
    if (!json_is_null(json_array_get(posts, (size_t)slot->rank)) || !json_is_object(value))
        return 0;
    json_int_t count = field_int(exchange, "count") + 1;
    json_array_set(posts, (size_t)slot->rank, value);
    json_object_set_new(exchange, "count", json_integer(count));
    return count;
}

/* Replaces this node's value, and answers it from the latest values of all nodes. */
static void share(const struct slot *slot, const char *key, json_t *value)
{
    json_t *exchange = exchange_of(key);
    json_t *posts = json_object_get(exchange, "posts");
    if (json_array_set(posts, (size_t)slot->rank, value) < 0)
        return;
    /* An answer is reused, or the work would grow with the square of the nodes. */
    if (loop_awake() >= field_number(exchange, "until"))
        fields_add(exchange,
                   json_pack("{so sf}", "answer", server.reduce(key, posts), "until",
                             loop_awake() + (SECONDS_FOR_EACH_NODE * server.round.nodes)));
    link_send(&slot->peer->link, "answer",
              json_pack("{ss sO si}", "key", key, "value", json_object_get(exchange, "answer"),
                        "round", server.round.number));
}

/* Rounds. */

/* Adds the member's addresses to the list for node 0's store. Returns NULL, or why its ranks may
 * connect from other addresses. */
static char *add_addresses(struct text *list, const struct peer *peer)
{
    const char *addresses = field_text(peer->description, "addresses");
    AUTO_FREE char *route = address_describe_route(&peer->far, &peer->near);
    if (!*addresses)
        return xformat("the addresses of %s are not known", peer->name);
    if (!same_text(route, field_text(peer->description, "route")))
        return xformat("%s connects through NAT or a proxy", peer->name);
    if (field_bool(peer->description, "temporary"))
        return xformat("%s connects from a temporary IPv6 address, which will change", peer->name);
    text_printf(list, "%s\n", addresses);
    if (list->length > LONGEST_ADDRESS_LIST)
        return xstrdup("the nodes have too many addresses to list");
    return NULL;
}

/* Sends each member its place. */
static void start_round(void)
{
    const struct round *round = &server.round;
    json_object_clear(server.exchanges);
    server.is_quiet = false;
    server.rdzv->is_host = 1;
    const struct peer *first = NULL;
    union address ours = address_parse("127.0.0.1");
    bool apart = false;
    int old_members = 0;
    AUTO_TEXT struct text addresses = {0};
    AUTO_FREE char *why_no_addresses = NULL;
    FOR_EACH (slot, *round) {
        const struct peer *peer = slot->peer;
        if (slot->state != SLOT_MEMBER)
            continue;
        if (slot->rank == 0)
            first = peer;
        old_members += slot->was_member;
        if (!apart && address_is_public(&peer->near)) {
            ours = peer->near;
            apart = !address_equal(&peer->near, &peer->far);
        }
        if (!why_no_addresses)
            why_no_addresses = add_addresses(&addresses, peer);
    }
    struct label endpoint = address_text(&ours);
    FOR_EACH (slot, *round) {
        if (!first || slot->state != SLOT_MEMBER)
            continue;
        /* Where this member finds node 0. Another machine has reached us at `ours`. */
        const union address *address = &first->far;
        if (!address_is_public(address))
            address = address_is_public(&slot->peer->near) ? &slot->peer->near : &ours;
        struct label master = address_text(address);
        struct membership place = {
            .round = round->number,
            .restarts = round->restarts,
            .nodes = round->nodes,
            .node_rank = slot->rank,
            .world_size = round->world_size,
            .first_rank = slot->first_rank,
            .local_ranks = slot->ranks,
            .master_addr = text_or(field_text(first->description, "local_addr"), master.text),
            .endpoint_addr = endpoint.text,
            .apart = apart,
            .grown = old_members && old_members < round->nodes,
            .newcomer = old_members && !slot->was_member};
        if (slot->rank == 0 && why_no_addresses)
            place.why_no_addresses = why_no_addresses;
        else if (slot->rank == 0)
            place.addresses = addresses.data;
        link_send(&slot->peer->link, "start", fields_write(&place, membership_fields));
    }
}

static void finish_round(void)
{
    json_auto_t *result = close_exchange("ended");
    enum next_action next_action = round_finish(&server.round, *field_text(result, "kind"),
                                                field_bool(result, "final"), loop_awake());
    if (next_action == NEXT_END)
        server_stop_listening();
    broadcast(TO_MEMBERS, "result",
              json_pack("{sO si si}", "value", result, "next_action", next_action, "restarts",
                        server.round.restarts));
    if (next_action == NEXT_END)
        end_job(json_incref(result));
}

static void expire(void)
{
    AUTO_FREE char *gathering = describe_gathering();
    AUTO_CAUSE struct cause cause = {0};
    cause_set(&cause, CAUSE_NODE, EXIT_SETUP,
              "the nodes did not meet within %s: %s\nsee the output of the missing nodes; for more "
              "time, give --rdzv-conf join_timeout=SECONDS",
              show_duration(round_join_timeout(&server.round)).text, gathering);
    end_job(cause_to_json(&cause));
}

/* It looks at every node, so it runs once for all the messages of a turn. */
static void advance(void *unused)
{
    (void)unused;
    /* While another launcher may be the real endpoint, this node must not start a job alone. */
    bool is_provisional = server.rdzv->is_host != 1;
    if (is_provisional && server.rdzv->least == 1 && round_present(&server.round) <= 1)
        return;
    bool is_quiet = true;
    FOR_EACH (slot, server.round)
        is_quiet &= slot->state != SLOT_MEMBER || slot->idle;
    if (is_quiet && !server.is_quiet)
        broadcast(TO_MEMBERS, "quiet", json_object());
    server.is_quiet = is_quiet;
    for (enum round_event event; (event = round_step(&server.round, loop_awake()));) {
        if (event == ROUND_STARTED) {
            start_round();
        } else if (event == ROUND_GROWS) {
            notify(TO_MEMBERS, false, "a node has joined; stopping the ranks");
            broadcast(TO_MEMBERS, "stop", json_object());
        } else if (event == ROUND_ENDED) {
            finish_round();
        } else {
            expire();
        }
    }
}

/* Joining and leaving. */

static void admit(struct peer *peer, const char *holder)
{
    const struct rdzv_settings *rdzv = server.rdzv;
    bool is_host = &peer->link.conn == server.own;
    int wanted = (int)field_int(peer->description, "node_rank");
    peer->slot =
        round_join(&server.round, wanted, (int)field_int(peer->description, "ranks"), is_host);
    server.round.items[peer->slot].peer = peer;
    peer->link.wire.limit = WIRE_MESSAGE_MAX;
    peer->link.conn.keep = true;
    server.kind.most_conns++; /* the limit is on the others */
    link_send(&peer->link, "welcome",
              json_pack("{so sf sf si sb sb}", "host", encode_text(host_name()), "silence",
                        rdzv->silence, "link_timeout", rdzv->link_timeout, "max_restarts",
                        rdzv->max_restarts, "notifies", rdzv->notifies, "has_begun",
                        server.round.number > 0));
    for (size_t i = 0; i < json_array_size(server.bad_nodes); i++)
        link_send(&peer->link, "bad",
                  json_pack("{sO}", "node", json_array_get(server.bad_nodes, i)));
    warn_once(TO_ALL, NULL, admission_compare_script(rdzv, peer->description));
    /* Under c10d torchrun ignores the option, so commands that repeat it do run there. */
    if (holder)
        warn_once(TO_ALL, NULL,
                  xformat("two nodes have --node-rank %d: %s keeps it, and %s gets a free one",
                          wanted, holder, peer->name));
}

static void handle_first_message(struct peer *peer, json_t *join)
{
    struct round *round = &server.round;
    if (!same_text(field_text(join, "is"), "join") || round->phase == ROUND_OVER) {
        conn_close(&peer->link.conn);
        return;
    }
    peer->description = json_incref(join);
    snprintf(peer->name, sizeof peer->name, "%s", field_text(join, "host"));
    const struct slot *held = round_holder(round, (int)field_int(join, "node_rank"));
    const char *holder = held ? held->peer->name : NULL;
    AUTO_FREE char *why = admission_find_other_job(server.rdzv, join);
    enum audience audience = why ? TO_HOST : TO_ALL;
    if (!why)
        why = admission_find_mismatch(round, join, holder);
    if (!why) {
        admit(peer, holder);
        return;
    }
    link_send(&peer->link, "refuse", json_pack("{so}", "why", encode_text(why)));
    conn_close(&peer->link.conn);
    warn_once(audience, NULL,
              xformat("refused %s (%s): %s", peer->name, address_text(&peer->far).text, why));
}

/* `why` follows the node's name. `stopped`: it had been told to stop. */
static void handle_leave(struct slot *slot, enum leave_kind how, const char *why, bool stopped)
{
    AUTO_CAUSE struct cause cause = {0};
    cause_set(&cause, how == LEAVE_FAILED ? CAUSE_CHECK : CAUSE_NODE, EXIT_SETUP, "%s %s",
              title_of(slot), why);
    cause.host = xstrdup(slot->peer->name);
    cause.node_stopped = stopped;
    bool is_news = !slot->leaving && server.round.phase != ROUND_OVER;
    enum loss loss = round_leave(&server.round, slot, how);
    if (loss == LOSS_FATAL)
        end_job(cause_to_json(&cause));
    else if (is_news)
        notify(TO_ALL, true, cause.message);
    if (loss == LOSS_RESTARTS)
        broadcast(TO_MEMBERS, "stop", json_object());
}

static void drop_peer(struct peer *peer, enum leave_kind how, const char *why)
{
    struct slot *slot = &server.round.items[peer->slot];
    double ranks_gone_by = loop_awake() + SECONDS_TO_KILL;
    if (how == LEAVE_UNSURE) /* its own timeout started no later than its last message to us */
        ranks_gone_by = peer->link.heard_at + server.rdzv->silence + SECONDS_TO_KILL;
    else if (slot->leaving)
        ranks_gone_by = 0;
    handle_leave(slot, how, why, false);
    round_free_slot(&server.round, slot, ranks_gone_by);
    server.kind.most_conns--;
    conn_close(&peer->link.conn);
}

/* Receiving. */

static void handle_member_message(struct slot *slot, const char *kind, const json_t *message)
{
    const char *key = field_text(message, "key");
    json_t *value = json_object_get(message, "value");
    if (same_text(kind, "post") && !same_text(key, "ended")) {
        json_int_t among = field_int(message, "among");
        json_int_t needed = among ? among : server.round.nodes;
        if (among <= AMONG_LATEST)
            share(slot, key, value);
        else if (add_post(exchange_of(key), slot, value) >= needed)
            broadcast(TO_MEMBERS, "answer",
                      json_pack("{ss so}", "key", key, "value", close_exchange(key)));
    } else if (same_text(kind, "alarm") && round_alarm(&server.round)) {
        broadcast(TO_MEMBERS, "stop",
                  json_pack("{sb}", "secondary", field_bool(message, "secondary")));
    } else if (same_text(kind, "idle")) {
        slot->idle = true;
        slot->finished = field_bool(message, "finished");
    } else if (same_text(kind, "ended")) {
        /* Only the round knows when all nodes have ended, since some may have left. */
        add_post(exchange_of("ended"), slot, value);
        slot->state = SLOT_ENDED;
    }
}

static void share_bad_node(json_t *node)
{
    bool fits = json_is_object(node) &&
                json_dumpb(node, NULL, 0, JSON_COMPACT) <= LONGEST_BAD_NODE &&
                json_array_size(server.bad_nodes) < MOST_BAD_NODES;
    if (fits && array_add_once(server.bad_nodes, node))
        broadcast(TO_ALL, "bad", json_pack("{sO}", "node", node));
}

static void handle_message(struct peer *peer, json_t *message)
{
    const char *kind = field_text(message, "is");
    struct slot *slot = &server.round.items[peer->slot];
    if (same_text(kind, "ping")) {
        peer->progress_at = loop_awake() - field_number(message, "still");
        if (field_bool(message, "writing"))
            server.writing_until = loop_awake() + SECONDS_OF_WRITING;
        link_send(&peer->link, "pong",
                  json_pack("{sf sb}", "clock", clock_now(), "writing",
                            loop_awake() < server.writing_until));
        return;
    }
    if (same_text(kind, "ready") && slot->state == SLOT_PREPARING) {
        slot->state = SLOT_READY;
        json_t *node = peer->description;
        json_object_update(node, message);
        /* Once, though every node may differ. */
        warn_once(TO_ALL, "arguments", admission_compare_arguments(server.rdzv, node));
        warn_once(TO_ALL, "python", admission_compare_python(server.rdzv, node));
    } else if (same_text(kind, "bad")) {
        share_bad_node(json_object_get(message, "node"));
    } else if (same_text(kind, "quit")) {
        handle_leave(slot, field_bool(message, "unfit") ? LEAVE_FAILED : LEAVE_CLEAN,
                     field_text(message, "text"), field_bool(message, "stopped"));
    } else if (slot->state == SLOT_MEMBER && field_int(message, "round") == server.round.number) {
        handle_member_message(slot, kind, message);
    }
    loop_timer_set(&server.advance, 0);
}

static void on_received(struct conn *conn)
{
    struct peer *peer = (struct peer *)conn;
    for (json_t *message; (message = link_next(&peer->link)); json_decref(message)) {
        peer->link.heard_at = loop_awake();
        if (conn->keep)
            handle_message(peer, message);
        else
            handle_first_message(peer, message);
    }
    AUTO_FREE char *why = link_describe_break(&peer->link);
    if (!why)
        return;
    bool is_faulty = wire_fault(&peer->link.wire);
    if (conn->keep) {
        /* A launcher that dies with unread data resets its connection. */
        bool has_closed = !is_faulty && (!conn->error || conn->error == ECONNRESET);
        drop_peer(peer, has_closed ? LEAVE_CLEAN : LEAVE_UNSURE, why);
        loop_timer_set(&server.advance, 0);
    } else if (is_faulty && peer->link.wire.state != WIRE_FOREIGN) {
        warn_once(
            TO_HOST, NULL,
            xformat("rejected a connection from %s, which %s", address_text(&peer->far).text, why));
    }
    conn_close(conn);
}

static void check_silence(const struct slot *slot, double still)
{
    /* Its messages may be waiting behind many other events. Reading may drop it. */
    if (loop_awake() - slot->peer->link.heard_at >= server.rdzv->silence)
        conn_read(&slot->peer->link.conn);
    struct peer *peer = slot->peer;
    if (!peer)
        return;
    bool may_train = server.round.phase != ROUND_STOPPING && server.round.phase != ROUND_OVER;
    AUTO_FREE char *text = NULL;
    if (link_check(&peer->link, server.rdzv, title_of(slot), may_train ? still : -1, &text))
        drop_peer(peer, LEAVE_UNSURE, text);
    else if (text)
        notify(TO_ALL, peer->link.is_silent, text);
}

/* All that depends on time. One timer for all peers costs less than one for each, which every ping
 * would have to move. */
static void check(void *unused)
{
    (void)unused;
    for (size_t i = server.listener.count; i-- > 0;) {
        struct link *link = (struct link *)server.listener.conns[i];
        if (!link->conn.keep && loop_awake() > link->heard_at + SECONDS_TO_JOIN)
            conn_close(&link->conn);
    }
    double progress_at = -INFINITY;
    FOR_EACH (slot, server.round)
        if (slot->peer)
            progress_at = fmax(progress_at, slot->peer->progress_at);
    FOR_EACH (slot, server.round)
        if (slot->peer && !slot->is_host)
            check_silence(slot, fmax(0, loop_awake() - progress_at));
    advance(NULL);
    notify_spares();
    announce_gathering();
    loop_timer_set(&server.check, CHECK_EVERY);
}

static void on_opened(struct conn *conn)
{
    struct peer *peer = (struct peer *)conn;
    peer->near = address_near(conn->channel.fd);
    peer->far = address_far(conn->channel.fd);
    link_begin(&peer->link, true, server.rdzv->secret);
}

static void on_closing(struct conn *conn)
{
    struct peer *peer = (struct peer *)conn;
    if (conn == server.own)
        server.own = NULL;
    wire_close(&peer->link.wire);
    json_decref(peer->description);
}

int server_open(struct rdzv_settings *rdzv, struct port port, server_reducer *reduce)
{
    server = (struct server){
        .rdzv = rdzv,
        .reduce = reduce,
        .port_lock = port.lock,
        .kind = {.size = sizeof(struct peer),
                 .most_unsent = 4 * WIRE_MESSAGE_MAX,
                 .opened = on_opened,
                 .received = on_received,
                 .closing = on_closing,
                 /* Beyond this many strangers, the oldest is closed. A real node connects again. */
                 .most_conns = (size_t)MIN(rdzv->most + EXTRA_STRANGERS, sysconf(_SC_OPEN_MAX) / 4),
                 .any_user = true},
        .check = {.fire = check, .when_suspended = true},
        .advance = {.fire = advance, .when_suspended = true},
        .exchanges = json_object(),
        .bad_nodes = json_array(),
        .announced_at = loop_awake(),
    };
    round_open(&server.round, rdzv, loop_awake());
    int pair[2];
    if (conn_listen(&server.listener, port.socket, &server.kind, NULL) < 0 ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0) {
        server_close();
        return -1;
    }
    server.own = conn_open(pair[0], &server.kind, NULL);
    loop_timer_set(&server.check, CHECK_EVERY);
    return pair[1];
}

void server_stop_listening(void)
{
    if (server.listener.watch) /* a child may still have a copy of the socket */
        shutdown(server.listener.fd, SHUT_RDWR);
    conn_stop_listening(&server.listener);
    close_at(&server.port_lock);
}

bool server_has_peers(void)
{
    FOR_EACH (slot, server.round)
        if (slot->peer && !slot->is_host)
            return true;
    return false;
}

void server_close(void)
{
    server_stop_listening();
    conn_server_close(&server.listener);
    conn_close(server.own);
    loop_timer_cancel(&server.check);
    loop_timer_cancel(&server.advance);
    free(server.round.items);
    json_decref(server.exchanges);
    json_decref(server.bad_nodes);
    strv_free(&server.warnings);
    free(server.announced);
}
