/* POSIX extended regular expressions, which are compiled when they are first used. */
#pragma once

#include "base/text.h"

/* A part of a text. */
struct match {
    const char *start; /* NULL for none */
    size_t length;
};

/* Matches the start of `text`, ignoring case. Returns what the last group that took part has
 * matched, or else the whole match. `pattern` must be a constant. */
struct match pattern_match(const char *text, const char *pattern);
bool pattern_matches(const char *text, const char *pattern);
