/* A wire on a non-blocking socket, in an epoll set. */
#pragma once

#include "rendezvous/address.h"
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
