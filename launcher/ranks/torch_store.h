/* PyTorch's store for one attempt, in a helper. It outlives every rank, which a store hosted by
 * rank 0 does not. It keeps serving while the supervisor is stopped or busy. It is never reused, so
 * it cannot serve the address of a dead rank.
 *
 * store.py runs first, on the ranks' Python. It either hosts PyTorch's own server, or exits so that
 * ours (rendezvous/store) takes its place. Until then, ranks wait in the socket's backlog. */
#pragma once

#include "launcher/process/helper.h"
#include "launcher/ranks/plan.h"
#include "rendezvous/net.h"

enum store_stage {
    STORE_NONE = 0,  /* this node hosts none */
    STORE_PYTHON,    /* store.py runs, on our socket */
    STORE_OWN_PORT,  /* it runs again, and lets torch bind the port */
    STORE_CHOSEN,    /* ours starts once `resolver` has its answer */
    STORE_NATIVE,    /* ours runs */
    STORE_NOT_FOUND, /* the ranks' Python has no torch, which matters only if a rank connects */
    STORE_GONE,
};

struct store {
    enum store_stage stage;
    struct helper helper;
    const struct plan *plan;
    struct strv env;
    const struct port *port;
    struct resolver *resolver; /* of MASTER_ADDR, while it is not known to be this host */
    bool is_restricted;        /* to this host, or to the job's nodes */
    bool clients_wait;         /* see rendezvous/store/server.h */
    char *doubtful;            /* why it last refused what may have been a rank */
    double doubtful_at;
    json_t *absent; /* the ranks that others waited for in their first group, or NULL */
    char *death;    /* how it was killed, if it was */
};

/* `plan` and `port` must outlive the store. */
int store_start(struct store *store, const struct plan *plan, char *const *env,
                const struct port *port, struct error *err);
/* Handles its messages and its exit. That alone never ends the job: running ranks may not need it
 * again. It is not restarted, since it would be empty. */
void store_watch(struct store *store);
/* Whether ranks can use it, now or in a moment. */
bool store_is_hosted(const struct store *store);
/* After a failure: warns of a connection that it has just closed, which may be the cause. */
void store_explain_failure(struct store *store);
/* Takes a zeroed store. */
void store_close(struct store *store);
