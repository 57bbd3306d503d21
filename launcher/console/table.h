/* Fits text to a terminal: lines, tables, and lists of rows that look alike. Any bytes may go in;
 * each cell comes out as one line that is safe to print. */
#pragma once

#include "base/json.h"
#include "launcher/console/terminal.h"

#define AUTO_TABLE __attribute__((cleanup(table_free)))

struct table {
    size_t columns;
    struct strv cells; /* row by row; the first has the titles */
};

/* The titles are separated by '|'. */
struct table table_with_titles(const char *titles);

/* Adds "-" unless `is_known`. */
void table_add_if(struct table *table, bool is_known, const char *format, ...) PRINTF_LIKE(3, 4);
#define table_add(table, ...) table_add_if(table, true, __VA_ARGS__)
void table_add_same(struct table *table, int count, const char *cell);
/* What is left of `width` for the last column, which is never nothing. */
size_t table_room(const struct table *table, size_t width);
/* The last column is cut to that. A column that has only "" and "-" is left out. */
void table_print(struct text *text, const struct table *table, size_t width);
void table_free(struct table *table);

/* Any bytes as one safe line. The next takes such a line. */
char *line_make(const char *raw);
size_t line_columns(const char *line);
/* A safe line that fits, with "..." for what is cut from its end, or else from its start. */
char *line_cut(const char *raw, size_t most, bool keep_start);
/* Breaks a text at spaces into at most `most` lines, and cuts the last. The first begins with
 * `label`, and the others are indented as far. */
void lines_add(struct text *text, const char *label, size_t width, size_t most, const char *format,
               ...) PRINTF_LIKE(5, 6);
size_t lines_count(const struct text *text);

#define AUTO_DIFFERENCES __attribute__((cleanup(differences_free)))

/* Shortens the rows of a list and keeps what tells them apart, as for the commands of a sweep. */
struct differences {
    struct strv *rows; /* the words of each, quoted and safe to print */
    size_t count;
    json_t *counts; /* by the script's name, how many rows have each word and each piece of one */
};

void differences_add_command(struct differences *differences, const struct strv *command);
/* That row in at most `columns`, with "..." for what is left out. Call it once all are added. */
char *differences_fit(const struct differences *differences, size_t row, size_t columns);
void differences_free(struct differences *differences);
