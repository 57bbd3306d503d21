/* PyTorch's store for one attempt, in a helper. It outlives every rank, which a store hosted by
 * rank 0 does not, and it is never reused, so it cannot serve a dead rank's address. */
#pragma once

#include "launcher/process/helper.h"
#include "rendezvous/port.h"

struct store {
    struct helper helper;
    const char *python;
    char *const *env;
    struct port *port;
    bool binds; /* it makes its own socket */
    bool gone;
    char *death; /* how it was killed, if it was */
};

/* `python`, `env` and `port` must outlive the store. */
int store_start(struct store *store, const char *python, char *const *env, struct port *port,
                struct error *err);
/* Handles the store's exit. That alone never ends the job: running ranks may not need it again. It
 * is not restarted, since it would be empty. */
void store_watch(struct store *store);
/* Takes a zeroed store. */
void store_close(struct store *store);
