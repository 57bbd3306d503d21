/* Whole files, paths and folders. Failures leave their cause in errno. */
#pragma once

#include "base/text.h"

/* Adds its bytes, up to the end or until `content` has more than `limit`. */
int file_read_into(struct text *content, const char *path, size_t limit);
/* The whole file as a string, or NULL. One of over 64 MiB fails with EFBIG. */
char *file_read(const char *path_format, ...) PRINTF_LIKE(1, 2);
/* At most its first `length` bytes, or NULL. */
char *file_read_start(const char *path, size_t length);
/* The number after `label` in a file of /proc or /sys, or -1. */
long long file_number(const char *folder, const char *name, const char *label);
/* A symbolic link's target, or NULL. */
char *file_link(const char *path_format, ...) PRINTF_LIKE(1, 2);
/* The names in a folder; none if it cannot be read. */
struct strv file_list(const char *path_format, ...) PRINTF_LIKE(1, 2);
/* The paths below `folder` that match a shell pattern, sorted. The folder is taken literally. */
struct strv file_glob(const char *folder, const char *pattern);
/* Whether `fd` is open on this file. */
bool file_is_open_as(const struct stat *file, int fd);

/* Waits as long as it takes, even on a descriptor that someone made non-blocking. */
int file_write_all(int fd, const char *bytes, size_t length);
/* `flags` are added to those of open. */
int file_write(const char *path, int flags, const char *content);
/* Writes a new file beside `path`, and renames it. Readers see the old content or the new. */
int file_write_and_rename(const char *path, const char *content, mode_t mode, bool sync);
/* The same, but follows symbolic links. A device or a pipe is written in place. */
int file_replace(const char *path, const char *content);
/* Copies from `offset` to the present end of the file, and moves `offset` there. It stops at that
 * end because the writer may be faster than `to`. Fails only if `to` does. */
int file_copy_new(int from, off_t *offset, int to);
/* As mkdir -p. */
int file_make_folders(const char *path);
/* The same, but only this user may enter `private_folder`, which is one of them, or NULL. */
int file_make_folders_with(const char *path, const char *private_folder);
/* Makes `path`, and in it a folder for each rank, from 0 to `count` - 1. */
int file_make_numbered_folders(const char *path, int count);

char *path_folder(const char *path);
const char *path_name(const char *path);
/* Where a chain of symbolic links ends, whether or not there is a file. */
char *path_behind_links(const char *path);
/* Returns 0 for a regular file that this user may execute. */
int path_check_program(const char *path);
/* Finds a program as execvp does; `search` is PATH's value or NULL. */
char *path_find_program(const char *name, const char *search);
