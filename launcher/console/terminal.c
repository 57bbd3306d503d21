#include "launcher/console/terminal.h"

#include "base/file.h"

#include <sys/ioctl.h>

static bool terminals[3];
static pid_t started_by_shell; /* the supervisor has no controlling terminal of its own */

void terminal_inspect(void)
{
    started_by_shell = getpid();
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        terminals[fd] = isatty(fd);
}

bool is_terminal(int fd)
{
    return terminals[fd];
}

static size_t choose_size(size_t of_window, const char *variable, size_t otherwise)
{
    if (of_window)
        return of_window;
    long size = strtol(or_empty(getenv(variable)), NULL, 10);
    return size > 0 && size <= USHRT_MAX ? (size_t)size : otherwise;
}

struct screen terminal_size(int fd, size_t columns)
{
    struct winsize window = {0};
    ioctl(fd, TIOCGWINSZ, &window);
    return (struct screen){choose_size(window.ws_col, "COLUMNS", columns),
                           choose_size(window.ws_row, "LINES", INT_MAX)};
}

const char *terminal_style(int fd, enum style style)
{
    static const char *const codes[] = {"\033[m", "\033[1m", "\033[1;32m", "\033[1;35m",
                                        "\033[1;31m"};
    bool is_dumb = same_text(text_or(getenv("TERM"), "dumb"), "dumb");
    if (!terminals[fd] || is_dumb || has_text(getenv("NO_COLOR")))
        return "";
    return codes[style];
}

bool terminal_is_ours(void)
{
    /* A script's background commands have no input, and a pipe may lead to the terminal too. */
    if (!terminals[STDIN_FILENO] || !terminals[STDOUT_FILENO] ||
        !*terminal_style(STDERR_FILENO, STYLE_PLAIN))
        return false;
    AUTO_FREE char *stat = file_read("/proc/%d/stat", started_by_shell);
    AUTO_STRV struct strv fields = strv_split(strrchr(or_empty(stat), ')'), " ");
    return fields.count > 6 && same_text(fields.items[3], fields.items[6]); /* pgrp and tpgid */
}
