#include "launcher/console/output_loss.h"

#include "launcher/console/messages.h"

#include <stdatomic.h>
#include <stdlib.h>

static char *_Atomic loss;

void output_note_loss(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text = xvformat(format, args);
    va_end(args);
    char *none = NULL;
    if (atomic_compare_exchange_strong(&loss, &none, text))
        say_warning("some of the ranks' output is lost: %s\nno rank is stopped for this, but the "
                    "exit code will not be 0",
                    text);
    else
        free(text);
}

const char *output_loss(void)
{
    return loss;
}
