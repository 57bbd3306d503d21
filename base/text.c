#include "base/text.h"

void text_add(struct text *text, const char *bytes, size_t length)
{
    if (!text->data || text->length + length >= text->capacity) {
        text->capacity = (2 * (text->length + length)) + 32;
        text->data = xrealloc(text->data, text->capacity);
    }
    memcpy(text->data + text->length, bytes, length);
    text->length += length;
    text->data[text->length] = '\0';
}

void text_printf(struct text *text, const char *format, ...)
{
    FORMAT_ARGUMENTS(piece, format);
    text_add(text, piece, strlen(piece));
}

void text_item(struct text *text, const char *separator, const char *format, ...)
{
    FORMAT_ARGUMENTS(item, format);
    text_printf(text, "%s%s", text->length ? separator : "", item);
}

void text_drop_front(struct text *text, size_t length)
{
    if (!length)
        return;
    text->length -= length;
    memmove(text->data, text->data + length, text->length + 1);
}

const char *text_get(const struct text *text)
{
    return or_empty(text->data);
}

char *text_take(struct text *text)
{
    char *taken = text->data ? text->data : xstrdup("");
    *text = (struct text){0};
    return taken;
}

void text_free(struct text *text)
{
    free(text->data);
    *text = (struct text){0};
}

size_t utf8_decode(const char *bytes, uint32_t *character)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *byte = (const unsigned char *)bytes;
    *character = byte[0];
    if (byte[0] < 0x80)
        return 1;
    if (byte[0] < 0xc0 || byte[0] > 0xf4)
        return 0;
    size_t length = 2U + (byte[0] >= 0xe0) + (byte[0] >= 0xf0);
    uint32_t value = byte[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((byte[i] & 0xc0) != 0x80)
            return 0;
        value = value << 6 | (byte[i] & 0x3fU);
    }
    bool is_surrogate = value >= 0xd800 && value <= 0xdfff;
    if (value < smallest[length] || value > 0x10ffff || is_surrogate)
        return 0;
    *character = value;
    return length;
}

static bool is_control(uint32_t c)
{
    bool reorders = (c >= 0x202a && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
    return c < 0x20 || (c >= 0x7f && c < 0xa0) || reorders;
}

/* Returns the length of the character at `raw` if a terminal shows it as it is, else 0. */
static size_t visible_length(const char *raw)
{
    uint32_t character;
    size_t length = utf8_decode(raw, &character);
    return is_control(character) ? 0 : length;
}

static void add_escaped(struct text *text, const char *raw, const char *keep, const char *escape)
{
    while (*raw) {
        size_t length = strchr(keep, *raw) ? 1 : visible_length(raw);
        if (length && !strchr(escape, *raw)) {
            text_add(text, raw, length);
            raw += length;
        } else {
            text_printf(text, "\\x%02x", (unsigned char)*raw++);
        }
    }
}

char *printable(const char *raw)
{
    struct text text = {0};
    add_escaped(&text, raw, "\n\t", "");
    return text_take(&text);
}

void text_add_quoted(struct text *text, const char *word)
{
    const char *rest = word;
    while (visible_length(rest))
        rest += visible_length(rest);
    if (*word && consists_of(word, LETTERS DIGITS "_@%+=:,./-")) {
        text_printf(text, "%s", word);
    } else if (*rest || strchr(word, '\'')) {
        text_printf(text, "$'");
        add_escaped(text, word, "", "'\\");
        text_printf(text, "'");
    } else {
        text_printf(text, "'%s'", word);
    }
}

void numbers_add(struct numbers *numbers, int number)
{
    *APPEND(numbers->items, numbers->count) = number;
}

bool numbers_has(const struct numbers *numbers, int number)
{
    FOR_EACH (member, *numbers)
        if (*member == number)
            return true;
    return false;
}

void numbers_free(struct numbers *numbers)
{
    free(numbers->items);
    *numbers = (struct numbers){0};
}

void text_add_list(struct text *text, const char *noun, const struct numbers *numbers)
{
    if (noun)
        text_printf(text, "%s%s ", noun, plural(numbers->count));
    const int *items = numbers->items;
    for (size_t i = 0; i < numbers->count; i++) {
        size_t last = i;
        while (last + 1 < numbers->count && items[last + 1] == items[last] + 1)
            last++;
        text_printf(text, "%s%d", i ? "," : "", items[i]);
        if (last >= i + 3) {
            text_printf(text, "-%d", items[last]);
            i = last;
        }
    }
}

uint32_t text_checksum(const char *text)
{
    uint32_t sum = 2166136261U; /* FNV-1a */
    for (; *text; text++)
        sum = (uint32_t)((uint64_t)(sum ^ (unsigned char)*text) * 16777619U);
    return sum;
}

bool same_text(const char *text, const char *other)
{
    if (!text || !other)
        return text == other;
    return strcmp(text, other) == 0;
}

bool is_one_of(const char *text, const char *words)
{
    for (const char *word = words; text && *word; word++) {
        const char *end = strchrnul(word, ' ');
        size_t length = (size_t)(end - word);
        bool matches;
        if (*word == '*') {
            const char *tail = text + strlen(text) - MIN(strlen(text), length - 1);
            matches = strncmp(tail, word + 1, length - 1) == 0;
        } else if (length && end[-1] == '*') {
            matches = strncmp(text, word, length - 1) == 0;
        } else {
            matches = length && strncmp(text, word, length) == 0 && !text[length];
        }
        if (matches || !*end)
            return matches;
        word = end;
    }
    return false;
}

bool contains_any(const char *text, const char *parts)
{
    for (size_t length; text && (length = strcspn(parts, "|")); parts += strspn(parts, "|")) {
        if (memmem(text, strlen(text), parts, length))
            return true;
        parts += length;
    }
    return false;
}

bool consists_of(const char *text, const char *characters)
{
    return !text[strspn(text, characters)];
}

long long number_after(const char *text, const char *label)
{
    const char *at = after_prefix(strstr(or_empty(text), label), label);
    if (!at)
        return -1;
    char *end;
    long long number = strtoll(at, &end, 0);
    return end == at ? -1 : number;
}

char *copy_or_null(const char *text)
{
    return text ? xstrdup(text) : NULL;
}

void set_text(char **owned, const char *text)
{
    char *copy = copy_or_null(text);
    free(*owned);
    *owned = copy;
}

char *copy_until(const char *text, const char *stops)
{
    return xstrndup(text, strcspn(text, stops));
}

const char *last_lines(const char *text, int count)
{
    const char *at = text + strlen(text);
    while (at > text && at[-1] == '\n')
        at--;
    while (at > text && (at[-1] != '\n' || --count > 0))
        at--;
    return at;
}

struct label make_label(const char *format, ...)
{
    struct label label;
    va_list args;
    va_start(args, format);
    vsnprintf(label.text, sizeof label.text, format, args);
    va_end(args);
    return label;
}

struct label show_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        value /= 1024;
    return make_label("%.*f %s", value != (int)value, value, units[unit]);
}

