/* The one kind of connection on the loop: a stream socket with a buffer in each direction. The
 * hook, the control socket, the queue, the helpers, the rendezvous and the store all use it.
 *
 * Its user takes messages from `channel`: lines with channel_next, or anything from `unread`. */
#pragma once

#include "base/channel.h"
#include "base/loop.h"

struct conn;

/* What one use of connections has in common. Every callback may send, and may close any conn. */
struct conn_kind {
    size_t size;        /* of the user's struct, whose first member is the conn; it starts zeroed */
    size_t most_unsent; /* a peer that leaves more unread is cut off; 0 for the default */
    /* Nothing is read while bytes are unsent, and `received` is also called once they are sent. A
     * failure to send sets `ended`. So a peer that does not read cannot make us hold its replies.
     */
    bool is_paced;
    void (*opened)(struct conn *conn); /* may be NULL */
    /* After a read. If `ended` is set, this is the last call, and a server then closes the conn. */
    void (*received)(struct conn *conn);
    void (*closing)(struct conn *conn); /* may be NULL; whoever closes it, and for any reason */

    /* For a server. */
    size_t most_conns;
    bool any_user; /* or else only our own; anyone on the machine can reach an abstract socket */
};

struct conn {
    struct channel channel;
    void *context;
    bool ended; /* nothing more will arrive */
    int error;  /* why; 0 if the peer closed it normally */
    bool keep;  /* set it for a known peer: a full server then never closes it to make room */

    const struct conn_kind *kind;
    struct conn_server *server; /* NULL if we connected */
    struct fd_watch *watch;     /* NULL once it is closed */
    struct text unsent;
};

/* Takes ownership of `fd`. Gives the user's struct, or NULL, as for an `fd` of -1. */
void *conn_open(int fd, const struct conn_kind *kind, void *context);
/* Reads once now, without waiting for the loop. Returns whether any bytes came. */
bool conn_read(struct conn *conn);
/* Never blocks: the loop sends what the socket does not take. A failure shows as the end. */
void conn_write(struct conn *conn, const char *bytes, size_t length);
/* The same for bytes that its user has moved into `unsent`. */
void conn_flush(struct conn *conn);
/* Sends one line of JSON. Takes ownership of `message`. */
void conn_send(struct conn *conn, json_t *message);
/* Drops what the socket has not taken yet. `conn` may be NULL. Its memory lasts until the end of
 * this turn of the loop, or of the next. */
void conn_close(struct conn *conn);

/* A listening socket and the connections that it has accepted. A zeroed one is closed. */
struct conn_server {
    struct conn **conns; /* the oldest first; closing one moves those after it */
    size_t count;

    const struct conn_kind *kind;
    void *context; /* of each conn */
    int fd;
    int spare; /* closed to make room for one more connection when no descriptor is free */
    struct fd_watch *watch;
    struct loop_timer pause;
};

/* Listens on the bound socket `fd`, and takes ownership of it. On failure, as for an `fd` of -1,
 * the server stays closed. It must stay in place while it is open. */
int conn_listen(struct conn_server *server, int fd, const struct conn_kind *kind, void *context);
/* Accepts those that are waiting now, without waiting for the loop. */
void conn_accept(struct conn_server *server);
/* The oldest connection without `keep`, or NULL. */
struct conn *conn_oldest_stranger(const struct conn_server *server);
/* Closes its connections, and goes on listening. */
void conn_close_all(struct conn_server *server);
/* Closes the listening socket, and keeps the connections. */
void conn_stop_listening(struct conn_server *server);
void conn_server_close(struct conn_server *server);
