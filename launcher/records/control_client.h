/* The caller's end of launcher/job/control_server.h, for commands, which may block. */
#pragma once

#include "base/channel.h"
#include "launcher/records/folder.h"

struct call {
    struct channel channel;
    struct proc front; /* the last of the launcher's processes to end; pid 0 if out of sight */
};

/* The job that `typed` names, as record_find gives it. A whole id also finds a live job that could
 * keep no record. */
int control_find(struct record *record, char *const *env, struct records *all, const char *typed,
                 struct error *err);
/* Asks the job of a live record, and gives its answer: {} if it has ended meanwhile, or NULL.
 * The caller closes call->channel in every case. */
json_t *control_call(struct call *call, const struct record *record, const char *question,
                     struct error *err);
/* Whether the job ended within `seconds`. */
bool control_await_end(struct call *call, double seconds);
