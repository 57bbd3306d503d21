/* Holds the job's TCP port from before the first rank starts until the last has gone, so that two
 * jobs can never be handed the same one. */
#pragma once

#include "base/text.h"

struct port {
    int number;
    int socket; /* bound on every interface, as torchrun's store is */
    int lock;
    bool this_host_only; /* set it before port_reserve, and other hosts' packets are dropped */
};

#define PORT_BACKLOG 65535

#define PORT_NONE ((struct port){.socket = -1, .lock = -1})

/* Takes `number`, or any free port for 0. Without `listening`, the socket lets a server that sets
 * SO_REUSEADDR, as PyTorch's does, bind the port beside it. The cause stays in errno. `port` is
 * PORT_NONE or one that is held; for the same number it is kept, with a new socket. */
int port_reserve(struct port *port, int number, bool listening, struct error *err);
/* Between attempts, if it is reserved: listens on it, so that no other program can bind it. */
void port_hold(struct port *port);
/* Undoes `this_host_only` for one socket. */
void port_serve_all_hosts(int socket);
/* Whether a connection waits to be accepted. */
bool port_has_pending_connection(const struct port *port);
void port_release(struct port *port);
/* Adds who listens on it or has a connection from it. False if nobody does. */
bool port_describe_user(struct text *text, int number);
/* Adds who holds a busy port, as far as this user may see. */
void port_describe_holder(struct text *text, int number);
