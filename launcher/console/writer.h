/* Standard output and error, behind bounded queues and writer threads, so that a blocked terminal
 * stalls nothing. O_NONBLOCK is no option: it would reach the user's shell as well. */
#pragma once

#include "launcher/console/line_merge.h"
#include "launcher/console/log_file.h"

enum write_mode {
    WRITE_OWN_LINE,      /* never waits, and has room in reserve */
    WRITE_COPY,          /* of what a file has; left out while the reader is behind */
    WRITE_ONLY_COPY,     /* waits for room, for a moment */
    WRITE_ONLY_COPY_NOW, /* is taken whether or not there is room */
};

struct backlog {
    size_t bytes;
    size_t only_copy;
    double still_for; /* seconds */
};

/* Under --detach, before writer_inspect: both streams go to this file, and then to each spare path
 * in turn as the last one fails. It takes both over. */
void writer_use_log(struct log_file log, struct strv spare_paths);
bool writer_has_log(void);
/* Finds out what the streams lead to, which may block. */
void writer_inspect(void);
bool writer_is_file(int fd);
/* The files that they have gone to. */
struct strv writer_files(void);
/* Until this is called, writes go directly. */
void writer_start(void);
/* Says that ranks now write to `fd` by themselves, and may leave a line unfinished; or, with -1,
 * that they have ended. */
void writer_share(int fd);

/* For any thread. Returns false if the bytes were not taken. */
bool writer_write(int fd, struct source *source, const char *bytes, size_t length,
                  enum write_mode mode);
/* Our own lines, as launcher/console/messages.h describes them. `label` begins the first. */
void writer_print(const char *label, const char *text);
/* Blocks for at most `seconds`. Returns whether all was written. */
bool writer_flush(double seconds);
/* Has the log of --detach made again, if it has been removed, before writer_flush succeeds. */
void writer_check_log(void);
struct backlog writer_backlog(void);
/* Drops the ranks' output that is queued. */
void writer_discard(void);

/* Notes that some of the ranks' output is in no file and on no console. That stops no rank, but the
 * job is then no success. For any thread; the first call warns. */
void output_note_loss(const char *format, ...) PRINTF_LIKE(1, 2);
/* The first call's text, or NULL. */
const char *output_loss(void);
