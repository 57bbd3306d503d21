/* The part of `gpulaunch show` on each rank and GPU. `usage` is that field of --json. */
#pragma once

#include "base/json.h"
#include "base/text.h"

/* The table's lines, with its head, if it had room for all. */
size_t show_usage_lines(const json_t *usage);
/* With too few `lines`, the rows that matter most are shown. */
void show_usage_table(struct text *screen, const json_t *usage, size_t width, size_t lines);
/* A sentence on host memory that grows towards its limit, or NULL. */
char *show_usage_forecast(const json_t *usage, bool is_live);
