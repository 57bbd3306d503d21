/* A listening socket that still works when this process has no free file descriptor. */
#pragma once

#include <stdbool.h>

struct listener {
    int fd;
    int spare;      /* a copy of it, which is closed to make room for one more connection */
    bool exhausted; /* not even that was enough: stop polling for a moment, or the loop spins */
};

/* Takes ownership of `fd`, which must be non-blocking and may be -1. */
struct listener listener_open(int fd);
/* A non-blocking connection, or -1. */
int listener_accept(struct listener *listener);
/* Call after closing a connection: it may have used the spare's descriptor. */
void listener_keep_spare(struct listener *listener);
void listener_close(struct listener *listener);
