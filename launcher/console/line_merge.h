/* Merges several sources' output into one stream, so that no line mixes two sources. No I/O. */
#pragma once

#include "base/text.h"

struct source {
    const char *prefix; /* put at the start of each line, and again after a carriage return */
    bool mid_line;
};

struct line_merge {
    const struct source *open; /* whose line is unfinished */
    bool at_line_start;        /* nothing has followed its last carriage return */
    bool is_bar;
};

void line_merge_add(struct line_merge *line_merge, struct text *out, struct source *source,
                    const char *bytes, size_t length);
