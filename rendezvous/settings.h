/* What a launcher believes of a job on several nodes, before it has met the others. */
#pragma once

#include <stdbool.h>

#define MAX_NODES 16384
#define MAX_WORLD_SIZE (1 << 20)

struct rdzv_settings {
    /* All nodes must agree on these. */
    const char *purpose; /* "launch" or "check" */
    bool once;           /* the first round is the only one */
    const char *run_id;
    bool is_static;
    int least;
    int most;
    const char *secret; /* NULL for none */

    const char *host;
    int port;
    int port_choices; /* above 1, the endpoint takes the first free one from `port` on */
    int is_host;      /* -1 to find out */
    int node_rank;    /* -1 for any */
    int local_ranks;
    const char *local_addr; /* NULL for the one that the links use */
    double dial_timeout;

    /* The endpoint's values hold for the job. */
    int max_restarts;
    double join_timeout;
    double last_call;
    double silence;      /* after this a link warns, or an elastic job drops the node */
    double link_timeout; /* silence, and no progress either, that ends a job of fixed size */
};

static inline bool rdzv_is_elastic(const struct rdzv_settings *rdzv)
{
    return rdzv->least < rdzv->most;
}
