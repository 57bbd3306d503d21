#include "launcher/cluster/cluster.h"

#include "base/host.h"
#include "base/secret.h"
#include "base/spawn.h"
#include "launcher/cluster/search.h"
#include "launcher/console/console.h"
#include "launcher/process/supervisor.h"
#include "rendezvous/admission.h"

/* Times, in seconds. */
#define LONGEST_PING_INTERVAL 1
#define PINGS_IN_A_SILENCE 8   /* at least, in the time for which a node may be silent */
#define QUICK_PINGS 3          /* the first few compare the clocks, with no pause */
#define CHECK_EVERY 0.25       /* while a ping is not answered */
#define SECONDS_FOR_A_SIGNAL 1 /* to reach all nodes */
#define SECONDS_FOR_A_WELCOME 3
#define SECONDS_FOR_A_NAME 2
#define SECONDS_BEFORE_A_NOTICE 5
#define SECONDS_TO_REPORT_FAILURE 30
#define SECONDS_TO_DISCONNECT 3
#define CLOCK_DRIFT 1e-4 /* an upper bound for two quartz clocks */

static struct cluster {
    const struct rdzv_settings *given;
    bool has_others;
    bool wants_round; /* this node has asked to join one */
    bool has_quit;
    struct loop_timer stop_timer;
    struct resolver *own_name;
    bool is_in_time;   /* the endpoint has welcomed it before the first round */
    json_t *bad_nodes; /* the owner's */
    size_t bad_nodes_sent;
    struct round_status state;

    /* The endpoint counts as reachable from the time at which the last answered ping was sent. */
    struct loop_timer ping_timer;
    bool awaits_pong;
    double pinged_at;    /* by loop_awake */
    double pinged_clock; /* by clock_now */
    double still;        /* for how long the ranks are known to have made no progress */
    bool writing;        /* they have been told to stop, and are saving */
    double clock_offset; /* the endpoint's clock_now minus ours */
    double clock_error;

    /* Of the latest round. */
    json_t *start;                /* NULL until this node has a place */
    struct membership membership; /* it points into `start` and `master` */
    struct label master;
    json_t *answers; /* by key */
    bool has_alarmed;
    json_t *result; /* the answer to "ended" */
} cluster;

/* Sending. */

static void send_bad_nodes(void)
{
    struct link *link = search.link;
    while (link && cluster.bad_nodes_sent < json_array_size(cluster.bad_nodes))
        link_send(
            link, "bad",
            json_pack("{sO}", "node", json_array_get(cluster.bad_nodes, cluster.bad_nodes_sent++)));
}

/* Takes ownership of `fields`. Without a link, it does nothing else. */
static void send_message(const char *kind, json_t *fields)
{
    send_bad_nodes();
    /* The other nodes print what we send, and do not know this node's secrets. */
    json_t *safe = json_deep_copy(fields);
    json_decref(fields);
    secret_hide_in_json(safe);
    json_object_set_new(safe, "round", json_integer(cluster.membership.round));
    link_send(search.link, kind, safe);
}

static int link_fd(void)
{
    return search.link ? search.link->conn.channel.fd : -1;
}

/* It has what the endpoint compares between the nodes, and what node 0's store needs. */
static void send_ready(void)
{
    if (!cluster.wants_round || !search.link)
        return;
    AUTO_FREE char *addresses = interface_all_addresses();
    union address near = address_near(link_fd());
    union address far = address_far(link_fd());
    AUTO_FREE char *route = address_describe_route(&near, &far);
    json_t *fields = admission_command(&search.rdzv);
    fields_add(fields, json_pack("{ss ss sb}", "addresses", addresses, "route", route, "temporary",
                                 address_is_temporary(&near)));
    send_message("ready", fields);
}

/* QUIT_UNFIT: starting the node again would not help. */
enum quit_kind { QUIT_DONE, QUIT_STOPPED, QUIT_UNFIT };

/* `why` follows the node's name in a message. */
static void quit(enum quit_kind kind, const char *why)
{
    if (!cluster.has_quit)
        send_message("quit", json_pack("{so sb sb}", "text", encode_text(why), "unfit",
                                       kind == QUIT_UNFIT, "stopped", kind == QUIT_STOPPED));
    cluster.has_quit = true;
    search_stop();
}

static void quit_if_stopped(void *unused)
{
    (void)unused;
    int signal = supervisor_stop_requests()->first;
    if (signal)
        quit(QUIT_STOPPED, make_label("was stopped by %s", signal_name(signal).text).text);
}

