/* Finds the endpoint, or becomes it, joins the job, and then passes on what the endpoint sends.
 *
 * In a static job, node 0 listens. Under c10d it is the node with is_host=1, or the first on the
 * machine that has the endpoint's address, or else the one with node rank 0.
 *
 * A node that listens although the address is not its own, as behind a Kubernetes service, also
 * connects to that address. If another launcher answers, this node stops listening. That search
 * pauses while another node has joined this one, and ends when a round starts. */
#pragma once

#include "base/cause.h"
#include "rendezvous/link.h"
#include "rendezvous/server.h"

extern struct search {
    /* The owner sets these. The endpoint's values are written into `rdzv`. */
    struct rdzv_settings rdzv;
    server_reducer *reduce;
    /* Each message on `link`, from the "welcome" on. A second "welcome" means a new endpoint. */
    void (*on_message)(json_t *message);

    bool has_server;     /* this is the endpoint */
    struct link *link;   /* NULL before this node has joined, and once it is lost */
    char *endpoint_name; /* its host's, once it has welcomed this node */
    bool is_over;        /* the job has ended for this node */
    struct cause ending; /* why */
    bool lost_endpoint;  /* and that is the reason */

    bool is_stopped;
    double began;
    struct loop_timer step; /* for the next call, or the timeout of the present one */
    struct loop_timer notice;
    struct resolver *resolver;
    size_t next;       /* the next pair of address and port to try */
    struct link *call; /* the connection that is being tried */
    bool sent_join;
    struct label callee; /* its address; "" for this node's own server */
    int port;
    struct text tried; /* in this pass over the addresses */
    char *last_tried;
    char *cannot_listen; /* why node 0 of a static job does not */
} search;

/* It does not wait. */
void search_begin(void);
/* Tries no further address. The link and the server stay. */
void search_stop(void);
/* Closes the link, and ends the job. `why` is a phrase as from link_describe_break. */
void search_lose_endpoint(const char *why);
/* Closes the link and the server, and frees all. */
void search_close(void);
