#include "launcher/hosts/notes.h"

#define SECONDS_FOR_OTHERS 0.5
#define WIDEST_NAMES 24

struct note {
    char *text;
    enum style style;
    double due;
    struct text names;
    size_t hosts;
};

void notes_add(struct notes *notes, const char *host, enum style style, const char *text)
{
    struct note *note = NULL;
    FOR_EACH (earlier, *notes)
        if (same_text(earlier->text, text))
            note = earlier;
    if (!note)
        *(note = APPEND(notes->items, notes->count)) =
            (struct note){xstrdup(text), style, .due = clock_now() + SECONDS_FOR_OTHERS};
    text_item(&note->names, ",", "%s", host);
    note->hosts++;
}

void notes_print(struct notes *notes, size_t hosts, bool at_once)
{
    for (struct note *note = notes->items; notes->count;) {
        if (note->hosts >= hosts)
            text_free(&note->names);
        else if (!at_once && clock_now() < note->due)
            return;
        text_item(&note->names, ": ", "%s", note->text);
        say_as(VERBOSITY_QUIET, note->style, text_get(&note->names));
        free(note->text);
        text_free(&note->names);
        memmove(note, note + 1, --notes->count * sizeof *note);
    }
}

char *notes_table(const struct notes *notes)
{
    int width = 0;
    FOR_EACH (note, *notes)
        width = MAX(width, (int)MIN(WIDEST_NAMES, note->names.length));
    struct text rows = {0};
    FOR_EACH (note, *notes) {
        text_printf(&rows, "\n%-*s", width, note->names.data);
        AUTO_STRV struct strv lines = strv_split(note->text, "\n");
        FOR_EACH (line, lines) {
            if (line > lines.items || note->names.length > WIDEST_NAMES)
                text_printf(&rows, "\n%*s", width, "");
            text_printf(&rows, "  %s", *line);
        }
    }
    return rows.data;
}
