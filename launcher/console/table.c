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

/* Passes over the characters that fit into `most` columns, and returns the columns left. */
static size_t advance(const char **line, size_t most)
{
    uint32_t character;
    for (size_t length;
         **line && (length = utf8_decode(*line, &character)) && columns_of(character) <= most;
         *line += length)
        most -= columns_of(character);
    return most;
}

size_t line_columns(const char *line)
{
    return SIZE_MAX - advance(&line, SIZE_MAX);
}

/* The number of its first bytes that fit. They end at a space unless that wastes half of them. */
static size_t line_break(const char *line, size_t most)
{
    const char *end = line;
    advance(&end, most);
    size_t length = (size_t)(end - line);
    const char *space = memrchr(line, ' ', length + 1);
    return *end && space && space > line + (length / 2) ? (size_t)(space - line) : length;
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
    const char *end = line;
    if (advance(&end, columns - kept)) /* the cut fell inside a wide character */
        advance(&end, 2);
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

void table_add_if(struct table *table, bool is_known, const char *format, ...)
{
    FORMAT_ARGUMENTS(raw, format);
    strv_take(&table->cells, line_make(is_known ? raw : "-"));
}

void table_add_same(struct table *table, int count, const char *cell)
{
    while (count-- > 0)
        strv_add(&table->cells, cell);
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
    for (size_t column = 0; column < table->columns; column++)
        widths[column] = column_width(table, column);
    size_t room = table_room(table, width);
    enum style style = STYLE_BOLD;
    for (size_t row = 0; row < table->cells.count; row += table->columns, style = STYLE_PLAIN) {
        AUTO_TEXT struct text line = {0};
        for (size_t column = 0, start = 0; column < table->columns; start += widths[column++]) {
            size_t most = column + 1 < table->columns ? widths[column] : room;
            AUTO_FREE char *cell = line_cut(table->cells.items[row + column], most, true);
            if (*cell && widths[column])
                text_printf(&line, "%*s%s", (int)(start - line_columns(text_get(&line))), "", cell);
        }
        text_printf(text, "%s%s%s\n", terminal_style(STDOUT_FILENO, style), text_get(&line),
                    terminal_style(STDOUT_FILENO, STYLE_PLAIN));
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
    json_t *counts = json_object_get(differences->counts, script);
    if (!counts)
        json_object_set_new(differences->counts, script, counts = json_object());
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

/* Adds the words that at most `most` rows have, or only such pieces of them. */
static void add_rare(struct text *text, const struct strv *words, const json_t *counts, int most,
                     bool in_pieces)
{
    FOR_EACH (word, *words) {
        if (field_number(counts, *word) > most)
            continue;
        AUTO_STRV struct strv pieces = split_pieces(*word);
        FOR_EACH (piece, pieces)
            if (in_pieces && field_number(counts, *piece) <= most)
                text_printf(text, CUT "%s", *piece);
        if (!in_pieces)
            text_item(text, " ", "%s", *word);
    }
}

/* What the fewest rows share tells most about this one, so it is left out last. */
char *differences_fit(const struct differences *differences, size_t row, size_t columns)
{
    enum { SCRIPT_AND_WORDS, SCRIPT_AND_PIECES, WORDS, PIECES };
    const struct strv *words = &differences->rows[row];
    const char *script = path_name(*words->items);
    const json_t *counts = json_object_get(differences->counts, script);
    AUTO_FREE char *line = strv_join(words, " ");
    int all = (int)field_number(counts, ALL_ROWS);
    bool shares_folder = field_number(counts, *words->items) == all;
    if (line_columns(line) > columns && shares_folder)
        set_text(&line, line + (script - *words->items));
    /* The script's name tells rows apart only if the list has other scripts. */
    bool names_script = shares_folder && json_object_size(differences->counts) > 1;
    for (int most = all - 1; most > 0; most /= 2) {
        for (int form = names_script ? 0 : WORDS; form <= PIECES && line_columns(line) > columns;
             form++) {
            AUTO_TEXT struct text kept = {0};
            if (form < WORDS)
                text_printf(&kept, "%s ", script);
            if (form == SCRIPT_AND_WORDS)
                text_printf(&kept, CUT);
            size_t before = kept.length;
            add_rare(&kept, words, counts, most, form % 2);
            if (kept.length > before && kept.length < strlen(line))
                set_text(&line, kept.data);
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
