#include "launcher/console/messages.h"

#include "base/secret.h"
#include "base/strv.h"
#include "launcher/console/writer.h"

#include <unistd.h>

static enum verbosity chosen = VERBOSITY_NORMAL;

static enum verbosity progress = VERBOSITY_VERBOSE;

void messages_show_progress(bool shown)
{
    progress = shown ? VERBOSITY_NORMAL : VERBOSITY_VERBOSE;
}

void messages_set_verbosity(enum verbosity verbosity)
{
    chosen = verbosity;
}

PRINTF_LIKE(3, 0)
static void say_at(enum verbosity least, const char *label, const char *format, va_list args)
{
    if (chosen < least)
        return;
    AUTO_FREE char *raw = xvformat(format, args);
    AUTO_TEXT struct text safe = {0};
    AUTO_FREE char *public = secret_hide(raw);
    text_add_printable(&safe, public);
    AUTO_STRV struct strv lines = strv_split(text_get(&safe), "\n");
    AUTO_TEXT struct text out = {0};
    for (size_t i = 0; i < lines.count; i++)
        text_printf(&out, "gpulaunch: %s%s\n", i ? "  " : label, lines.items[i]);
    writer_write(STDERR_FILENO, &(struct source){.prefix = ""}, out.data, out.length,
                 WRITE_OWN_LINE);
}

#define DEFINE_SAY(name, least, label)                                                             \
    void name(const char *format, ...)                                                             \
    {                                                                                              \
        va_list args;                                                                              \
        va_start(args, format);                                                                    \
        say_at(least, label, format, args);                                                        \
        va_end(args);                                                                              \
    }

DEFINE_SAY(say, VERBOSITY_NORMAL, "")
DEFINE_SAY(say_always, VERBOSITY_QUIET, "")
DEFINE_SAY(say_warning, VERBOSITY_QUIET, "warning: ")
DEFINE_SAY(say_verbose, VERBOSITY_VERBOSE, "")
DEFINE_SAY(say_progress, progress, "")
