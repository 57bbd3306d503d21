#include "rendezvous/store/server.h"

#include "base/conn.h"
#include "base/file.h"
#include "base/host.h"
#include "base/spawn.h"
#include "base/tcp.h"
#include "rendezvous/net.h"
#include "rendezvous/store/session.h"

#include <net/if.h>
#include <netinet/tcp.h>

#define LISTENER_FD 4
#define MEMORY_LIMIT ((size_t)4 << 30)
#define SPARE_FILES 4 /* for the connection that is one too many, and for the check of its user */
#define MOST_SAID 20
#define SECONDS_BETWEEN_DOUBTS 1
#define REPORT_ABSENT_EVERY 0.25 /* seconds */
#define USE_TORCH "; --store torch uses PyTorch's own server"

struct client {
    struct conn conn; /* `keep` is set once it has sent the magic number */
    struct session session;
    size_t counted;    /* the unsent bytes that it has added to the table's `used` */
    bool is_unchecked; /* it is served, because the kernel cannot tell its user */
    /* "10.0.0.7" or "user ann", if it is denied. One that had left cannot be named, and may be a
     * port scanner. */
    struct label who;
};

static struct {
    struct conn_server listener;
    size_t most_clients;
    struct first_group group;
    struct loop_timer report;
    json_t *absent;

    bool one_node, clients_wait;
    json_t *addresses; /* as keys, or NULL */
    long other_user;   /* the last that was found among the job's processes, or root */
} server;

/* Whom it serves. */

