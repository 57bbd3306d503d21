#include "tests/fuzz/fuzz.h"

#include <string.h>

static void (*chosen)(const char *text, size_t size);

void fuzz_add(const char *name, void (*body)(const char *text, size_t size))
{
    const char *wanted = getenv("FUZZ_TARGET");
    if (wanted && strcmp(name, wanted) == 0)
        chosen = body;
}

json_t *fuzz_objects(const char *text)
{
    AUTO_STRV struct strv lines = strv_split(text, "\n");
    json_t *objects = json_array();
    for (size_t i = 0; i < lines.count; i++) {
        json_auto_t *object = json_loads(lines.items[i], JSON_ALLOW_NUL, NULL);
        if (json_is_object(object))
            json_array_append(objects, object);
    }
    return objects;
}

int LLVMFuzzerTestOneInput(const unsigned char *data, size_t size)
{
    REQUIRE(chosen);
    AUTO_FREE char *text = xcalloc(size + 1, 1);
    memcpy(text, data, size);
    chosen(text, size);
    return 0;
}
