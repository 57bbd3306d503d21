#include "launcher/console/table.h"

#include "base/file.h"

#define LEAST_LAST_COLUMN 10
#define NEIGHBOURS 20  /* rows above and below, from which a row is told apart */
#define MOST_WORDS 200 /* of a command that are compared */
#define CUT "..."
#define ALL_ROWS "\n" /* the key for the number of rows; no word contains a newline */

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

size_t line_columns(const char *line)
{
    size_t columns = 0;
    uint32_t character;
    for (size_t length; *line && (length = utf8_decode(line, &character)); line += length)
        columns += columns_of(character);
    return columns;
}

size_t line_fit(const char *line, size_t most)
{
    size_t at = 0;
    uint32_t character;
    for (size_t length; line[at] && (length = utf8_decode(line + at, &character)); at += length) {
        if (columns_of(character) > most)
            break;
        most -= columns_of(character);
    }
    return at;
}

char *line_cut(const char *line, size_t most, bool keep_start)
{
    size_t columns = line_columns(line);
    if (columns <= most)
        return xstrdup(line);
    size_t kept = most - MIN(most, strlen(CUT));
    if (keep_start)
        return xformat("%.*s" CUT, (int)line_fit(line, kept), line);
    const char *end = line + line_fit(line, columns - kept);
    if (line_columns(end) > kept) /* the cut fell inside a wide character */
        end += line_fit(end, 2);
    return xformat(CUT "%s", end);
}

void table_add(struct table *table, const char *format, ...)
{
    FORMAT_ARGUMENTS(raw, format);
    strv_take(&table->cells, line_make(raw));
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
        widest = MAX(widest, line_columns(table->cells.items[i]));
    return widest ? widest + 2 : 0;
}

size_t table_room(const struct table *table, size_t width)
{
    size_t used = 0;
    for (size_t column = 0; column + 1 < table->columns; column++)
        used += column_width(table, column);
    return MAX(width, used + LEAST_LAST_COLUMN) - used;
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

static const char *name_of(const struct differences *differences, const struct strv *words)
{
    return differences->has_commands ? path_name(words->items[0]) : words->items[0];
}

static void add_row(struct differences *differences, struct strv words)
{
    if (!words.count)
        strv_add(&words, "");
    *APPEND(differences->rows, differences->count) = words;
    if (!differences->counts)
        differences->counts = json_object();
    const char *name = name_of(differences, &words);
    if (!json_object_get(differences->counts, name))
        json_object_set_new(differences->counts, name, json_object());
    json_t *counts = json_object_get(differences->counts, name);
    /* Each new count comes from the old ones, so a word that is repeated counts once. */
    json_t *raised = json_pack("{sf}", ALL_ROWS, field_number(counts, ALL_ROWS) + 1);
    FOR_EACH (word, words)
        json_object_set_new(raised, *word, json_real(field_number(counts, *word) + 1));
    fields_add(counts, raised);
}

/* An option and its value are one word here: "--lr 0.1" differs, and not "0.1". */
void differences_add_command(struct differences *differences, const struct strv *command)
{
    struct strv words = {0};
    differences->has_commands = true;
    for (size_t i = 0; i < command->count && words.count < MOST_WORDS; i++) {
        const char *word = command->items[i];
        AUTO_TEXT struct text text = {0};
        text_add_quoted(&text, word);
        const char *next = command->items[i + 1];
        bool may_take_value = *word == '-' && !strchr(word, '=');
        if (may_take_value && next && *next != '-') {
            text_printf(&text, " ");
            text_add_quoted(&text, command->items[++i]);
        }
        strv_take(&words, line_make(text.data));
    }
    add_row(differences, words);
}

void differences_add_text(struct differences *differences, const char *text)
{
    AUTO_FREE char *line = line_make(text);
    add_row(differences, strv_copy((char *[]){line, NULL}));
}

/* Each form is shorter than the one before. */
enum form { WHOLE, SCRIPT_AND_DIFFERING, DIFFERING };

/* Whether some other row of the same script lacks that word. */
static bool differs(const json_t *counts, const char *word)
{
    return field_number(counts, word) < field_number(counts, ALL_ROWS);
}

static char *make_form(const struct differences *differences, size_t row, enum form form)
{
    char *const *words = differences->rows[row].items;
    const char *name = name_of(differences, &differences->rows[row]);
    const json_t *counts = json_object_get(differences->counts, name);
    bool any_differs = false;
    for (size_t i = 1; words[i]; i++)
        any_differs |= differs(counts, words[i]);
    struct text text = {0};
    if (form == WHOLE || differs(counts, words[0]))
        text_printf(&text, "%s", words[0]);
    else if (form != DIFFERING || !any_differs || json_object_size(differences->counts) > 1)
        text_printf(&text, "%s", name);
    for (size_t i = 1; words[i]; i++) {
        if (form == WHOLE || !any_differs || differs(counts, words[i]))
            text_item(&text, " ", "%s", words[i]);
        else if (form != DIFFERING && (i == 1 || differs(counts, words[i - 1])))
            text_item(&text, " ", CUT);
    }
    return text_take(&text);
}

/* The places at which a neighbour begins to differ. One that differs from the start needs none. */
static struct numbers find_places(const struct differences *differences, size_t row,
                                  const char *own)
{
    struct numbers places = {0};
    for (size_t i = row - MIN(row, NEIGHBOURS); i < differences->count && i <= row + NEIGHBOURS;
         i++) {
        AUTO_FREE char *other = make_form(differences, i, DIFFERING);
        size_t same = 0;
        while (own[same] && own[same] == other[same])
            same++;
        if (own[same] != other[same] && same > strlen(CUT))
            numbers_add(&places, (int)same);
    }
    return places;
}

/* A gap that is no longer than the dots is kept. */
static void add_gap(struct text *text, const char *gap, size_t length)
{
    text_add(text, length > strlen(CUT) ? CUT : gap, MIN(length, strlen(CUT)));
}

/* Keeps the characters that are within `reach` bytes of one of the places. */
static char *keep_around(const char *line, const struct numbers *places, size_t reach)
{
    struct text text = {0};
    size_t gap_start = 0;
    for (size_t at = 0, length; line[at]; at += length) {
        length = line_fit(line + at, 1);
        if (!length)
            length = line_fit(line + at, 2);
        bool is_kept = false;
        FOR_EACH (position, *places) {
            size_t place = (size_t)*position;
            is_kept |= at + length + reach > place && at <= place + reach;
        }
        if (is_kept) {
            add_gap(&text, line + gap_start, at - gap_start);
            text_add(&text, line + at, length);
            gap_start = at + length;
        }
    }
    add_gap(&text, line + gap_start, strlen(line + gap_start));
    return text_take(&text);
}

char *differences_fit(const struct differences *differences, size_t row, size_t columns)
{
    AUTO_FREE char *line = NULL;
    for (enum form form = WHOLE; form <= DIFFERING; form++) {
        free(line);
        line = make_form(differences, row, form);
        if (line_columns(line) <= columns)
            return xstrdup(line);
    }
    AUTO_NUMBERS struct numbers places = find_places(differences, row, line);
    for (size_t reach = columns; places.count && reach > 0; reach--) {
        AUTO_FREE char *kept = keep_around(line, &places, reach);
        if (line_columns(kept) <= columns)
            return xstrdup(kept);
    }
    return line_cut(line, columns, !places.count);
}

void differences_free(struct differences *differences)
{
    FOR_ARRAY (row, differences->rows, differences->count)
        strv_free(row);
    free(differences->rows);
    json_decref(differences->counts);
}
