/* One captured stream of one rank: its bytes go to a file, and its lines to the console. What
 * cannot be written to the file goes to the console too, which is then the only copy. */
#pragma once

#include "launcher/console/line_merge.h"
#include "launcher/console/log_file.h"

#include <stdatomic.h>

/* What the streams of one attempt have in common. */
struct stream_shared {
    struct log_file filtered[2]; /* filtered_stdout.log and filtered_stderr.log */
    struct strv filters[2];
    bool file_failed;
    size_t dropped; /* from the console, but not from the files */
    atomic_bool finishing;
};

struct stream {
    struct stream_shared *shared;
    int pipe; /* -1 once it has ended */
    struct log_file file;
    int console; /* STDOUT_FILENO or STDERR_FILENO */
    bool teed;
    bool raw;      /* it is passed on as it comes, since many ranks write to it */
    bool unstored; /* part of `held` is not in any file */
    char *prefix;
    struct source source;
    struct text held; /* the start of a line */
    double held_since;
    struct text line; /* for the filters */
    struct text tail;
    char *rank_tail; /* in a rank's stderr: the result of capture_tail */
};

/* One read. Returns whether there was any data. */
bool stream_read(struct stream *stream);
/* Shows a held line if it has waited long enough. Returns when to call again. */
double stream_release(struct stream *stream, double now);
/* Shows what is held, and closes the descriptors. */
void stream_end(struct stream *stream);
void stream_free(struct stream *stream);
