/* Splits a text into words as a shell does, for an option that holds a command or its arguments.
 * wordexp does not fit, since it also expands variables and patterns. */
#pragma once

#include "base/text.h"

/* Fills `words`, whose items are never NULL, and returns false if a quote is not closed. Only
 * quotes, backslashes and a leading ~/ are special. `home` replaces that ~, and may be NULL. */
bool words_split(struct strv *words, const char *text, const char *home);
