/* What each host's agent is told to start: the same folder, interpreter, options and arguments, and
 * the variables that belong to the job. */
#pragma once

#include "launcher/config/config.h"

struct request {
    const struct config *config;
    const char *job_id;
    const char *python; /* NULL if each host finds its own */
    struct label secret;
};

/* Adds the frames that start this node. `other_variables` is NULL for another machine. For this
 * machine it is the "variables" of another host's hello, or an empty object if there is none. */
void request_write(struct text *out, const struct request *request, size_t node,
                   const json_t *other_variables);
/* Says which of this shell's variables the other hosts do not get. */
void request_say_kept_back(const struct config *config, bool is_node,
                           const json_t *other_variables);
