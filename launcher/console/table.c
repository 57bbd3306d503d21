#include "launcher/console/table.h"

#include <sys/ioctl.h>

#define LEAST_LAST_COLUMN 10
#define CUT "..."

size_t terminal_columns(char *const *env, size_t otherwise)
{
    struct winsize window = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
    const char *variable = env_get(env, "COLUMNS");
    long columns = window.ws_col || !variable ? window.ws_col : strtol(variable, NULL, 10);
    return columns > 0 && columns <= USHRT_MAX ? (size_t)columns : otherwise;
}

char *line_make(const char *raw)
{
    char *line = printable(raw);
    for (char *c = line; (c = strpbrk(c, "\n\t"));)
        *c = ' ';
    return line;
}

/* wcwidth would need a UTF-8 locale, which servers often lack. */
static size_t columns_of(uint32_t c)
{
    if (c >= 0x300 && c <= 0x36f)
        return 0;
    bool wide = (c >= 0x2e80 && c <= 0xd7a3) || (c >= 0xff01 && c <= 0xff60) || c >= 0x1f300;
    return wide ? 2 : 1;
}

/* Gives the bytes of `line` that fit into `most` columns, and the columns that they take. */
static size_t fit(const char *line, size_t most, size_t *columns)
{
    size_t at = 0;
    uint32_t character;
    *columns = 0;
    for (size_t length; line[at] && (length = utf8_decode(line + at, &character)) &&
                        *columns + columns_of(character) <= most;
         at += length)
        *columns += columns_of(character);
    return at;
}

size_t line_columns(const char *line)
{
    size_t columns;
    fit(line, SIZE_MAX, &columns);
    return columns;
}

size_t line_fit(const char *line, size_t most)
{
    size_t columns;
    return fit(line, most, &columns);
}

char *line_cut(const char *line, size_t most, bool keep_start)
{
    size_t columns = line_columns(line);
    size_t kept = most > strlen(CUT) ? most - strlen(CUT) : 0;
    if (columns <= most)
        return xstrdup(line);
    if (keep_start)
        return xformat("%.*s" CUT, (int)line_fit(line, kept), line);
    const char *end = line + line_fit(line, columns - kept);
    return xformat(CUT "%s", line_columns(end) > kept ? end + line_fit(end, 2) : end);
}

void table_add(struct table *table, const char *format, ...)
{
    FORMAT_ARGUMENTS(raw, format);
    AUTO_FREE char *line = line_make(raw);
    strv_add(&table->cells, line);
}

void table_clear_column(struct table *table, size_t column)
{
    for (size_t i = column; i < table->cells.count; i += table->columns)
        *table->cells.items[i] = '\0';
}

/* With the spaces after it. A column that is empty in all rows takes no room. */
static size_t column_width(const struct table *table, size_t column)
{
    size_t widest = 0;
    for (size_t i = column; i < table->cells.count; i += table->columns)
        if (line_columns(table->cells.items[i]) > widest)
            widest = line_columns(table->cells.items[i]);
    return widest ? widest + 2 : 0;
}

size_t table_room(const struct table *table, size_t width)
{
    size_t used = 0;
    for (size_t column = 0; column + 1 < table->columns; column++)
        used += column_width(table, column);
    return width > used + LEAST_LAST_COLUMN ? width - used : LEAST_LAST_COLUMN;
}

void table_print(struct text *text, const struct table *table, size_t width)
{
    AUTO_FREE size_t *widths = xcalloc(table->columns, sizeof *widths);
    size_t room = table_room(table, width);
    for (size_t column = 0; column + 1 < table->columns; column++)
        widths[column] = column_width(table, column);
    for (size_t i = 0; i < table->cells.count; i++) {
        const char *cell = table->cells.items[i];
        size_t column = i % table->columns;
        if (column + 1 < table->columns) {
            text_printf(text, "%s%*s", cell, (int)(widths[column] - line_columns(cell)), "");
            continue;
        }
        AUTO_FREE char *last = line_cut(cell, room, true);
        text_printf(text, "%s", last);
        while (text->length && text->data[text->length - 1] == ' ')
            text->length--;
        text_printf(text, "\n");
    }
}

void table_free(struct table *table)
{
    strv_free(&table->cells);
}
