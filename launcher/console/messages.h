/* The launcher's own lines, on standard error. Each gets "gpulaunch: ", and nothing in it can
 * control the terminal. Any thread may speak. */
#pragma once

#include "base/common.h"

enum verbosity { VERBOSITY_QUIET = 0, VERBOSITY_NORMAL = 1, VERBOSITY_VERBOSE = 2 };

void messages_set_verbosity(enum verbosity verbosity);
/* Otherwise say_progress speaks only with --verbose. */
void messages_show_progress(bool shown);

void say(const char *format, ...) PRINTF_LIKE(1, 2); /* not with --quiet */
void say_always(const char *format, ...) PRINTF_LIKE(1, 2);
void say_warning(const char *format, ...) PRINTF_LIKE(1, 2);
void say_verbose(const char *format, ...) PRINTF_LIKE(1, 2);
void say_progress(const char *format, ...) PRINTF_LIKE(1, 2);
