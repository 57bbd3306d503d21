/* What each host's agent is told to start: the same folder, interpreter, options and arguments, and
 * the variables that belong to the job. */
#pragma once

#include "launcher/config/config.h"

extern struct request {
    const struct config *config;
    const char *job_id; /* NULL under `check` */
    const char *python; /* NULL if each host finds its own */
    json_t *of_a_login; /* the "variables" in the hello of another machine, or NULL */
    bool is_node;       /* this machine is among the hosts */
} request;

/* The frames that start this node, which may be this machine. */
struct text request_write(size_t node, bool is_here);
/* Says which of this shell's variables the other hosts do not get. */
void request_say_kept_back(void);
