/* A log file that is created again if it or its folder is removed. Every call may block. */
#pragma once

#include "base/strv.h"

struct log_file {
    char *path;           /* NULL for no file */
    char *private_folder; /* the one above it that only this user may enter, or NULL */
    bool private;         /* only this user may read it, and it must be new */
    int fd;               /* -1 until it is open */
    double checked_at;
};

#define LOG_FILE_NONE ((struct log_file){.fd = -1})
#define LOG_FILE_CHECK_EVERY 1

/* Opens it. A removed file is created again with its content; a renamed one starts empty. */
int log_file_open(struct log_file *file);
/* The same, unless that was done a moment ago. */
void log_file_check(struct log_file *file);
/* Gives how much was written. If that is not all, errno says why. */
size_t log_file_write(struct log_file *file, const char *bytes, size_t length);
/* Continues in a new private file, at the first of `paths` that is unused and has space. */
int log_file_move(struct log_file *file, const struct strv *paths);
/* Tests that a block can be written to this new file. It is left empty, or removed on failure. */
bool log_file_try(struct log_file *file);
/* Fails if written data may be lost. */
int log_file_close(struct log_file *file);
void log_file_free(struct log_file *file);
/* As mkdir -p. `private_folder` is one of its parts, or NULL. */
int log_make_folder(const char *folder, const char *private_folder);
