#include "base/error.h"

#include <stdio.h>

void error_set(struct error *err, int exit_code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    AUTO_FREE char *text = xvformat(format, args);
    va_end(args);
    err->exit_code = exit_code;
    snprintf(err->text, sizeof err->text, "%s", text);
}
