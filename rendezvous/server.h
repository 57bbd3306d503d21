/* The endpoint's side: it admits the nodes, keeps the round, and answers what they all post. The
 * endpoint's own node is a client like any other, on a socket pair. All launchers connect to one
 * endpoint, with no failover, so there are never two memberships; PyTorch's store has one host
 * anyway.
 *
 *     node -> endpoint                         endpoint -> node
 *     join, ready                              refuse or welcome; notice; start
 *     ping                                     pong
 *     bad {node}                               bad {node}, to all
 *     post {key, value, among}                 answer {key, value}
 *     alarm                                    stop
 *     idle                                     quiet, once no node runs a rank
 *     ended {value}                            result {value, next_action}
 *     quit                                     stop, or end {value}
 *
 * A message about a round carries its number, and is ignored in any other. Connections that do not
 * join cannot harm the job: their number, time and bytes, and our warnings about them, are limited.
 */
#pragma once

#include "rendezvous/net.h"
#include "rendezvous/round.h"

/* As a post's "among": it replaces that node's earlier one, and only that node gets the answer. */
#define AMONG_LATEST (-1)

/* A process has at most one server at a time. It takes ownership of the listening port. When a
 * round starts, it sets rdzv->is_host. Returns the socket for this node's own client, or -1. */
int server_open(struct rdzv_settings *rdzv, struct port port, server_reducer *reduce);
/* Frees the port. The links stay. */
void server_stop_listening(void);
/* Whether another node that has joined is still linked. */
bool server_has_peers(void);
void server_close(void);
