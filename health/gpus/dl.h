/* Fills a struct of function pointers from a shared library, by a table. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct dl_symbol {
    const char *name;
    size_t offset;
    bool required;
};

/* A library's functions are listed once, as X(REQUIRED or OPTIONAL, result, name, parameters). */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration, not an expression */
#define DL_POINTER(need, result, name, parameters) result(*name) parameters;
#define DL_REQUIRED(type, name) {#name, offsetof(type, name), true},
#define DL_OPTIONAL(type, name) {#name, offsetof(type, name), false},

/* The file that holds the first function of a filled table. */
const char *dl_path(const void *table);