struct label show_duration(double seconds)
{
    long whole = (long)(seconds + 0.5);
    if (seconds < 9.95)
        return make_label("%.2g s", seconds);
    if (whole < 180)
        return make_label("%ld s", whole);
    if (whole < 3L * 3600)
        return make_label("%ld min", (whole + 30) / 60);
    return make_label("%.1f h", seconds / 3600);
}

struct label show_span(double seconds)
{
    seconds = fmax(1, fmin(seconds, 1e9));
    if (seconds >= 2 * 86400)
        return make_label("%.0f days", seconds / 86400);
    return show_duration(seconds);
}

struct label show_gibibytes(int64_t bytes)
{
    if (bytes < 0)
        return make_label("?");
    return make_label("%.1f", (double)bytes / (1 << 30));
}

void strv_take(struct strv *vector, char *item)
{
    vector->items = grow_by_one(vector->items, vector->count + 1, sizeof item); /* for the NULL */
    vector->items[vector->count++] = item;
}

void strv_add(struct strv *vector, const char *item)
{
    strv_take(vector, xstrdup(item));
}

void strv_addf(struct strv *vector, const char *format, ...)
{
    FORMAT_ARGUMENTS(item, format);
    strv_add(vector, item);
}

void strv_add_all(struct strv *vector, char *const *items)
{
    for (; items && *items; items++)
        strv_add(vector, *items);
}

struct strv strv_copy(char *const *items)
{
    struct strv copy = {.items = xcalloc(1, sizeof *copy.items)};
    strv_add_all(&copy, items);
    return copy;
}

struct strv strv_split(const char *text, const char *separators)
{
    struct strv fields = strv_copy(NULL);
    AUTO_FREE char *copy = xstrdup(or_empty(text));
    for (char *rest = copy, *field; (field = strtok_r(rest, separators, &rest));)
        strv_add(&fields, field);
    return fields;
}

bool strv_has(const struct strv *vector, const char *item)
{
    FOR_EACH (member, *vector)
        if (same_text(*member, item))
            return true;
    return false;
}

char *strv_join(const struct strv *vector, const char *separator)
{
    struct text joined = {0};
    for (size_t i = 0; i < vector->count; i++)
        text_printf(&joined, "%s%s", i ? separator : "", vector->items[i]);
    return text_take(&joined);
}

char *strv_command(const struct strv *vector)
{
    struct text command = {0};
    FOR_EACH (word, *vector) {
        if (command.length)
            text_add(&command, " ", 1);
        text_add_quoted(&command, *word);
    }
    return text_take(&command);
}

void strv_free(struct strv *vector)
{
    FOR_EACH (item, *vector)
        free(*item);
    free(vector->items);
    *vector = (struct strv){0};
}

static const char *value_if_named(const char *entry, const char *name)
{
    return after_prefix(after_prefix(entry, name), "=");
}

const char *env_get(char *const *env, const char *name)
{
    const char *value = NULL;
    for (; env && *env && !value; env++)
        value = value_if_named(*env, name);
    return value;
}

void env_unset(struct strv *env, const char *name)
{
    size_t kept = 0;
    FOR_EACH (entry, *env) {
        if (value_if_named(*entry, name))
            free(*entry);
        else
            env->items[kept++] = *entry;
    }
    env->count = kept;
    if (env->items)
        env->items[kept] = NULL;
}

void env_set(struct strv *env, const char *name, const char *format, ...)
{
    FORMAT_ARGUMENTS(value, format);
    env_unset(env, name);
    strv_addf(env, "%s=%s", name, value);
}

void env_merge(struct strv *env, const struct strv *changes)
{
    FOR_EACH (change, *changes) {
        AUTO_FREE char *name = copy_until(*change, "=");
        env_unset(env, name);
        if (strchr(*change, '='))
            strv_add(env, *change);
    }
}
