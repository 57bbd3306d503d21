/* A wire on a non-blocking socket, in an epoll set. */
#pragma once

#include "rendezvous/settings.h"
#include "rendezvous/wire.h"

struct link {
    int fd;
    int epoll;
    void *tag; /* what epoll gives back for it */
    struct wire wire;
    bool wants_room;
    bool resends_soon; /* the kernel bounds its pauses by itself */
    double clean_at;   /* when all that we had sent was last known to have arrived, by clock_now */
    double user_timeout;
    bool ended;
    int error; /* 0 if the other end closed it in good order */
};

/* Takes the descriptor over. */
struct link *link_open(int fd, int epoll, void *tag, bool is_endpoint, const char *secret);
/* Call several times a second, so that a link which comes back is used at once. */
void link_tend(struct link *link);
/* One read, and as much writing as the socket takes. */
void link_pump(struct link *link);
json_t *link_next(struct link *link);
/* Sends {"is": kind} and `fields`, which it takes over and which may be NULL. */
void link_send(struct link *link, const char *kind, json_t *fields);
bool link_is_broken(const struct link *link);
/* Why it is broken, as a predicate. */
char *link_describe_break(const struct link *link);
/* Takes NULL, and leaves it. */
void link_close(struct link **link);

/* How long the other end may be silent. Both ends use this rule. A management network can stall
 * while the ranks train over InfiniBand, so a job of fixed size waits while they make progress. */
struct silence {
    double allowed_at; /* when it was last allowed for that reason */
    bool warned;
    bool too_long;
};

/* `still` is the seconds without progress, or -1 if the ranks are being stopped. Gives a notice on
 * the node `name`, or NULL. If it has become `too_long`, gives the reason without the name. */
char *silence_review(struct silence *silence, const struct rdzv_settings *rdzv, const char *name,
                     double now, double heard_at, double still);
