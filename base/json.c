#include "base/json.h"

#include "base/text.h"

json_t *encode_text(const char *bytes)
{
    if (!bytes)
        return json_null();
    AUTO_TEXT struct text valid = {0};
    text_add_utf8(&valid, bytes);
    return json_string(text_get(&valid));
}

json_t *encode_known(json_int_t number)
{
    return number < 0 ? json_null() : json_integer(number);
}

void fields_add(json_t *object, json_t *fields)
{
    json_object_update(object, fields);
    json_decref(fields);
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

bool field_bool(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_true(value);
}

static char *dump(const json_t *value, size_t flags)
{
    AUTO_FREE char *text = json_dumps(value, flags | JSON_ENCODE_ANY);
    return xformat("%s\n", text ? text : "null");
}

char *encode_line(const json_t *value)
{
    return dump(value, JSON_COMPACT);
}

char *encode_document(const json_t *value)
{
    return dump(value, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
}
