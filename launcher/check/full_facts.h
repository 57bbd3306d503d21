/* Reads the node for `gpulaunch check`. What does not depend on another answer runs beside it. */
#pragma once

#include "health/checks/checks.h"
#include "launcher/gpus/allocation.h"

struct full_check_facts {
    struct facts facts; /* which point into the rest */
    const char *python;
    struct inventory inventory;
    struct allocation allocation;
    struct gpu_set gpus;
    struct strv env; /* as a job on these GPUs would have it */
    struct strv interfaces;
    struct nccl_settings settings;
    json_t *answers;
};

/* Puts the time of each reading into the first finding that it gives. `node` must stay in place. */
int full_check_facts_read(struct full_check_facts *node, const struct config *config,
                          struct findings *findings, struct error *err);
/* Also takes one that is zeroed or half read. */
void full_check_facts_free(struct full_check_facts *node);
