#include "base/listener.h"

#include "base/common.h"

#include <sys/socket.h>

struct listener listener_open(int fd)
{
    return (struct listener){.fd = fd, .spare = fcntl(fd, F_DUPFD_CLOEXEC, 0)};
}

int listener_accept(struct listener *listener)
{
    for (;; close_at(&listener->spare)) {
        int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        listener->exhausted = fd < 0 && (errno == EMFILE || errno == ENFILE);
        if (!listener->exhausted || listener->spare < 0) {
            listener_keep_spare(listener);
            return fd;
        }
    }
}

void listener_keep_spare(struct listener *listener)
{
    if (listener->spare < 0)
        listener->spare = fcntl(listener->fd, F_DUPFD_CLOEXEC, 0);
}

void listener_close(struct listener *listener)
{
    close_at(&listener->spare);
    close_at(&listener->fd);
}
