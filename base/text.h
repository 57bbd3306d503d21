/* A growing string, and functions that make untrusted text safe to print. */
#pragma once

#include "base/common.h"

#define AUTO_TEXT __attribute__((cleanup(text_free)))

struct text {
    char *data;
    size_t length;
    size_t capacity;
};

void text_add(struct text *text, const char *bytes, size_t length);
void text_printf(struct text *text, const char *format, ...) PRINTF_LIKE(2, 3);
/* As text_printf, after `separator` unless the text is empty. */
void text_item(struct text *text, const char *separator, const char *format, ...) PRINTF_LIKE(3, 4);
void text_drop_front(struct text *text, size_t length);
/* Never NULL. */
const char *text_get(const struct text *text);
char *text_take(struct text *text);
void text_free(struct text *text);

/* Adds one shell word. */
void text_add_quoted(struct text *text, const char *word);
/* A copy for a terminal: controls other than newline and tab, and bad UTF-8, become \xNN. */
char *printable(const char *raw);
/* Adds ascending or unordered numbers as "0-3,7". */
void text_add_numbers(struct text *text, const int *numbers, size_t count);

/* Gives the length of the character at `bytes`, or 0 if it is not valid UTF-8. */
size_t utf8_decode(const char *bytes, uint32_t *character);

/* The same in every build and on every machine. It does not resist forgery. */
uint32_t text_checksum(const char *text);

bool starts_with(const char *text, const char *prefix);
/* The last `count` lines, as a pointer into `text`. */
const char *last_lines(const char *text, int count);

static inline const char *plural(size_t count)
{
    return count == 1 ? "" : "s";
}

/* Short strings returned by value, for use as arguments: show_size(bytes).text. */
struct label {
    char text[64];
};

struct label show_size(uint64_t bytes);
/* "61.2", or "?" for a negative number. */
struct label show_gibibytes(int64_t bytes);
struct label show_duration(double seconds);
/* The same for any number: from a second to days. */
struct label show_span(double seconds);
