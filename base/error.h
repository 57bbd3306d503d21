/* A fallible function returns -1 and fills its caller's error; only commands print it. */
#pragma once

#include "base/alloc.h"

enum exit_code {
    EXIT_USAGE = 2,
    EXIT_TIMEOUT = 124,
    EXIT_SETUP = 125,
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNAL_BASE = 128,
};

struct error {
    int exit_code;
    char text[4096];
};

/* The arguments may point into err->text, which is how context is added. */
void error_set(struct error *err, int exit_code, const char *format, ...) PRINTF_LIKE(3, 4);

/* A macro, so that compilers and analysers see the -1. */
#define FAIL(err, exit_code, ...) (error_set(err, exit_code, __VA_ARGS__), -1)