/* If the other nodes heard from us of a signal that is on its way to them, their ranks would get
 * SIGTERM first. */
static void forward_stop(void)
{
    const struct stop_requests *stop = supervisor_stop_requests();
    bool all_get_it = stop->from_slurm || search.rdzv.signalled_together;
    double left = stop->began + SECONDS_FOR_A_SIGNAL - loop_now();
    if (all_get_it && stop->first && left > 0)
        loop_timer_set(&cluster.stop_timer, left);
    else
        quit_if_stopped(NULL);
}

/* Keeping the link. */

static void print_notice(const char *text, bool is_warning)
{
    (is_warning ? say_warning : say)("%s", text);
}

/* Sends a ping when one is due, and judges the endpoint's silence. */
static void keep_link(void *unused)
{
    (void)unused;
    struct link *link = search.link;
    if (!link)
        return;
    double interval = fmin(LONGEST_PING_INTERVAL, search.rdzv.silence / PINGS_IN_A_SILENCE);
    double left = cluster.pinged_at + interval - loop_awake();
    bool is_new = link->wire.counts[true] < QUICK_PINGS;
    if (!cluster.awaits_pong && (is_new || left <= 0)) {
        cluster.pinged_at = loop_awake();
        cluster.pinged_clock = clock_now();
        cluster.awaits_pong = true;
        link_send(
            link, "ping",
            json_pack("{sf sb}", "still", fmin(cluster.still, 1e9), "writing", cluster.writing));
    }
    loop_timer_set(&cluster.ping_timer, cluster.awaits_pong ? CHECK_EVERY : left);
    if (search.has_server)
        return;
    bool is_ending = cluster.state.stopping || search.is_over;
    bool may_train = !is_ending && !cluster.has_alarmed && !cluster.has_quit;
    AUTO_FREE char *text = NULL;
    if (link_check(link, &search.rdzv, "the endpoint's node", may_train ? cluster.still : -1,
                   &text))
        search_lose_endpoint(text);
    else if (text)
        print_notice(text, link->is_silent);
}

/* Receiving. */

static void handle_pong(const json_t *pong)
{
    struct link *link = search.link;
    double clock = clock_now();
    double error = (clock - cluster.pinged_clock) / 2;
    cluster.clock_error += CLOCK_DRIFT * (cluster.pinged_at - link->heard_at);
    if (error < cluster.clock_error) {
        cluster.clock_error = error;
        cluster.clock_offset = field_number(pong, "clock") - (clock - error);
    }
    link->heard_at = cluster.pinged_at;
    cluster.awaits_pong = false;
    cluster.state.others_write = field_bool(pong, "writing");
    loop_timer_set(&cluster.ping_timer, 0);
}

static void handle_welcome(void)
{
    cluster.pinged_at = search.link->heard_at;
    cluster.awaits_pong = false;
    cluster.still = cluster.clock_error = INFINITY;
    cluster.bad_nodes_sent = 0;
    send_ready();
    loop_timer_set(&cluster.ping_timer, 0);
}

static void handle_start(json_t *start)
{
    cluster.start = json_incref(start);
    fields_read(&cluster.membership, membership_fields, start);
    cluster.state.was_node_one = cluster.membership.node_rank == 1;
    /* A static job has one port, and NAT may forward only that. Use the address that worked. */
    union address endpoint = address_far(link_fd());
    cluster.master = address_text(&endpoint);
    if (search.rdzv.is_static && address_is_public(&endpoint))
        cluster.membership.master_addr = cluster.master.text;
}

static void handle_round_message(const char *kind, const json_t *message)
{
    struct round_status *state = &cluster.state;
    json_t *value = json_object_get(message, "value");
    if (same_text(kind, "answer")) {
        json_object_set(cluster.answers, field_text(message, "key"), value);
    } else if (same_text(kind, "stop") && !state->stopping) {
        state->stopping = true;
        state->secondary = field_bool(message, "secondary");
    } else if (same_text(kind, "quiet")) {
        state->others_run = false;
    } else if (same_text(kind, "result") && !cluster.result) {
        cluster.result = json_incref(value);
        json_int_t next = field_int(message, "next_action");
        if (next == NEXT_RESTART || next == NEXT_NEW_NODES)
            state->next_action = (enum next_action)next;
        state->next_restart = (int)field_int(message, "restarts");
    }
}

