/* How much each TCP socket of this network namespace has sent. /proc/PID/io leaves out send(). */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct tcp_sent {
    unsigned inode;
    int remote_port;
    uint64_t bytes;
};

/* Sorted by inode. Empty if the kernel does not support the query. */
struct tcp_sent *tcp_sent_read(size_t *count);
const struct tcp_sent *tcp_sent_find(const struct tcp_sent *all, size_t count, unsigned inode);
