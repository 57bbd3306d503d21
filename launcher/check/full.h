/* `gpulaunch check`: reads the node through helpers, makes the findings, and reports them. */
#pragma once

#include "launcher/config/config.h"
#include "launcher/records/result_file.h"

struct full_check_input {
    const struct config *config;
    char *python;        /* whose NCCL is tested, or NULL */
    char *why_no_python; /* if one was looked for */
    struct result_file *junit;
    server_reducer *reduce;
};

/* Runs in the supervisor, and gives the exit code. */
int full_check_run(void *input, struct error *err);
