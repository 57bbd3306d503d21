/* A rank that is killed in pdb or at a password prompt leaves the terminal without echo. */
#pragma once

#include <termios.h>

struct terminal_modes {
    int fd; /* -1 if there is nothing to restore */
    struct termios saved;
};

struct terminal_modes terminal_modes_read(void);
void terminal_modes_restore(const struct terminal_modes *modes);
