#include "base/json.h"

#include "base/text.h"

json_t *encode_text(const char *bytes)
{
    if (!bytes)
        return json_null();
    AUTO_TEXT struct text valid = {0};
    while (*bytes) {
        size_t length = utf8_decode(bytes, &(uint32_t){0});
        text_add(&valid, length ? bytes : "\xef\xbf\xbd", length ? length : 3);
        bytes += length ? length : 1;
    }
    return json_string(text_get(&valid));
}

json_t *encode_known(json_int_t number)
{
    return number < 0 ? json_null() : json_integer(number);
}

json_t *encode_rounded(double number, int decimals)
{
    double scale = pow(10, decimals);
    return number >= 0 && number < 1e18 ? json_real(round(number * scale) / scale) : json_null();
}

void fields_add(json_t *object, json_t *fields)
{
    json_object_update(object, fields);
    json_decref(fields);
}

bool array_add_once(json_t *array, json_t *value)
{
    for (size_t i = 0; i < json_array_size(array); i++)
        if (json_equal(json_array_get(array, i), value))
            return false;
    return json_array_append(array, value) == 0;
}

struct strv decode_texts(const json_t *array)
{
    struct strv texts = strv_copy(NULL);
    for (size_t i = 0; i < json_array_size(array); i++)
        if (json_is_string(json_array_get(array, i)))
            strv_add(&texts, json_string_value(json_array_get(array, i)));
    return texts;
}

const char *field_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

json_int_t field_int(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_integer(value) ? json_integer_value(value) : -1;
}

double field_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

double field_known(const json_t *object, const char *key)
{
    return json_is_number(json_object_get(object, key)) ? field_number(object, key) : -1;
}

bool field_bool(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_true(value);
}

/* The number in a \uXXXX, or -1. */
static long escape_at(const char *at)
{
    if (!starts_with(at, "\\u") || strspn(at + 2, "0123456789abcdefABCDEF") < 4)
        return -1;
    return strtol((char[]){at[2], at[3], at[4], at[5], 0}, NULL, 16);
}

json_t *decode_python_json(const char *text)
{
    AUTO_FREE char *valid = xstrdup(text);
    for (char *at = valid; (at = strchr(at, '\\')) && at[1]; at += 2) {
        long code = escape_at(at);
        if (code >> 10 == 0xd800 >> 10 && escape_at(at + 6) >> 10 == 0xdc00 >> 10)
            at += 6;
        else if (code == 0 || code >> 11 == 0xd800 >> 11)
            memcpy(at + 2, (char[]){'f', 'f', 'f', 'd'}, 4);
    }
    return json_loads(valid, 0, NULL);
}

static char *dump(const json_t *value, size_t flags)
{
    AUTO_FREE char *text = json_dumps(value, flags | JSON_ENCODE_ANY);
    return xformat("%s\n", text ? text : "null");
}

char *encode_line(const json_t *value)
{
    return dump(value, JSON_COMPACT | JSON_REAL_PRECISION(15));
}

char *encode_document(const json_t *value)
{
    return dump(value, JSON_INDENT(2) | JSON_REAL_PRECISION(13)); /* Unix time, to the ms */
}

void fields_read(void *to, const struct field *fields, const json_t *object)
{
    for (const struct field *field = fields; field->name; field++) {
        void *member = (char *)to + field->offset;
        json_t *value = json_object_get(object, field->name);
        if (field->type == FIELD_BOOL)
            *(bool *)member = json_is_true(value);
        else if (field->type == FIELD_INT)
            *(int *)member = (int)field_int(object, field->name);
        else if (field->type == FIELD_INT64)
            *(int64_t *)member = field_int(object, field->name);
        else if (field->type == FIELD_DOUBLE)
            *(double *)member = json_number_value(value);
        else if (field->type == FIELD_TEXT)
            *(const char **)member = field_text(object, field->name);
        else
            *(json_t **)member = json_is_null(value) ? NULL : value;
    }
}

static json_t *encode_member(const void *member, enum field_type type)
{
    if (type == FIELD_BOOL)
        return json_boolean(*(const bool *)member);
    if (type == FIELD_INT || type == FIELD_INT64)
        return encode_known(type == FIELD_INT ? *(const int *)member : *(const int64_t *)member);
    if (type == FIELD_DOUBLE)
        return json_real(*(const double *)member);
    if (type == FIELD_TEXT)
        return encode_text(*(const char *const *)member);
    return *(json_t *const *)member ? json_incref(*(json_t *const *)member) : json_null();
}

json_t *fields_write(const void *from, const struct field *fields)
{
    json_t *object = json_object();
    for (const struct field *field = fields; field->name; field++)
        json_object_set_new(object, field->name,
                            encode_member((const char *)from + field->offset, field->type));
    return object;
}
