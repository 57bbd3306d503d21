/* Finds the endpoint, or becomes it, and joins the job. */
#pragma once

#include "rendezvous/server_internal.h"

struct connection {
    /* The owner fills these in. The endpoint's values are written into `rdzv`. */
    struct rdzv_settings rdzv;
    server_reducer *reduce;
    void (*notice)(const char *text, bool warning);
    int epoll;
    double now;

    struct server *server; /* if this is the endpoint */
    struct link *link;     /* NULL before this node has joined, and after the link is lost */
    double joined_at;      /* when it asked to join */
    char *endpoint_name;   /* its host's, once it has welcomed this node */
    char *failure;

    struct resolver *resolver;
    size_t next;       /* the next pair of address and port to try */
    struct link *call; /* the connection that is being tried */
    bool sent_join;
    struct label callee; /* its address; "" for this node's own server */
    int port;
    double began, called_at, retry_at, next_notice;
    struct text tried; /* in this pass over the addresses */
    char *last_tried;
    char *cannot_listen; /* why this node, which should listen, does not */
};

enum connect_result { CONNECT_WAITING, CONNECT_WELCOMED, CONNECT_FAILED };

enum connect_result connect_step(struct connection *connection);
/* Whether it has no link, or listens while another launcher may be the true endpoint. */
bool connect_is_unfinished(const struct connection *connection);
void connect_close(struct connection *connection);
/* "HOST:PORT". */
char *connect_describe_endpoint(const struct rdzv_settings *rdzv);
