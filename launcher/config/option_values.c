#include "launcher/config/option_values.h"

#include "base/parse.h"

static const char *text_of(const struct reader *reader, enum option_id id)
{
    return reader->failed ? NULL : reader->options->values[id];
}

bool value_given(const struct reader *reader, enum option_id id)
{
    return reader->options->values[id] != NULL;
}

void value_reject(struct reader *reader, enum option_id id, const char *format, ...)
{
    if (reader->failed)
        return;
    FORMAT_ARGUMENTS(reason, format);
    const char *source = reader->options->sources[id];
    if (option_specs[id].value)
        error_set(reader->err, EXIT_USAGE, "%s%s'%.200s': %s", source, *source == '-' ? " " : "=",
                  reader->options->values[id], reason);
    else
        error_set(reader->err, EXIT_USAGE, "%s: %s", source, reason);
    reader->failed = true;
}

const char *value_keep(struct reader *reader, char *text)
{
    strv_add(reader->strings, text);
    free(text);
    return reader->strings->items[reader->strings->count - 1];
}

void value_int(struct reader *reader, enum option_id id, int min, int max, int *value)
{
    const char *text = text_of(reader, id);
    if (text && !parse_int(text, min, max, value))
        value_reject(reader, id, "give a whole number from %d to %d", min, max);
}

void value_duration(struct reader *reader, enum option_id id, double *value)
{
    const char *text = text_of(reader, id);
    if (text && !parse_duration(text, value))
        value_reject(reader, id,
                     "give a duration, such as 90 (seconds), 0.5, 10m, 1h30m, 2d or HH:MM:SS");
}

void value_word(struct reader *reader, enum option_id id, const char **value)
{
    const char *text = text_of(reader, id);
    const char *word = text ? value_keep(reader, parse_clean(text)) : "";
    if (*word)
        *value = word;
}

void value_choice(struct reader *reader, enum option_id id, const char *const *choices, int *value)
{
    const char *word = NULL;
    value_word(reader, id, &word);
    if (!word)
        return;
    AUTO_TEXT struct text listed = {0};
    for (int i = 0; choices[i]; i++) {
        if (strcasecmp(word, choices[i]) == 0) {
            *value = i;
            return;
        }
        text_item(&listed, choices[i + 1] ? ", " : " or ", "%s", choices[i]);
    }
    value_reject(reader, id, "give %s", text_get(&listed));
}

void value_text(struct reader *reader, enum option_id id, const char **value)
{
    const char *text = text_of(reader, id);
    size_t length = text ? strlen(text) : 0;
    if (text)
        *value = value_keep(reader, xstrndup(text, length - (length && text[length - 1] == '\r')));
}

void value_path(struct reader *reader, enum option_id id, const char **value)
{
    const char *text = "";
    value_text(reader, id, &text);
    const char *home = starts_with(text, "~/") ? env_get(reader->env, "HOME") : NULL;
    if (*text)
        *value = home ? value_keep(reader, xformat("%s%s", home, text + 1)) : text;
}
