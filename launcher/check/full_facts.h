/* Reads the node for `gpulaunch check`. Independent helpers run in parallel. */
#pragma once

#include "health/checks/checks.h"
#include "launcher/check/local_check.h"
#include "launcher/gpus/allocation.h"
#include "launcher/records/result_file.h"

struct full_check_facts {
    struct facts facts; /* which point into the rest */
    struct local_check local;
    struct inventory inventory;
    struct allocation allocation;
    struct gpu_set gpus;
    struct strv interfaces;
    struct nccl_settings settings;
    json_t *answers; /* owns the strings of `facts` */
};

/* `node` must stay in place, and have its `local`. Puts the time of each reading into the first
 * finding that it gives. Begins `junit` once the command line is known to be good. */
int full_check_facts_read(struct full_check_facts *node, struct findings *findings,
                          struct result_file *junit, struct error *err);
/* Also accepts one that was only partly read. */
void full_check_facts_free(struct full_check_facts *node);