static void copy_address(__be32 *to, const union address *address)
{
    if (address->any.sa_family == AF_INET)
        memcpy(to, &address->v4.sin_addr, sizeof address->v4.sin_addr);
    else
        memcpy(to, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
}

/* Returns the owner of the client's own socket, or -1. */
static long look_up(const union address *client, const union address *own, unsigned interface)
{
    struct inet_diag_sockid id = {.idiag_sport = client->v6.sin6_port,
                                  .idiag_dport = own->v6.sin6_port,
                                  .idiag_if = interface,
                                  .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
    copy_address(id.idiag_src, client);
    copy_address(id.idiag_dst, own);
    AUTO_FREE struct tcp_socket *found = NULL;
    tcp_find(&found, &(size_t){0}, client->any.sa_family, &id);
    /* A listener has no remote port. A socket that has been closed seems to be root's. */
    return found && found->remote_port && found->inode ? (long)found->user : -1;
}

static long find_user(const union address *client, const union address *own)
{
    long user = look_up(client, own, 0);
    /* A socket that is bound to an interface is found only under that one's index. */
    struct if_nameindex *all = user < 0 ? if_nameindex() : NULL;
    if (!all)
        return user;
    for (const struct if_nameindex *at = all; at->if_index && user < 0; at++)
        user = look_up(client, own, at->if_index);
    if_freenameindex(all);
    return user;
}

/* A rank may have changed its user, as through setpriv or a rootless container. */
static bool is_user_of_job(long user)
{
    if (user == 0 || user == geteuid() || user == server.other_user)
        return true;
    AUTO_PROCS struct procs job = proc_descendants(getppid(), NULL);
    FOR_EACH (process, job) {
        AUTO_FREE char *line = proc_status(process->pid, "Uid");
        /* The last is the one for files and sockets. */
        if (number_after(strrchr(or_empty(line), '\t'), "") == user) {
            server.other_user = user;
            return true;
        }
    }
    return false;
}

static enum refusal check_access(struct client *client)
{
    if (!server.one_node && !server.addresses)
        return REFUSAL_NONE;
    int fd = client->conn.channel.fd;
    union address far = address_far(fd);
    union address near = address_near(fd);
    if (server.addresses && json_object_get(server.addresses, address_without_zone(&far).text))
        return REFUSAL_NONE;
    if (!address_equal(&far, &near) && !address_is_local(&far)) {
        client->who = address_text(&far);
        return server.addresses ? REFUSAL_NO_NODE : REFUSAL_OTHER_HOST;
    }
    if (server.addresses)
        return REFUSAL_NONE;
    long user = find_user(&far, &near);
    if (user < 0) {
        /* What a client sent before it left would still be run. An old torch's client may do that,
         * so it is refused only where no rank's would. */
        if (server.clients_wait && poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) == 1)
            return REFUSAL_LEFT;
        client->is_unchecked = true;
    } else if (!is_user_of_job(user)) {
        client->who = make_label("user %.50s", user_name((uid_t)user).text);
        return REFUSAL_OTHER_USER;
    }
    return REFUSAL_NONE;
}

/* What it tells the supervisor. */

/* Each topic has its own limit, so that strangers cannot hide why a rank was refused. */
static void say(enum refusal topic, bool doubtful, const char *text)
{
    static struct strv said[REFUSAL_COUNT];
    static double quiet_until[REFUSAL_COUNT];
    if (doubtful && loop_now() >= quiet_until[topic])
        quiet_until[topic] = loop_now() + SECONDS_BETWEEN_DOUBTS;
    else if (!doubtful && !strv_has(&said[topic], text) && said[topic].count < MOST_SAID)
        strv_add(&said[topic], text);
    else
        return;
    channel_send(CHANNEL_FD,
                 json_pack("{so sb}", "refused", encode_text(text), "doubtful", doubtful));
}

static void say_refused(const struct client *client, enum refusal refusal, bool doubtful)
{
    static const char *const reasons[REFUSAL_COUNT] = {
        [REFUSAL_UNKNOWN] = "it sent a request that gpulaunch's store does not know, as another "
                            "release of torch would" USE_TORCH,
        [REFUSAL_TLS] =
            "it asks for TLS; set TORCH_TCPSTORE_TLS_* before gpulaunch starts, and not "
            "in the script",
        [REFUSAL_KEY] = "a key is longer than 1 MiB; put the data into the value",
        [REFUSAL_VALUE] =
            "a value is larger than 1 GiB; send large data with a collective or a file",
        [REFUSAL_ITEMS] = "one request has more than 4194304 keys; split it",
        [REFUSAL_MEMORY] = "the store would hold more than 4 GiB; delete old keys" USE_TORCH
                           ", which has no such limit",
        [REFUSAL_NOT_A_NUMBER] =
            "add() or barrier() was called on a key whose value is not a number",
        [REFUSAL_CONNECTIONS] =
            "the store may open no more files; raise the hard limit that ulimit -Hn shows",
        [REFUSAL_OTHER_HOST] =
            "the store of a job on one node serves only this host; for ranks on "
            "other hosts give --nnodes, and let a container use the host's network",
        [REFUSAL_OTHER_USER] =
            "the store of a job on one node serves only the job's user, and root" USE_TORCH
            ", which serves every user",
        [REFUSAL_LEFT] = "the client had left before its user could be checked",
        [REFUSAL_NO_NODE] =
            "that is no address of the job's nodes" USE_TORCH ", which serves every host",
    };
    /* One that is denied is named only once it has shown that it is a client. */
    if (refusal == REFUSAL_STRANGER || (*client->who.text && !client->session.validated))
        return;
    union address far = address_far(client->conn.channel.fd);
    AUTO_FREE char *text =
        xformat("the store closed a connection from %s: %s",
                text_or(client->who.text, address_text(&far).text), reasons[refusal]);
    say(refusal, doubtful, text);
}

static void report_absent(void *unused)
{
    (void)unused;
    json_auto_t *before = server.absent;
    server.absent = first_group_absent(&server.group);
    if (!json_equal(server.absent, before))
        channel_send(CHANNEL_FD, json_pack("{sO}", "absent", server.absent));
    if (json_array_size(server.absent))
        loop_timer_set(&server.report, REPORT_ABSENT_EVERY);
}

/* Serving. */

static void serve(struct client *client)
{
    struct conn *conn = &client->conn;
    struct session *session = &client->session;
    struct text *unread = &conn->channel.unread;
    for (bool more = true; more && !conn->unsent.length && !conn->ended;) {
        more = session_run(session, (struct span){unread->data, unread->length});
        text_free(unread);
        if (session->validated && !conn->keep && client->is_unchecked)
            say(REFUSAL_NONE, false,
                "the kernel cannot tell which user has connected to the store, so that "
                "client is served unchecked");
        conn->keep = session->validated;
        /* First the reason, so that the supervisor has it when the rank fails. */
        if (session->refusal)
            say_refused(client, session->refusal,
                        !session->validated || session->refusal == REFUSAL_LEFT);
        /* With a copy, malloc would return and fetch pages for each part of a large value. */
        conn->unsent = session->output;
        session->output = (struct text){0};
        conn_flush(conn);
        conn->ended |= session->refusal != REFUSAL_NONE;
    }
    table.used += conn->unsent.length - client->counted;
    client->counted = conn->unsent.length;
    if (conn->ended)
        conn_close(conn);
    else if (!server.report.is_set && first_group_note_wait(&server.group, &session->waiter))
        loop_timer_set(&server.report, REPORT_ABSENT_EVERY);
}

static void on_received(struct conn *conn)
{
    serve((struct client *)conn);
    for (struct session *woken; (woken = session_next_woken());)
        serve((void *)((char *)woken - offsetof(struct client, session)));
}

static void on_opened(struct conn *conn)
{
    struct client *client = (struct client *)conn;
    client->session =
        (struct session){.memory_limit = MEMORY_LIMIT, .denied = check_access(client)};
    table.used += sizeof *client;
    /* A silent connection has no time limit, since a rank can be paused. It only gives way. */
    if (server.listener.count > server.most_clients) {
        struct conn *oldest = conn_oldest_stranger(&server.listener);
        say_refused((struct client *)oldest, REFUSAL_CONNECTIONS, oldest != conn);
        conn_close(oldest);
    }
}

static void on_closing(struct conn *conn)
{
    struct client *client = (struct client *)conn;
    session_close(&client->session);
    table.used -= sizeof *client + client->counted;
}

static void read_settings(const json_t *settings)
{
    server.group.world_size = (int)field_int(settings, "world_size");
    server.clients_wait = field_bool(settings, "clients_wait");
    server.one_node = field_bool(settings, "one_node");

    AUTO_CLOSE int file = (int)field_int(settings, "addresses");
    if (file < 0)
        return;
    AUTO_FREE char *text = file_read("/proc/self/fd/%d", file);
    if (!text) {
        say(REFUSAL_NONE, false,
            "the store serves every host, since it cannot read the nodes' addresses");
        return;
    }
    AUTO_STRV struct strv lines = strv_split(text, "\n");
    server.addresses = json_object();
    FOR_EACH (line, lines)
        json_object_set_new(server.addresses, *line, json_true());
}

int store_helper_main(void)
{
    /* Schedulers signal every process of a job, and the ranks need the store for a checkpoint. */
    static const int ignored[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE};
    FOR_ARRAY (number, ignored, COUNT_OF(ignored))
        signal(*number, SIG_IGN);
    json_auto_t *settings = channel_request();
    fcntl(CHANNEL_FD, F_SETFL, O_NONBLOCK); /* a stalled supervisor must not stall the ranks */
    read_settings(settings);
    table_open();
    server.report.fire = report_absent;
    spawn_raise_file_limit();

    /* Accepted sockets inherit both. Without the filter, another host gets a reason and not a
     * timeout. */
    port_serve_all_hosts(LISTENER_FD);
    setsockopt(LISTENER_FD, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    static const struct conn_kind kind = {
        sizeof(struct client), .is_paced = true,       .opened = on_opened, .received = on_received,
        .closing = on_closing, .most_conns = SIZE_MAX, .any_user = true};
    if (loop_open(&(struct error){0}) < 0 ||
        conn_listen(&server.listener, LISTENER_FD, &kind, NULL) < 0) {
        fprintf(stderr, "cannot listen: %s\n", strerror(errno));
        return EXIT_SETUP;
    }
    AUTO_STRV struct strv open = file_list("/proc/self/fd");
    server.most_clients = (size_t)MAX(sysconf(_SC_OPEN_MAX) - (long)open.count - SPARE_FILES, 1);
    for (;;)
        loop_sleep(INFINITY);
}
