/* The kernel's TCP sockets, through sock_diag. A kernel without it shows none. */
#pragma once

#include "base/text.h"

#include <linux/inet_diag.h>

struct tcp_socket {
    unsigned inode; /* 0 once it has been closed */
    uid_t user;
    int local_port, remote_port;
    double sent, received; /* bytes */
    double idle;           /* seconds since it last sent data */
};

/* Appends all sockets of this family that can still send. With an `id`, it appends only that one,
 * or else a listener on its port, which is one hash lookup however many sockets there are. */
void tcp_find(struct tcp_socket **found, size_t *count, int family,
              const struct inet_diag_sockid *id);
