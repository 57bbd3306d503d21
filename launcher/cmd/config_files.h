/* Looks up the files that the command line names. This comes before the launcher's processes
 * start, so Ctrl-C ends it by itself if a file system stalls, and a slip touches nothing. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

struct config;

struct config_files {
    char *program;              /* what the ranks execute */
    char *python;               /* whose NCCL is checked, or NULL */
    char *why_no_python;        /* if one was looked for */
    struct result_file *result; /* of --report or --junit, or NULL */
};

int config_find_files(struct config *config, bool launches, struct error *err);