static void handle_message(json_t *message)
{
    const char *kind = field_text(message, "is");
    if (same_text(kind, "pong")) {
        handle_pong(message);
    } else if (same_text(kind, "welcome")) {
        cluster.is_in_time = !field_bool(message, "has_begun");
        handle_welcome();
    } else if (same_text(kind, "notice") && !cluster.has_quit) {
        print_notice(field_text(message, "text"), field_bool(message, "warning"));
    } else if (same_text(kind, "bad")) {
        send_bad_nodes();
        cluster.bad_nodes_sent +=
            array_add_once(cluster.bad_nodes, json_object_get(message, "node"));
    } else if (same_text(kind, "start") && !cluster.start) {
        handle_start(message);
    } else if (same_text(kind, "end") && !search.is_over) {
        search.is_over = true;
        cause_from_json(&search.ending, json_object_get(message, "value"));
        search_stop();
    } else if (cluster.start && field_int(message, "round") == cluster.membership.round) {
        handle_round_message(kind, message);
    }
}

/* Connecting and leaving. */

void cluster_open(const struct rdzv_settings *rdzv, json_t *bad_nodes, server_reducer *reduce)
{
    json_decref(cluster.answers);
    search = (struct search){*rdzv, reduce, .on_message = handle_message};
    cluster = (struct cluster){
        .given = rdzv,
        .stop_timer = {.fire = quit_if_stopped},
        .ping_timer = {.fire = keep_link, .when_suspended = true},
        .bad_nodes = bad_nodes,
        .answers = json_object(),
    };
}

void cluster_connect(const struct rdzv_settings *rdzv)
{
    if (rdzv->most <= 1 || cluster.has_others)
        return;
    cluster.has_others = true;
    search.rdzv = *rdzv;
    search_begin();
    cluster.own_name = resolver_start(host_name());
    supervisor_on_stop = forward_stop;
    forward_stop(); /* a signal may have come already */
}

bool cluster_has_others(void)
{
    return cluster.has_others;
}

void cluster_leave(const struct error *why)
{
    if (!cluster.has_others)
        return;
    bool is_awaited = !cluster.wants_round && !rdzv_is_elastic(&search.rdzv);
    if (is_awaited && !cluster_is_stopping()) {
        say("this node cannot run the job; waiting up to %d s to tell the others",
            SECONDS_TO_REPORT_FAILURE);
        cluster_request_join();
        cluster_await_round(loop_now() + SECONDS_TO_REPORT_FAILURE, &(struct error){0});
    }
    if (supervisor_stop_requests()->first)
        return; /* cluster_disconnect says so */
    AUTO_FREE char *reason = xformat("cannot continue: %s", why->text);
    quit(QUIT_UNFIT, reason);
}

static void forget_round(void)
{
    json_decref(cluster.start);
    json_decref(cluster.result);
    cluster.start = cluster.result = NULL;
    json_object_clear(cluster.answers);
    cluster.membership = (struct membership){0};
    cluster.has_alarmed = cluster.writing = false;
    struct round_status *state = &cluster.state;
    state->stopping = state->secondary = state->idle = state->interrupted = false;
    state->next_action = NEXT_END;
}

void cluster_disconnect(void)
{
    if (!cluster.has_others)
        return;
    while (!cluster.has_quit && supervisor_stop_requests()->from_slurm)
        supervisor_wait(INFINITY);
    quit_if_stopped(NULL);
    quit(QUIT_DONE, "has left");
    /* Closing first could reset a connection, and the peer would lose the result. */
    double deadline = loop_now() + SECONDS_TO_DISCONNECT;
    while (search.has_server && server_has_peers() && loop_now() < deadline)
        supervisor_wait(deadline);
    supervisor_on_stop = NULL;
    loop_timer_cancel(&cluster.stop_timer);
    loop_timer_cancel(&cluster.ping_timer);
    search_close();
    resolver_drop(&cluster.own_name);
    forget_round();
    cluster_open(cluster.given, cluster.bad_nodes, search.reduce);
}

/* What is known. */

struct round_status cluster_state(void)
{
    struct round_status state = cluster.state;
    if (!cluster.has_others) {
        /* A node that has never connected knows of the others only by its number. */
        state.is_endpoint = search.rdzv.most <= 1 || search.rdzv.node_rank <= 0;
        state.has_joined = state.has_result = true;
        return state;
    }
    state.is_endpoint = search.has_server;
    state.has_joined = search.endpoint_name;
    state.has_result = cluster.result;
    state.over = search.is_over;
    state.succeeded = state.over && !search.ending.kind;
    state.lost_endpoint = search.lost_endpoint;
    state.cut_off = state.lost_endpoint && rdzv_is_elastic(&search.rdzv);
    if (!search.link)
        state.others_run = state.others_write = false;
    return state;
}

