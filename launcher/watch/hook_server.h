/* The launcher's end of the Python hook: the socket on which the ranks report. */
#pragma once

#include "base/text.h"
#include "health/ranks/rank_state.h"
#include "launcher/process/loop.h"

struct hook_connection;

struct hook {
    struct label address;
    struct listener listener;
    struct fd_watch *watch; /* NULL if the hook is off */
    struct hook_connection **connections;
    size_t connection_count;
    struct rank_state *states;
    size_t count;
    bool frozen; /* what ranks send after we stop them says nothing about the cause */
};

/* On any failure the hook stays off. `hook` must stay in place until hook_close. */
void hook_open(struct hook *hook, bool wanted, struct rank_state *states, size_t count);
/* Reads all that the ranks have sent so far. */
void hook_drain(struct hook *hook);
/* Each rank that answers becomes `answered`. */
void hook_ask_stacks(struct hook *hook);
/* Takes a zeroed hook. */
void hook_close(struct hook *hook);
