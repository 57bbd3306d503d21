/* Allocation that cannot fail, and release at the end of a scope. Exiting on exhaustion is safe:
 * the tripwires and the warden remove the job of a launcher process that dies. */
#pragma once

#include <stdarg.h>
#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(format_at, args_at) __attribute__((format(printf, format_at, args_at)))
#define AUTO_FREE __attribute__((cleanup(free_at)))
#define AUTO_CLOSE __attribute__((cleanup(close_at)))

/* Grows `items` by one zeroed element, and gives a pointer to that element. */
#define APPEND(items, count)                                                                       \
    ((items) = grow_by_one((items), (size_t)(count), sizeof *(items)), &(items)[(count)++])

__attribute__((returns_nonnull)) void *xcalloc(size_t count, size_t size);
__attribute__((returns_nonnull)) void *xrealloc(void *memory, size_t size);
__attribute__((returns_nonnull)) void *grow_by_one(void *items, size_t count, size_t size);
__attribute__((returns_nonnull)) char *xstrdup(const char *text);
__attribute__((returns_nonnull)) char *xstrndup(const char *text, size_t length);
__attribute__((returns_nonnull)) char *xformat(const char *format, ...) PRINTF_LIKE(1, 2);
__attribute__((returns_nonnull)) char *xvformat(const char *format, va_list args) PRINTF_LIKE(1, 0);

/* Both keep errno, and leave NULL or -1 behind. */
void free_at(void *pointer);
void close_at(int *fd);

/* Moves a descriptor out of an AUTO_CLOSE variable. */
int take_fd(int *fd);
