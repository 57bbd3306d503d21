/* The queue and the jobs in `gpulaunch ps`. */
#pragma once

#include "launcher/console/table.h"
#include "launcher/queue/queue.h"
#include "launcher/records/folder.h"

/* The waiters in the queue's order, as --json lists them. */
json_t *ps_queue_make(const struct snapshot *snapshot, const struct inventory *inventory);
/* From 1; 0 for a job that is not in it. */
size_t ps_queue_place(const json_t *queue, const char *job);
/* The jobs that run come first, then the queued ones, and those that ended. With `records`, the
 * queued ones are followed by a new record for each waiter that has none, such as another user's.
 */
struct selection ps_jobs_order(const struct selection *jobs, const json_t *queue,
                               struct records *records);
/* Adds the table of jobs, with one line for each of the first that fit. */
void ps_jobs_print(struct text *text, struct selection jobs, const json_t *queue,
                   struct screen room);
