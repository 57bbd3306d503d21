#include "rendezvous/endpoint.h"

#include "base/parse.h"
#include "base/text.h"

#include <string.h>

char *endpoint_parse(const char *text, int *port)
{
    text += starts_with(text, "tcp://") ? strlen("tcp://") : 0;
    const char *end = text + strlen(text);
    const char *colon = strchr(text, ':');
    if (*text == '[') {
        if (!(end = strchr(++text, ']')) || (end[1] && end[1] != ':'))
            return NULL;
        colon = end[1] ? end + 1 : NULL;
    } else if (colon && strchr(colon + 1, ':')) {
        colon = NULL;
    } else if (colon) {
        end = colon;
    }
    return colon && !parse_int(colon + 1, 0, 65535, port) ? NULL
                                                          : xstrndup(text, (size_t)(end - text));
}
