#include "launcher/console/table.h"

#include "base/file.h"

#define LEAST_LAST_COLUMN 10
#define MOST_WORDS 200 /* of a command that are compared */
#define CUT "..."
#define IN_A_PIECE LETTERS DIGITS "."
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

/* As line_fit, but it ends at a space unless that wastes half of the room. */
static size_t line_break(const char *line, size_t most)
{
    size_t length = line_fit(line, most);
    const char *space = memrchr(line, ' ', length + 1);
    return line[length] && space && space > line + (length / 2) ? (size_t)(space - line) : length;
}

char *line_cut(const char *raw, size_t most, bool keep_start)
{
    AUTO_FREE char *line = line_make(raw);
    size_t columns = line_columns(line);
    if (columns <= most)
        return xstrdup(line);
    size_t kept = most - MIN(most, strlen(CUT));
    if (keep_start)
        return xformat("%.*s" CUT, (int)line_break(line, kept), line);
    const char *end = line + line_fit(line, columns - kept);
    if (line_columns(end) > kept) /* the cut fell inside a wide character */
        end += line_fit(end, 2);
    size_t rest_of_word = strchr(IN_A_PIECE, end[-1]) ? strspn(end, IN_A_PIECE) : 0;
    return xformat(CUT "%s", rest_of_word <= strlen(end) / 2 ? end + rest_of_word : end);
}

void lines_add(struct text *text, const char *label, size_t width, size_t most, const char *format,
               ...)
{
    FORMAT_ARGUMENTS(raw, format);
    AUTO_FREE char *line = line_make(raw);
    size_t indent = strlen(label);
    size_t room = MAX(width, indent + LEAST_LAST_COLUMN) - indent;
    for (const char *rest = line; most-- > 0 && *rest; label = "") {
        size_t length = line_break(rest, room);
        AUTO_FREE char *piece = most ? xstrndup(rest, length) : line_cut(rest, room, true);
        text_printf(text, "%*s%s\n", (int)indent, label, piece);
        rest += length + strspn(rest + length, " ");
    }
}

size_t lines_count(const struct text *text)
{
    size_t count = 0;
    for (size_t i = 0; i < text->length; i++)
        count += text->data[i] == '\n';
    return count;
}

struct table table_with_titles(const char *titles)
{
    struct strv cells = strv_split(titles, "|");
    return (struct table){cells.count, cells};
}

void table_add(struct table *table, const char *format, ...)
{
    FORMAT_ARGUMENTS(raw, format);
    strv_take(&table->cells, line_make(raw));
}

void table_add_cells(struct table *table, const char *const *cells)
{
    for (; *cells; cells++)
        table_add(table, "%s", *cells);
}

/* With the spaces after it, or 0 if it is left out. */
static size_t column_width(const struct table *table, size_t column)
{
    size_t widest = 0;
    bool is_used = false;
    for (size_t i = column; i < table->cells.count; i += table->columns) {
        const char *cell = table->cells.items[i];
        widest = MAX(widest, line_columns(cell));
        is_used |= i > column && *cell && !same_text(cell, "-");
    }
    return is_used ? widest + 2 : 0;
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
    for (size_t column = 0; column < table->columns; column++)
        widths[column] = column_width(table, column);
    for (size_t row = 0; row < table->cells.count; row += table->columns) {
        AUTO_TEXT struct text line = {0};
        size_t gap = 0;
        for (size_t column = 0; column < table->columns; column++) {
            size_t most = column + 1 < table->columns ? widths[column] : room;
            AUTO_FREE char *cell = line_cut(table->cells.items[row + column], most, true);
            if (*cell && widths[column]) {
                text_printf(&line, "%*s%s", (int)gap, "", cell);
                gap = most - line_columns(cell);
            } else {
                gap += widths[column];
            }
        }
        text_printf(text, "%s%s%s\n", terminal_style(STDOUT_FILENO, row ? STYLE_PLAIN : STYLE_BOLD),
                    text_get(&line), terminal_style(STDOUT_FILENO, STYLE_PLAIN));
    }
}

void table_free(struct table *table)
{
    strv_free(&table->cells);
}

/* Makes "--", "lr", " " and "0.1" from "--lr 0.1". */
static struct strv split_pieces(const char *word)
{
    struct strv pieces = {0};
    for (size_t length; *word; word += length) {
        length = MAX(strspn(word, IN_A_PIECE), strcspn(word, IN_A_PIECE));
        strv_take(&pieces, xstrndup(word, length));
    }
    return pieces;
}

/* An option and its value are one word here: "--lr 0.1" differs, and not "0.1". */
void differences_add_command(struct differences *differences, const struct strv *command)
{
    struct strv *words = APPEND(differences->rows, differences->count);
    for (size_t i = 0; i < command->count && words->count < MOST_WORDS; i++) {
        char **word = &command->items[i];
        bool has_value = **word == '-' && !strchr(*word, '=') && word[1] && *word[1] != '-';
        AUTO_FREE char *quoted = strv_command(&(struct strv){word, 1 + has_value});
        strv_take(words, line_make(quoted));
        i += has_value;
    }
    if (!words->count)
        strv_add(words, "");
    if (!differences->counts)
        differences->counts = json_object();
    const char *script = path_name(*words->items);
    if (!json_object_get(differences->counts, script))
        json_object_set_new(differences->counts, script, json_object());
    json_t *counts = json_object_get(differences->counts, script);
    /* Each new count comes from the old ones, so a word that is repeated counts once. */
    json_t *raised = json_pack("{sf}", ALL_ROWS, field_number(counts, ALL_ROWS) + 1);
    FOR_EACH (word, *words) {
        AUTO_STRV struct strv keys = split_pieces(*word);
        strv_add(&keys, *word);
        FOR_EACH (key, keys)
            json_object_set_new(raised, *key, json_real(field_number(counts, *key) + 1));
    }
    fields_add(counts, raised);
}

/* The words that at most `most` rows have, or only such pieces of them. */
static char *keep_rare(const struct strv *words, const json_t *counts, int most, bool in_pieces)
{
    struct text text = {0};
    FOR_EACH (word, *words) {
        if (field_number(counts, *word) > most)
            continue;
        AUTO_STRV struct strv pieces = split_pieces(*word);
        FOR_EACH (piece, pieces)
            if (in_pieces && field_number(counts, *piece) <= most)
                text_printf(&text, CUT "%s", *piece);
        if (!in_pieces)
            text_item(&text, " ", "%s", *word);
    }
    return text.data;
}

/* What the fewest rows share tells most about this one, so it is left out last. */
char *differences_fit(const struct differences *differences, size_t row, size_t columns)
{
    const struct strv *words = &differences->rows[row];
    const char *script = path_name(*words->items);
    const json_t *counts = json_object_get(differences->counts, script);
    AUTO_FREE char *line = strv_join(words, " ");
    int all = (int)field_number(counts, ALL_ROWS);
    if (line_columns(line) > columns && field_number(counts, *words->items) == all)
        set_text(&line, line + (script - *words->items)); /* without the folder that all share */
    for (int most = all - 1; most > 0; most /= 2) {
        for (int in_pieces = 0; in_pieces < 2 && line_columns(line) > columns; in_pieces++) {
            AUTO_FREE char *kept = keep_rare(words, counts, most, in_pieces);
            if (kept && strlen(kept) < strlen(line))
                set_text(&line, kept);
        }
    }
    return line_cut(line, columns, true);
}

void differences_free(struct differences *differences)
{
    FOR_ARRAY (row, differences->rows, differences->count)
        strv_free(row);
    free(differences->rows);
    json_decref(differences->counts);
}
