#include "launcher/console/table.h"

#define LEAST_LAST_COLUMN 30

void table_add(struct table *table, const char *format, ...)
{
    FORMAT_ARGUMENTS(raw, format);
    for (char *c = raw; (c = strpbrk(c, "\n\t"));)
        *c = ' ';
    AUTO_FREE char *safe = printable(raw);
    strv_add(&table->cells, safe);
}

/* wcwidth would need a UTF-8 locale, which servers often lack. */
static size_t columns_of(uint32_t c)
{
    if (c >= 0x300 && c <= 0x36f)
        return 0;
    bool wide = (c >= 0x2e80 && c <= 0xd7a3) || (c >= 0xff01 && c <= 0xff60) || c >= 0x1f300;
    return wide ? 2 : 1;
}

/* Gives the bytes of `cell` that fit into `most` columns, and the columns that they take. */
static size_t fit(const char *cell, size_t most, size_t *columns)
{
    size_t at = 0;
    uint32_t character;
    *columns = 0;
    for (size_t length; cell[at] && (length = utf8_decode(cell + at, &character)) &&
                        *columns + columns_of(character) <= most;
         at += length)
        *columns += columns_of(character);
    return at;
}

static void print_last(struct text *text, const char *cell, size_t room)
{
    size_t columns;
    room = room < LEAST_LAST_COLUMN ? LEAST_LAST_COLUMN : room;
    if (cell[fit(cell, room, &columns)])
        text_printf(text, "%.*s...", (int)fit(cell, room - strlen("..."), &columns), cell);
    else
        text_printf(text, "%s", cell);
    while (text->length && text->data[text->length - 1] == ' ')
        text->length--;
    text_printf(text, "\n");
}

void table_print(struct text *text, const struct table *table, size_t width)
{
    AUTO_FREE size_t *widths = xcalloc(table->columns, sizeof *widths);
    size_t columns;
    for (size_t i = 0; i < table->cells.count; i++) {
        fit(table->cells.items[i], SIZE_MAX, &columns);
        if (columns > widths[i % table->columns])
            widths[i % table->columns] = columns;
    }
    for (size_t i = 0, used = 0; i < table->cells.count; i++) {
        const char *cell = table->cells.items[i];
        size_t column = i % table->columns;
        if (column + 1 == table->columns) {
            print_last(text, cell, width > used ? width - used : 0);
            used = 0;
            continue;
        }
        fit(cell, SIZE_MAX, &columns);
        text_printf(text, "%s%*s", cell, (int)(widths[column] + 2 - columns), "");
        used += widths[column] + 2;
    }
}

void table_free(struct table *table)
{
    strv_free(&table->cells);
}
