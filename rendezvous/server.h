/* The endpoint's side: it admits the nodes, keeps the round, and answers what they all post. The
 * endpoint's own node is a client like any other, on a socket pair.
 *
 *     node -> endpoint                         endpoint -> node
 *     join, ready                              refuse or welcome; notice; start
 *     ping                                     pong
 *     post {key, value}                        answer {key, value}
 *     share {key, value}                       answer {key, value}, to that node alone
 *     alarm                                    stop
 *     idle                                     quiet, once no node runs a rank
 *     ended {value}                            result {value, next_action}
 *     quit                                     stop, or end {value}
 *
 * A message about a round carries its number, and is ignored in any other. */
#pragma once

#include "rendezvous/server_internal.h"

/* Takes ownership of the listening port. `own` gets the socket for this node's own client. */
struct server *server_open(const struct rdzv_settings *rdzv, struct port port,
                           server_reducer *reduce, int *own, double now);
/* Call when server->epoll is readable, and a few times a second. */
void server_step(struct server *server, double now);
/* Frees the port. The links stay. */
void server_stop_listening(struct server *server);
/* How many other nodes are linked. */
size_t server_peers(const struct server *server);
/* `*server` may be NULL, and is set to NULL. */
void server_close(struct server **server);
