#include "base/common.h"

static void *or_exit(void *memory)
{
    if (!memory) {
        fputs("gpulaunch: out of memory\n", stderr);
        _exit(EXIT_SETUP);
    }
    return memory;
}

void *xcalloc(size_t count, size_t size)
{
    return or_exit(calloc(count ? count : 1, size));
}

void *xrealloc(void *memory, size_t size)
{
    return or_exit(realloc(memory, size ? size : 1));
}

void *grow_by_one(void *items, size_t count, size_t size)
{
    /* The capacity is the next power of two, so it need not be stored. */
    if ((count & (count - 1)) == 0)
        items = xrealloc(items, (count ? 2 * count : 1) * size);
    memset((char *)items + (count * size), 0, size);
    return items;
}

char *xstrdup(const char *text)
{
    return or_exit(strdup(text));
}

char *xstrndup(const char *text, size_t length)
{
    return or_exit(strndup(text, length));
}

char *xvformat(const char *format, va_list args)
{
    char *text = NULL;
    return or_exit(vasprintf(&text, format, args) < 0 ? NULL : text);
}

char *xformat(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text = xvformat(format, args);
    va_end(args);
    return text;
}

void free_at(void *pointer)
{
    int saved = errno;
    void **memory = pointer;
    free(*memory);
    *memory = NULL;
    errno = saved;
}

void close_at(int *fd)
{
    int saved = errno;
    if (*fd >= 0)
        close(take_fd(fd));
    errno = saved;
}

int take_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

void error_set(struct error *err, int exit_code, const char *format, ...)
{
    FORMAT_ARGUMENTS(text, format);
    err->exit_code = exit_code;
    snprintf(err->text, sizeof err->text, "%s", text);
}