const struct rdzv_settings *cluster_settings(void)
{
    return &search.rdzv;
}

const struct membership *cluster_membership(void)
{
    return &cluster.membership;
}

struct label cluster_own_address(void)
{
    union address near = address_near(link_fd());
    if (address_is_public(&near))
        return address_text(&near);
    return make_label("%s", cluster.membership.endpoint_addr); /* this is the endpoint's machine */
}

union address cluster_resolve_own_name(void)
{
    double deadline = loop_now() + SECONDS_FOR_A_NAME;
    const struct resolved *found;
    while (!(found = resolver_result(cluster.own_name))) {
        if (loop_now() >= deadline || cluster_is_stopping())
            return (union address){0};
        supervisor_wait(deadline);
    }
    return found->addresses[0];
}

double cluster_clock_shift(void)
{
    return search.has_server ? 0 : cluster.clock_offset;
}

/* Exchanges. */

struct label cluster_key(const char *name, int number)
{
    return make_label("%s/%d", name, number);
}

/* Does the endpoint's part in a cluster of one. Takes ownership of `value`. */
static json_t *reduce_alone(const char *key, json_t *value)
{
    json_auto_t *posts = json_pack("[o]", value);
    json_t *answer = search.reduce(key, posts);
    json_object_set(answer, "own", json_array_get(json_object_get(answer, "each"), 0));
    json_object_del(answer, "each");
    return answer;
}

void cluster_post(const char *key, json_t *value, int among)
{
    if (cluster.has_others)
        send_message("post", json_pack("{ss so si}", "key", key, "value", value, "among", among));
    else
        json_object_set_new(cluster.answers, key, reduce_alone(key, value));
}

void cluster_share(const char *key, json_t *value)
{
    cluster_post(key, value, AMONG_LATEST);
}

bool cluster_has_answer(const char *key)
{
    return json_object_get(cluster.answers, key);
}

json_t *cluster_take(const char *key)
{
    json_t *answer = json_incref(json_object_get(cluster.answers, key));
    json_object_del(cluster.answers, key);
    return answer;
}

json_t *cluster_await(const char *key, struct error *err)
{
    json_t *answer;
    while (!(answer = cluster_take(key)) && !cluster_is_stopping())
        supervisor_wait(INFINITY);
    if (!answer)
        cluster_interrupt(err);
    return answer;
}

json_t *cluster_agree(const char *key, json_t *value, struct error *err)
{
    cluster_post(key, value, 0);
    return cluster_await(key, err);
}

/* The start of a round. */

bool cluster_may_have_begun(void)
{
    double deadline = loop_now() + SECONDS_FOR_A_WELCOME;
    while (!search.link && !search.is_over && supervisor_keep_waiting(deadline))
        ;
    return !cluster.is_in_time;
}

void cluster_request_join(void)
{
    if (!cluster.has_others)
        return;
    forget_round();
    cluster.wants_round = cluster.state.others_run = true;
    send_ready();
}

int cluster_await_round(double deadline, struct error *err)
{
    while (cluster.has_others && !cluster.start) {
        if (cluster_is_stopping())
            return cluster_interrupt(err);
        if (loop_now() >= deadline)
            return 0;
        say_progress("waiting for the other nodes");
        supervisor_wait(deadline);
    }
    return 1;
}

bool cluster_is_stopping(void)
{
    return cluster.state.stopping || search.is_over || supervisor_stop_requests()->first;
}

int cluster_interrupt(struct error *err)
{
    cluster.state.interrupted = cluster.has_others;
    if (supervisor_check_stop(err) < 0)
        return -1;
    const struct cause *ending = &search.ending;
    const char *why = ending->kind ? ending->message : NULL;
    return FAIL(err, EXIT_SETUP, "%s", text_or(why, "another node has stopped the job"));
}

/* Node 0 takes the store's port, and all nodes learn it. A static job has only one port, so the
 * endpoint hands over its own. */
