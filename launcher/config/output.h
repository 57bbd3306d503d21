/* Where each rank's standard streams go. */
#pragma once

#include "launcher/config/option_values.h"

#define MAX_LOCAL_RANKS 4096

/* Bits, numbered as the streams' descriptors are. */
enum { STREAM_OUT = 1, STREAM_ERR = 2 };

struct output_config {
    const char *log_dir;
    /* Streams, by local rank. */
    unsigned char redirects[MAX_LOCAL_RANKS];
    unsigned char tee[MAX_LOCAL_RANKS];
    bool hidden[MAX_LOCAL_RANKS];
    const char *prefix;
    struct strv duplicates[2]; /* for stdout and stderr */
    int stdin_rank;            /* -1 for all */
};

void config_read_output(struct output_config *output, struct reader *reader);
void config_free_output(struct output_config *output);
