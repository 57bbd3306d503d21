/* The table of jobs in `gpulaunch ps`, with one line for each. */
#pragma once

#include "launcher/records/folder.h"

void ps_jobs_print(struct text *text, const struct records *jobs, size_t width);
