#include "base/conn.h"

#include "base/abstract_socket.h"

#define DEFAULT_MOST_UNSENT ((size_t)16 * 1024 * 1024)
#define MOST_ACCEPTS_IN_A_TURN 1024     /* so that a flood of them cannot block the loop */
#define SECONDS_WITHOUT_DESCRIPTORS 0.1 /* before a server tries to accept again */

static bool is_transient(int error)
{
    return error == EAGAIN || error == EINTR;
}

/* Only reading ends a connection, so that what the peer sent before a failure is not lost. */
static void stop_sending(struct conn *conn, int error)
{
    if (!conn->error && error != EPIPE) /* EPIPE follows a normal close */
        conn->error = error;
    conn->ended |= conn->kind->is_paced;
    text_free(&conn->unsent);
}

static bool awaits_peer(const struct conn *conn)
{
    return conn->kind->is_paced && conn->unsent.length;
}

void conn_flush(struct conn *conn)
{
    struct text *unsent = &conn->unsent;
    if (unsent->length) {
        ssize_t sent = send(conn->channel.fd, unsent->data, unsent->length, MSG_NOSIGNAL);
        if (sent == (ssize_t)unsent->length)
            text_free(unsent);
        else if (sent >= 0)
            text_drop_front(unsent, (size_t)sent);
        else if (!is_transient(errno))
            stop_sending(conn, errno);
    }
    size_t most = conn->kind->most_unsent ? conn->kind->most_unsent : DEFAULT_MOST_UNSENT;
    if (unsent->length > most) {
        stop_sending(conn, ENOBUFS);
        shutdown(conn->channel.fd, SHUT_RDWR);
    }
    loop_watch_for(conn->watch, !conn->ended && !awaits_peer(conn), unsent->length > 0);
}

bool conn_read(struct conn *conn)
{
    if (conn->ended)
        return false;
    errno = 0;
    int length = channel_fill(&conn->channel);
    if (length < 0)
        return false;
    if (length == 0) {
        conn->ended = true;
        stop_sending(conn, errno);
        conn_flush(conn);
    }
    conn->kind->received(conn);
    if (conn->ended && conn->server)
        conn_close(conn);
    return length > 0;
}

static void on_ready(void *context)
{
    struct conn *conn = context;
    bool has_waited = awaits_peer(conn);
    conn_flush(conn);
    if (!has_waited)
        conn_read(conn);
    else if (!conn->unsent.length)
        conn->kind->received(conn);
}

static void *open_for(struct conn_server *server, int fd, const struct conn_kind *kind,
                      void *context)
{
    struct conn *conn = xcalloc(1, kind->size);
    *conn = (struct conn){.channel.fd = fd, .context = context, .kind = kind, .server = server};
    if (fd >= 0)
        conn->watch = loop_watch(fd, on_ready, conn);
    if (!conn->watch) {
        close_at(&fd);
        free(conn);
        return NULL;
    }
    loop_own_context(conn->watch);
    if (server)
        *APPEND(server->conns, server->count) = conn;
    if (kind->opened)
        kind->opened(conn);
    return conn;
}

void *conn_open(int fd, const struct conn_kind *kind, void *context)
{
    return open_for(NULL, fd, kind, context);
}

void conn_write(struct conn *conn, const char *bytes, size_t length)
{
    if (conn->ended)
        return;
    text_add(&conn->unsent, bytes, length);
    conn_flush(conn);
}

void conn_send(struct conn *conn, json_t *message)
{
    AUTO_FREE char *line = encode_line(message);
    json_decref(message);
    conn_write(conn, line, strlen(line));
}

static void keep_spare(struct conn_server *server)
{
    if (server->spare < 0)
        server->spare = fcntl(server->fd, F_DUPFD_CLOEXEC, 0);
}

static void forget(struct conn_server *server, const struct conn *conn)
{
    size_t kept = 0;
    FOR_ARRAY (other, server->conns, server->count)
        if (*other != conn)
            server->conns[kept++] = *other;
    server->count = kept;
}

void conn_close(struct conn *conn)
{
    if (!conn || !conn->watch)
        return;
    conn->ended = true;
    loop_unwatch(&conn->watch);
    if (conn->server)
        forget(conn->server, conn);
    if (conn->kind->closing)
        conn->kind->closing(conn);
    shutdown(conn->channel.fd, SHUT_WR); /* a child between fork and exec would keep it open */
    channel_close(&conn->channel);
    text_free(&conn->unsent);
    if (conn->server)
        keep_spare(conn->server);
}

struct conn *conn_oldest_stranger(const struct conn_server *server)
{
    FOR_ARRAY (conn, server->conns, server->count)
        if (!(*conn)->keep)
            return *conn;
    return NULL;
}

/* The one rule for a full server: the oldest stranger goes, so idle ones cannot shut others out. */
static void admit(struct conn_server *server, int fd)
{
    const struct conn_kind *kind = server->kind;
    bool is_welcome = kind->any_user || abstract_peer(fd).uid == geteuid();
    if (is_welcome && server->count >= kind->most_conns)
        conn_close(conn_oldest_stranger(server));
    if (is_welcome && server->count < kind->most_conns)
        open_for(server, fd, kind, server->context);
    else
        close(fd);
}

void conn_accept(struct conn_server *server)
{
    for (int tries = 0; server->watch && tries < MOST_ACCEPTS_IN_A_TURN; tries++) {
        int fd = accept4(server->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd >= 0) {
            admit(server, fd);
            continue;
        }
        /* accept needs a free descriptor, and memory, even to say that nobody is waiting. */
        bool is_exhausted = !is_transient(errno) && errno != ECONNABORTED;
        if (is_exhausted && server->spare >= 0) {
            close_at(&server->spare);
            continue;
        }
        keep_spare(server);
        /* The socket stays readable, so the loop would spin. */
        loop_watch_for(server->watch, !is_exhausted, false);
        if (is_exhausted)
            loop_timer_set(&server->pause, SECONDS_WITHOUT_DESCRIPTORS);
        return;
    }
}

static void on_caller(void *server)
{
    conn_accept(server);
}

int conn_listen(struct conn_server *server, int fd, const struct conn_kind *kind, void *context)
{
    *server = (struct conn_server){
        .kind = kind,
        .context = context,
        .fd = fd,
        .spare = -1,
        .pause = {.fire = on_caller, .context = server, .when_suspended = true},
    };
    if (listen(fd, INT_MAX) == 0) /* the kernel caps it; old headers' SOMAXCONN is only 128 */
        server->watch = loop_watch(fd, on_caller, server);
    if (!server->watch) {
        close_at(&fd);
        return -1;
    }
    keep_spare(server);
    return 0;
}

void conn_close_all(struct conn_server *server)
{
    while (server->count)
        conn_close(server->conns[server->count - 1]);
}

void conn_stop_listening(struct conn_server *server)
{
    if (!server->watch)
        return;
    loop_unwatch(&server->watch);
    loop_timer_cancel(&server->pause);
    close_at(&server->spare);
    close_at(&server->fd);
}

void conn_server_close(struct conn_server *server)
{
    conn_stop_listening(server);
    conn_close_all(server);
    free((void *)server->conns);
    *server = (struct conn_server){0};
}
