/* The supervisor touches files only through these, so that a file system that stalls holds up one
 * thread, while ranks, signals and other nodes are served. */
#pragma once

#include "base/task.h"

#include <stdbool.h>

/* Serves the loop until the task is done. Gives up after `seconds`, and much sooner once the
 * launcher is told to stop. */
bool file_task_await(struct task *task, double seconds);
/* Runs `work` on a copy of `args`, which end in NULL, and gives its text. NULL comes with the
 * work's errno, or with ETIMEDOUT. */
char *file_task_run(char *(*work)(char *const *args), const char *const *args);
/* As file_read. */
char *file_task_read(const char *path);
