/* The supervisor uses files only through these functions. A hung file system then blocks one
 * thread, while ranks, signals and other nodes are still served. */
#pragma once

#include "base/task.h"

/* Serves the loop until the task is done. Gives up after `seconds`, and much sooner once the
 * launcher is told to stop. */
bool file_task_await(struct task *task, double seconds);
/* Runs `work` on a copy of the NULL-terminated `args`, and gives its text. On NULL, errno is that
 * of the work, or ETIMEDOUT. */
char *file_task_run(char *(*work)(char *const *args), const char *const *args);
/* As file_read. */
char *file_task_read(const char *path);
