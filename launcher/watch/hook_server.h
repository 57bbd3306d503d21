/* The launcher's end of the Python hook: the socket on which the ranks report. It decides which
 * rank each process speaks for. The hook only reports, and every decision stays in C.
 *
 * A connection begins with {"hello": ROLE, "number"}. The role is "first" for the first Python of a
 * rank's command, "worker" for a DataLoader's, and "child" for any other; "number" is the rank that
 * another launcher gave it, or -1. After a crash, faulthandler writes its text there too. */
#pragma once

#include "launcher/watch/performance.h"

/* Its owner sets the first three members. It must stay in place while it is open. */
struct hook {
    struct ranks *ranks;
    int world_size;
    struct performance *performance; /* NULL until the ranks run their script */
    struct label address;
    struct conn_server server;
    bool frozen; /* what ranks send after we stop them says nothing about the cause */
};

int hook_open(struct hook *hook);
/* Reads all that the ranks have sent so far. */
void hook_drain(struct hook *hook);
/* Each rank that answers becomes `answered`. */
void hook_ask_stacks(struct hook *hook);
/* It asks a rank only once. Reading the flight recorder can crash a rank, so this is for a job that
 * is about to be ended, by us or by torch. */
void hook_ask_recorder(struct hook *hook, struct rank *rank);
bool hook_is_connected(const struct hook *hook, pid_t pid);
/* Whether the process is a worker of a DataLoader. */
bool hook_is_worker(const struct hook *hook, pid_t pid);
/* A DataLoader worker of this rank that has not answered, or 0. */
pid_t hook_silent_worker(const struct hook *hook, const struct rank *rank);
