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
void table_clear_column(struct table *table, size_t column);
/* What is left of `width` for the last column, which is never nothing. */
size_t table_room(const struct table *table, size_t width);
/* The last column is cut to that. A column that is empty in all rows is left out. */
void table_print(struct text *text, const struct table *table, size_t width);
void table_free(struct table *table);

/* Of standard output's terminal; else COLUMNS, or else `otherwise`. */
size_t terminal_columns(char *const *env, size_t otherwise);
/* Any bytes as one safe line. The next three take such a line. */
char *line_make(const char *raw);
size_t line_columns(const char *line);
/* The number of its first bytes that fit into `most` columns. */
size_t line_fit(const char *line, size_t most);
/* A copy that fits, with "..." for what is cut from its end, or else from its start. */
char *line_cut(const char *line, size_t most, bool keep_start);
