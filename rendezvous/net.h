/* This host's side of the network: IP addresses, interfaces, names and TCP ports. */
#pragma once

#include "base/blocking.h"
#include "base/loop.h"
#include "base/text.h"

#include <netinet/in.h>

/* An IP address of either family. None is ever turned into a name. */
union address {
    struct sockaddr any; /* AF_UNSPEC for none */
    struct sockaddr_in v4;
    struct sockaddr_in6 v6; /* its port is at the same place as that of v4, and serves for both */
};

union address address_parse(const char *numeric);
/* The two ends of a connection. The far one is also known before it is made, and after a reset. */
union address address_near(int socket);
union address address_far(int socket);
/* "" for none. */
struct label address_text(const union address *address);
/* The same without an IPv6 zone such as %eth0, which means nothing on another host. */
struct label address_without_zone(const union address *address);
/* Both ends of a connection, with their ports. Its two hosts get the same text, unless there is NAT
 * or a proxy between them. */
char *address_describe_route(const union address *client, const union address *server);
bool address_equal(const union address *a, const union address *b);
/* Whether another machine could use it: it is not loopback, and not the wildcard address. */
bool address_is_public(const union address *address);
/* Whether a connection to it stays on this machine. */
bool address_is_local(const union address *address);
/* Whether it is one of the IPv6 privacy addresses that this host replaces about once a day. */
bool address_is_temporary(const union address *address);
/* Begins a connection, on a non-blocking socket. */
int address_dial(union address address, int port);

/* Takes "host", "host:port", "[v6]:port" or a bare IPv6 address. Returns the host, which may be
 * empty, or NULL for a bad port. `port` is left alone if none is given. */
char *endpoint_parse(const char *text, int *port);

struct resolved {
    union address addresses[8]; /* the unused ones are AF_UNSPEC */
    size_t count;
    const char *problem; /* if there are none */
};

/* Resolves a name on a separate thread, since a name server may take minutes to time out. */
struct resolver {
    struct blocking call;
    struct resolved result;
    char name[];
};

struct resolver *resolver_start(const char *name);
/* NULL until it is known, which then wakes the loop. `resolver` may be NULL. */
const struct resolved *resolver_result(struct resolver *resolver);
/* Does not wait. `*resolver` may be NULL, and is set to NULL. */
void resolver_drop(struct resolver **resolver);

/* The interfaces that NCCL can use: running, with an address. */
struct strv interface_list(void);
/* The addresses of all interfaces, one on each line, without zones. */
char *interface_all_addresses(void);
/* The interface that has this address; "" for none. */
struct label interface_of(const union address *address);
/* Its first address, which is the one that NCCL and gloo take. `name` may be NULL. */
union address interface_address(const char *name);
/* Whether `host` is known, without a name server, to mean this machine. */
bool interface_is_local(const char *host);
/* Whether a value of NCCL_SOCKET_IFNAME matches this interface. */
bool interface_matches(const char *pattern, const char *name);
/* The first of `names` that it matches, or NULL. */
const char *interface_first_match(const char *pattern, const struct strv *names);
/* The one that NCCL takes with this value, which may be empty; NULL for none. */
const char *interface_nccl_choice(const char *pattern, const struct strv *names);
/* Whether its name is that of loopback, or of a bridge or tunnel for containers. */
bool interface_is_virtual(const char *name);

/* A job holds its TCP port from before the first rank starts until the last has gone, so that two
 * jobs can never be handed the same one. Two sockets that are bound but not listening do not
 * exclude each other, so it also holds an abstract socket that is named after the port. */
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
/* Why port_reserve has just failed, by errno, and who holds the port as far as this user sees. */
char *port_describe_failure(int number);
