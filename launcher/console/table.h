/* Text in columns, for a terminal. Any bytes may go in: each cell comes out as one safe line. */
#pragma once

#include "base/strv.h"
#include "base/text.h"

#define AUTO_TABLE __attribute__((cleanup(table_free)))

struct table {
    size_t columns;
    struct strv cells; /* row by row */
};

void table_add(struct table *table, const char *format, ...) PRINTF_LIKE(2, 3);
/* The last column is cut to what is left of `width`, but never to nothing. */
void table_print(struct text *text, const struct table *table, size_t width);
void table_free(struct table *table);
