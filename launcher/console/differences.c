#include "launcher/console/differences.h"

#include "base/file.h"
#include "launcher/console/table.h"

#define NEIGHBOURS 20 /* rows above and below, from which a row is told apart */
#define MOST_WORDS 200
#define CUT "..."
#define ALL_ROWS "\n" /* the key of their number, which no word has */

static const char *name_of(const struct differences *differences, const struct strv *words)
{
    return differences->has_commands ? path_name(words->items[0]) : words->items[0];
}

static json_t *counts_of(const struct differences *differences, const struct strv *words)
{
    return json_object_get(differences->counts, name_of(differences, words));
}

static void add(struct differences *differences, struct strv words)
{
    if (!words.count)
        strv_add(&words, "");
    *APPEND(differences->rows, differences->count) = words;
    differences->counts = differences->counts ? differences->counts : json_object();
    if (!counts_of(differences, &words))
        json_object_set_new(differences->counts, name_of(differences, &words), json_object());
    json_t *counts = counts_of(differences, &words);
    json_auto_t *seen = json_object();
    for (size_t i = 0; i <= words.count; i++) {
        const char *word = i < words.count ? words.items[i] : ALL_ROWS;
        if (!json_object_get(seen, word))
            json_object_set_new(counts, word, json_real(field_number(counts, word) + 1));
        json_object_set(seen, word, json_true());
    }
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
        if (*word == '-' && !strchr(word, '=') && i + 1 < command->count &&
            *command->items[i + 1] != '-') {
            text_printf(&text, " ");
            text_add_quoted(&text, command->items[++i]);
        }
        AUTO_FREE char *line = line_make(text.data);
        strv_add(&words, line);
    }
    add(differences, words);
}

void differences_add_text(struct differences *differences, const char *text)
{
    AUTO_FREE char *line = line_make(text);
    add(differences, strv_copy((char *[]){line, NULL}));
}

/* Each form is shorter than the one before. */
enum form { WHOLE, SCRIPT_AND_DIFFERING, DIFFERING, FORM_COUNT };

static bool differs(const struct differences *differences, const struct strv *words, size_t i)
{
    const json_t *counts = counts_of(differences, words);
    return field_number(counts, words->items[i]) < field_number(counts, ALL_ROWS);
}

static char *make_form(const struct differences *differences, size_t row, enum form form)
{
    const struct strv *words = &differences->rows[row];
    bool any_differs = false;
    for (size_t i = 1; i < words->count; i++)
        any_differs |= differs(differences, words, i);
    struct text text = {0};
    if (form == WHOLE || differs(differences, words, 0))
        text_printf(&text, "%s", words->items[0]);
    else if (form != DIFFERING || !any_differs || json_object_size(differences->counts) > 1)
        text_printf(&text, "%s", name_of(differences, words));
    for (size_t i = 1; i < words->count; i++) {
        if (form == WHOLE || !any_differs || differs(differences, words, i))
            text_item(&text, " ", "%s", words->items[i]);
        else if (form != DIFFERING && (i == 1 || differs(differences, words, i - 1)))
            text_item(&text, " ", CUT);
    }
    return text_take(&text);
}

/* The places at which a neighbour begins to differ. One that differs from the start needs none. */
static size_t find_places(const struct differences *differences, size_t row, const char *own,
                          size_t *places)
{
    size_t count = 0;
    for (size_t i = row > NEIGHBOURS ? row - NEIGHBOURS : 0;
         i < differences->count && i <= row + NEIGHBOURS; i++) {
        AUTO_FREE char *other = make_form(differences, i, DIFFERING);
        size_t same = 0;
        while (own[same] && own[same] == other[same])
            same++;
        if (own[same] != other[same] && same > strlen(CUT))
            places[count++] = same;
    }
    return count;
}

static char *keep_around(const char *line, const size_t *places, size_t count, size_t reach)
{
    struct text text = {0};
    size_t skipped = 0;
    for (size_t at = 0, length; line[at]; at += length) {
        length = line_fit(line + at, 1) ? line_fit(line + at, 1) : line_fit(line + at, 2);
        bool is_kept = false;
        for (size_t i = 0; i < count; i++)
            is_kept |= at + length + reach > places[i] && at <= places[i] + reach;
        skipped += length;
        if (!is_kept && line[at + length])
            continue;
        size_t gap = is_kept ? skipped - length : skipped;
        size_t from = gap > strlen(CUT) ? gap : 0;
        text_printf(&text, "%s%.*s", from ? CUT : "", (int)(skipped - from),
                    line + at + length - skipped + from);
        skipped = 0;
    }
    return text_take(&text);
}

char *differences_fit(const struct differences *differences, size_t row, size_t columns)
{
    for (int form = WHOLE; form < FORM_COUNT; form++) {
        AUTO_FREE char *line = make_form(differences, row, (enum form)form);
        if (line_columns(line) <= columns)
            return xstrdup(line);
    }
    AUTO_FREE char *line = make_form(differences, row, DIFFERING);
    size_t places[(2 * NEIGHBOURS) + 1];
    size_t count = find_places(differences, row, line, places);
    for (size_t reach = columns; count && reach > 0; reach--) {
        AUTO_FREE char *kept = keep_around(line, places, count, reach);
        if (line_columns(kept) <= columns)
            return xstrdup(kept);
    }
    return line_cut(line, columns, !count);
}

void differences_free(struct differences *differences)
{
    for (size_t i = 0; i < differences->count; i++)
        strv_free(&differences->rows[i]);
    free(differences->rows);
    json_decref(differences->counts);
}