static int agree_on_port(struct port *port, bool listening, struct error *err)
{
    const struct rdzv_settings *rdzv = &search.rdzv;
    if (cluster.membership.node_rank != 0) {
        port_release(port);
        port->number = 0;
    } else if (rdzv->is_static) {
        server_stop_listening();
        if (port_reserve(port, rdzv->port, listening, err) < 0) {
            AUTO_FREE char *why = port_describe_failure(rdzv->port);
            return FAIL(err, EXIT_SETUP, "the ranks cannot meet: %s", why);
        }
    } else if (port_reserve(port, 0, listening, err) < 0) {
        return -1;
    }
    json_auto_t *answer = cluster_agree("port", json_pack("{si}", "port", port->number), err);
    cluster.membership.master_port = rdzv->is_static ? rdzv->port : (int)field_int(answer, "port");
    return answer ? 0 : -1;
}

/* On one node: reserves the wanted port. If that is busy, says who uses it and takes a free one. */
static int reserve_port(struct port *port, int wanted, bool listening, struct error *err)
{
    if (port->number) /* the same in every attempt */
        wanted = port->number;
    if (port_reserve(port, wanted, listening, err) == 0)
        return 0;
    AUTO_FREE char *why = wanted ? port_describe_failure(wanted) : NULL;
    if (!why || port_reserve(port, 0, listening, err) < 0)
        return -1;
    say_warning("%s; this job takes port %d", why, port->number);
    return 0;
}

static const char *master_addr(const struct config *config)
{
    const char *given = config->meeting.address;
    if (given && (!config->meeting.address_is_hint || interface_is_local(given)))
        return given;
    /* torchrun drops it too, so scripts pass a cluster's address even on one node. */
    if (given)
        say("--master-addr %s is not needed on one node; using 127.0.0.1", given);
    return "127.0.0.1";
}

int cluster_place(const struct config *config, int ranks, struct port *port, struct membership *own,
                  struct error *err)
{
    const struct rdzv_settings *rdzv = &search.rdzv;
    bool listening = config->program != PROGRAM_NATIVE;
    if (cluster.has_others) {
        int result = agree_on_port(port, listening, err);
        *own = cluster.membership;
        own->local_ranks = ranks;
        return result;
    }
    int restarts = cluster.membership.round++;
    int nodes = MAX(rdzv->most, 1); /* exec has no rendezvous settings */
    int node = MAX(rdzv->node_rank, 0);
    *own = (struct membership){.round = restarts + 1,
                               .restarts = restarts,
                               .nodes = nodes,
                               .node_rank = node,
                               .world_size = nodes * ranks,
                               .first_rank = node * ranks,
                               .local_ranks = ranks,
                               .master_addr = rdzv->host,
                               .master_port = rdzv->port};
    if (nodes > 1) {
        say("a dry run does not connect to other nodes, and assumes that each has as many ranks as "
            "this one");
        return 0;
    }
    port->this_host_only = listening;
    if (reserve_port(port, config->meeting.port, listening, err) < 0)
        return -1;
    own->master_addr = master_addr(config);
    own->master_port = port->number;
    return 0;
}

/* The ranks' run, and the end of a round. */

void cluster_set_stalled_for(double seconds)
{
    cluster.still = cluster.state.idle ? INFINITY : seconds;
}

void cluster_set_writing(bool writing)
{
    cluster.writing = writing;
}

void cluster_report_failure(bool secondary)
{
    if (!cluster.has_alarmed)
        send_message("alarm", json_pack("{sb}", "secondary", secondary));
    cluster.has_alarmed = true;
}

void cluster_idle(bool finished)
{
    if (!cluster.has_others || cluster.state.idle)
        return;
    send_message("idle", json_pack("{sb}", "finished", finished));
    cluster.state.idle = true;
    cluster.still = INFINITY;
}

json_t *cluster_end_round(json_t *node_report)
{
    if (!cluster.has_others)
        return reduce_alone("ended", node_report);
    cluster_idle(false);
    send_message("ended", json_pack("{so}", "value", node_report));
    double say_at = loop_now() + SECONDS_BEFORE_A_NOTICE;
    while (!cluster.result) {
        if (search.is_over)
            return cause_to_json(&search.ending);
        if (supervisor_stop_requests()->first)
            return NULL;
        if (loop_now() >= say_at) {
            say("this node's ranks have ended; waiting for those of the other nodes");
            say_at = INFINITY;
        }
        supervisor_wait(say_at);
    }
    return json_incref(cluster.result);
}

enum next_action cluster_next_action(bool failed, bool final)
{
    struct round_status *state = &cluster.state;
    if (!cluster.has_others) {
        state->next_action =
            restart_rule(failed, final, state->next_restart, search.rdzv.max_restarts);
        state->next_restart += state->next_action == NEXT_RESTART;
    }
    return state->next_action;
}
