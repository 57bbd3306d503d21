/* Helpers for Jansson: they repair invalid UTF-8, and give defaults for missing fields. */
#pragma once

#include "base/strv.h"

#include <jansson.h>

/* A string from any bytes, with U+FFFD for invalid UTF-8, which Jansson refuses; null from NULL. */
json_t *encode_text(const char *bytes);
/* null for a negative number, which means unknown throughout this project. */
json_t *encode_known(json_int_t number);
json_t *encode_rounded(double number, int decimals);

/* Adds the fields of `fields`, and frees it. Jansson has this only from 2.13 on. */
void fields_add(json_t *object, json_t *fields);

/* Appends the value unless the array holds an equal one. Gives whether it did. */
bool array_add_once(json_t *array, json_t *value);

/* The strings of an array; other items are left out. */
struct strv decode_texts(const json_t *array);

/* "" if the field is absent or not a string. */
const char *field_text(const json_t *object, const char *key);
/* -1 if the field is absent or not an integer. */
json_int_t field_int(const json_t *object, const char *key);
double field_number(const json_t *object, const char *key);
/* The same, but -1 and not 0 if it is not a number. */
double field_known(const json_t *object, const char *key);
bool field_bool(const json_t *object, const char *key);

/* As json_loads, for what Python wrote: the escapes that Jansson refuses, \u0000 and a lone
 * surrogate, become U+FFFD. */
json_t *decode_python_json(const char *text);

/* The value and a newline: on one line, or indented for people. */
char *encode_line(const json_t *value);
char *encode_document(const json_t *value);

/* A table of fields copies a struct to or from a JSON object, so that each key is written once and
 * the rest of the program sees only the struct. It ends in {0}. */
enum field_type { FIELD_BOOL, FIELD_INT, FIELD_INT64, FIELD_DOUBLE, FIELD_TEXT, FIELD_JSON };

struct field {
    const char *name;
    size_t offset;
    enum field_type type;
};

/* clang-format off */
#define FIELD(tag, member) {#member, offsetof(struct tag, member), _Generic(((struct tag *)0)->member, \
    bool: FIELD_BOOL, int: FIELD_INT, int64_t: FIELD_INT64, double: FIELD_DOUBLE, \
    const char *: FIELD_TEXT, json_t *: FIELD_JSON)}
/* clang-format on */

/* Missing fields get the defaults of field_*, or NULL. Pointers point into `object`. */
void fields_read(void *to, const struct field *fields, const json_t *object);
/* NULL and negative integers become null. */
json_t *fields_write(const void *from, const struct field *fields);
