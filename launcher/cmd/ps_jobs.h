/* The table of jobs in `gpulaunch ps`, with one line for each. */
#pragma once

#include "launcher/cmd/ps_queue.h"
#include "launcher/records/folder.h"

void ps_jobs_print(struct text *text, const struct records *jobs, const struct ps_queue *queue,
                   size_t width);
