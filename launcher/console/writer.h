/* Standard output and error, behind bounded queues and writer threads, so that a blocked terminal
 * stalls nothing. O_NONBLOCK is no option: it would reach the user's shell as well. */
#pragma once

#include "base/strv.h"
#include "launcher/console/line_merge.h"
#include "launcher/console/log_file.h"

enum outlet_manner {
    OUTLET_OWN_LINE,      /* never waits, and has room in reserve */
    OUTLET_COPY,          /* of what a file has; left out while the reader is behind */
    OUTLET_ONLY_COPY,     /* waits for room, for a moment */
    OUTLET_ONLY_COPY_NOW, /* is taken whether or not there is room */
};

struct backlog {
    size_t bytes;
    size_t only_copy;
    double still_for; /* seconds */
};

/* Under --detach, before outlet_inspect: both streams go to this file, and then to each spare path
 * in turn as the last one fails. It takes both over. */
void outlet_use_log(struct log_file log, struct strv spare_paths);
bool outlet_has_log(void);
/* Finds out what the streams lead to, which may block. */
void outlet_inspect(void);
bool outlet_is_file(int fd);
/* The files that they have gone to. */
struct strv outlet_files(void);
/* Until this is called, writes go directly. */
void outlet_start(void);
/* Says that ranks now write to `fd` by themselves, and may leave a line unfinished; or, with -1,
 * that they have ended. */
void outlet_share(int fd);

/* For any thread. Returns false if the bytes were not taken. */
bool outlet_write(int fd, struct source *source, const char *bytes, size_t length,
                  enum outlet_manner manner);
/* Blocks for at most `seconds`. Returns whether all was written. */
bool outlet_flush(double seconds);
/* Has the log of --detach made again, if it has been removed, before outlet_flush succeeds. */
void outlet_check_log(void);
struct backlog outlet_backlog(void);
/* Drops the ranks' output that is queued. */
void outlet_discard(void);
