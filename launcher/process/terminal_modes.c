#include "launcher/process/terminal_modes.h"

#include "base/proc.h"

#include <string.h>
#include <unistd.h>

/* In the background, the modes are those of the shell's line editor or of another job. */
static bool is_in_background(int fd)
{
    pid_t foreground = tcgetpgrp(fd);
    return foreground > 0 && foreground != getpgrp();
}

/* As in `gpulaunch ... | less`, where the pager sets the modes, and restores them itself. */
static bool shares_terminal_with_pager(void)
{
    AUTO_PIDS struct pids all = proc_all();
    for (size_t i = 0; i < all.count; i++) {
        struct proc peer;
        if (getpgid(all.items[i]) == getpgrp() && proc_read(all.items[i], &peer) &&
            (strcmp(peer.name, "less") == 0 || strcmp(peer.name, "more") == 0 ||
             strcmp(peer.name, "most") == 0 || strcmp(peer.name, "pager") == 0))
            return true;
    }
    return false;
}

struct terminal_modes terminal_modes_read(void)
{
    struct terminal_modes modes = {0};
    while (modes.fd <= STDERR_FILENO && tcgetattr(modes.fd, &modes.saved) < 0)
        modes.fd++;
    if (modes.fd > STDERR_FILENO || is_in_background(modes.fd) ||
        (!(modes.saved.c_lflag & ICANON) && shares_terminal_with_pager()))
        modes.fd = -1;
    return modes;
}

void terminal_modes_restore(const struct terminal_modes *modes)
{
    struct termios now = modes->saved;
    if (modes->fd < 0 || tcgetattr(modes->fd, &now) < 0 || is_in_background(modes->fd))
        return;
    const struct termios *saved = &modes->saved;
    bool changed = now.c_iflag != saved->c_iflag || now.c_oflag != saved->c_oflag ||
                   now.c_lflag != saved->c_lflag || now.c_cflag != saved->c_cflag ||
                   memcmp(now.c_cc, saved->c_cc, sizeof now.c_cc) != 0;
    if (changed && !shares_terminal_with_pager())
        tcsetattr(modes->fd, TCSANOW, saved);
}
