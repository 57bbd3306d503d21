/* A kill pipe makes the kernel SIGKILL a process group when this process dies, however it dies.
 *
 * This process holds both ends, and both are set to signal the group (O_ASYNC). When one end
 * closes, the other sends the signal. The kernel remembers the group itself, not its number, so a
 * later group with the same number is safe. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct kill_pipe {
    int ends[2];
};

#define KILL_PIPE_NONE ((struct kill_pipe){{-1, -1}})

int kill_pipe_open(struct kill_pipe *kill_pipe);
/* These are two steps so that the caller can check in between that it has the right group. Both may
 * be called between fork and exec. */
int kill_pipe_set_group(const struct kill_pipe *kill_pipe, pid_t group);
int kill_pipe_enable(const struct kill_pipe *kill_pipe);
/* Closes it without sending the signal. */
void kill_pipe_release(struct kill_pipe *kill_pipe);

/* Tests one on our own process group, which must have no other member. Signals must be blocked. */
bool kill_pipe_works(void);
