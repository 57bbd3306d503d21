/* Where output goes: our own messages, the console, and log files.
 *
 * Standard output and error are written through bounded queues, each by a thread, so a blocked
 * terminal blocks nothing else. O_NONBLOCK cannot be used: it would affect the user's shell too. */
#pragma once

#include "base/text.h"
#include "launcher/console/line_merge.h"
#include "launcher/console/terminal.h"

enum verbosity { VERBOSITY_QUIET = 0, VERBOSITY_NORMAL = 1, VERBOSITY_VERBOSE = 2 };

extern enum verbosity messages_verbosity;

/* Our own messages go to standard error. Each line starts with "gpulaunch: ", control characters
 * are escaped, and secrets are hidden. Any thread may call these. */
void say(const char *format, ...) PRINTF_LIKE(1, 2); /* not with --quiet */
void say_always(const char *format, ...) PRINTF_LIKE(1, 2);
void say_warning(const char *format, ...) PRINTF_LIKE(1, 2);
void say_verbose(const char *format, ...) PRINTF_LIKE(1, 2);
/* Verdicts. On a terminal their first line is bold, and the prefix of each line is coloured. */
void say_success(const char *format, ...) PRINTF_LIKE(1, 2); /* not with --quiet */
void say_failure(const char *format, ...) PRINTF_LIKE(1, 2);
/* All of the above go through this. STYLE_WARNING adds the label "warning: ". */
void say_as(enum verbosity least, enum style style, const char *text);
/* If set, it gets each message in place of standard error. */
extern void (*messages_sink)(enum style style, const char *text);
/* Names the step that is in progress, until the next call or any other output. If that
 * lasts for a few seconds, a terminal shows it on one line, with the time. Only for the main
 * thread. Outside the supervisor, call it again about once a second. */
void say_progress(const char *format, ...) PRINTF_LIKE(1, 2);
/* Warns once in this process for each `format`. Only for the main thread. */
void say_warning_once(const char *format, ...) PRINTF_LIKE(1, 2);

/* A file that output is appended to. If it is removed or renamed, later output goes to a new file
 * at the same path. Every call may block. */
struct log_file {
    char *path;                 /* NULL for no file */
    const char *private_folder; /* the one above it that only this user may enter, or NULL */
    bool is_console;            /* the file of --detach: only this user may read it */
    int fd;                     /* -1 unless it is open */
    struct stat opened;         /* zero until it has been open */
};

#define LOG_FILE_CHECK_EVERY 1 /* seconds; a removed file keeps its space until it is closed */

/* Opens the file at its path, unless that is the one that is open. */
void log_file_check(struct log_file *file);
/* Returns how much was written. If that is not all, errno says why. */
size_t log_file_write(struct log_file *file, const char *bytes, size_t length);
/* Fails if written data may be lost: NFS may report a full disk only now. */
int log_file_close(struct log_file *file);

enum write_mode {
    WRITE_OWN_LINE = 0,  /* our own message: never waits, and has extra queue space */
    WRITE_COPY,          /* also in a log file, so dropped while the reader is slow */
    WRITE_ONLY_COPY,     /* in no log file: waits briefly for queue space */
    WRITE_ONLY_COPY_NOW, /* the same, but queued even if the queue is full */
};

struct backlog {
    size_t only_copy;   /* the queued bytes that are in no log file */
    double stalled_for; /* seconds since the last successful write */
};

/* For --detach: creates a file at the first of `paths` that is unused and has space, or returns
 * NULL. `private_folder` holds the first path, or is NULL. Takes ownership of both. */
const struct log_file *writer_create_log(struct strv paths, const char *private_folder);
/* Sends both streams to that file, and to a new one whenever a write fails. Call it before
 * writer_inspect. */
void writer_use_log(void);
bool writer_has_log(void);
/* Starts to check whether that file has been removed: seldom if `idle`, so that a job in the queue
 * costs nothing. */
void writer_set_idle(bool idle);

/* Finds out what the streams lead to, which may block. */
void writer_inspect(void);
bool writer_is_file(int fd);
/* The files that the streams have been written to. */
struct strv writer_files(void);
/* Says that ranks now write to `fd` by themselves, and may leave a line unfinished; or, with -1,
 * that they have ended. */
void writer_share(int fd);
/* For any thread. Returns false if the bytes were not taken. Outside the supervisor, it writes them
 * before it returns. */
bool writer_write(int fd, struct source *source, const char *bytes, size_t length,
                  enum write_mode mode);
/* Blocks for at most `seconds`, and returns whether all was written. If not, the loop is woken
 * when more has been written. */
bool writer_flush(double seconds);
struct backlog writer_backlog(void);
/* Drops the ranks' output that is queued. */
void writer_discard(void);

/* Records that some output reached neither a file nor the console. Nothing is stopped, but the exit
 * code will not be 0. For any thread; the first call warns. */
void output_note_loss(const char *format, ...) PRINTF_LIKE(1, 2);
/* The first call's text, or NULL. */
const char *output_loss(void);
/* Prints a command's result on standard output, and blocks until it is written. */
int output_print(const char *text);
/* Call first. This process, and those that it forks, then exit 125 in place of 0 if output was
 * lost: that of stdio or output_print, or as output_note_loss was told. It also opens /dev/null for
 * each standard stream that is closed. */
void output_check_at_exit(void);
/* For a launch, whose ranks must be able to write also if standard output was closed. */
void output_discard_if_closed(void);
