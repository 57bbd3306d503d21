/* Jansson, with text repaired on the way in and readers that tolerate what is missing. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* A string from any bytes; null from NULL. Jansson itself refuses invalid UTF-8. */
json_t *encode_text(const char *bytes);
/* null for a negative number, which means unknown throughout this project. */
json_t *encode_known(json_int_t number);

/* Adds the fields of `fields`, which it takes over. Jansson has this only from 2.13 on. */
void fields_add(json_t *object, json_t *fields);

/* "" if the field is absent or no string. */
const char *field_text(const json_t *object, const char *key);
/* -1 if the field is absent or no integer. */
json_int_t field_int(const json_t *object, const char *key);
double field_number(const json_t *object, const char *key);
bool field_bool(const json_t *object, const char *key);

/* The value and a newline: on one line, or indented for people. */
char *encode_line(const json_t *value);
char *encode_document(const json_t *value);
