/* A tripwire makes the kernel SIGKILL a process group when this process dies, however it dies.
 *
 * It is a pipe with both ends held here and both set to signal the group. Whichever end closes
 * first fires the other. The kernel remembers the group itself, not its number, so a later owner
 * of the number is never hit. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct kill_pipe {
    int ends[2];
};

#define KILL_PIPE_NONE ((struct kill_pipe){{-1, -1}})

int kill_pipe_open(struct kill_pipe *kill_pipe);
/* Aiming and arming are apart so that the caller can confirm the target in between.
 * Both may be called between fork and exec. */
int kill_pipe_set_group(const struct kill_pipe *kill_pipe, pid_t group);
int kill_pipe_enable(const struct kill_pipe *kill_pipe);
/* Closes it without firing. */
void kill_pipe_release(struct kill_pipe *kill_pipe);

/* Tries one on this process's own group, which must hold nothing else. Signals must be blocked. */
bool kill_pipe_works(void);
