/* What the user asked for on a shared server: which GPUs to wait for, and how to keep the job. */
#pragma once

#include "launcher/config/option_values.h"

#include <stdint.h>

struct sharing_config {
    int auto_count;   /* the N of --gpus auto:N; 0 for a list */
    double wait;      /* -1 for off; may be INFINITY */
    int64_t min_free; /* 0 for idle GPUs only */
    bool detach;
    const char *name;
    double time_limit; /* 0 for none */
    /* For ps, logs and clean. */
    bool all;
    bool follow;
    bool yes;
};

struct config;
void config_read_sharing(struct config *config, struct reader *reader);
