/* The protocol of rendezvous/wire.h on a non-blocking socket, in an epoll set. */
#pragma once

#include "rendezvous/settings.h"
#include "rendezvous/wire.h"

struct link {
    int fd;
    int epoll;
    void *tag; /* what epoll gives back for it */
    struct wire wire;
    bool wants_room;
    bool resends_soon; /* the kernel supports TCP_RTO_MAX_MS */
    double clean_at;   /* when all that we had sent was last known to have arrived, by clock_now */
    double user_timeout;
    bool ended;
    int error; /* 0 if the other end closed it normally */
};

/* Takes ownership of `fd`. */
struct link *link_open(int fd, int epoll, void *tag, bool is_endpoint, const char *secret);
/* Call several times a second, so that a link which comes back is used at once. */
void link_limit_backoff(struct link *link);
/* One read, and as much writing as the socket takes. */
void link_pump(struct link *link);
json_t *link_next(struct link *link);
/* Sends {"is": kind} with `fields`, which may be NULL. Takes ownership of `fields`. */
void link_send(struct link *link, const char *kind, json_t *fields);
bool link_is_broken(const struct link *link);
/* Why it is broken, as a phrase to follow the node's name: "lost its connection". */
char *link_describe_break(const struct link *link);
/* `*link` may be NULL, and is set to NULL. */
void link_close(struct link **link);

/* How long the other end may be silent. Both ends use this rule. A management network can stall
 * while the ranks train over InfiniBand, so a job of fixed size waits while they make progress. */
struct silence {
    double allowed_at; /* when it was last allowed for that reason */
    bool warned;
    bool too_long;
};

/* `still` is the seconds without progress, or -1 if the ranks are being stopped. Gives a message
 * about the node `name`, or NULL. If it sets `too_long`, gives the reason without the name. */
char *silence_check(struct silence *silence, const struct rdzv_settings *rdzv, const char *name,
                    double now, double heard_at, double still);
