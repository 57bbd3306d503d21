#include "base/kill_pipe.h"

#include "base/common.h"

int kill_pipe_open(struct kill_pipe *kill_pipe)
{
    *kill_pipe = KILL_PIPE_NONE;
    return pipe2(kill_pipe->ends, O_CLOEXEC);
}

static int set_on_both_ends(const struct kill_pipe *kill_pipe, int command, int value)
{
    int first = fcntl(kill_pipe->ends[0], command, value);
    int second = fcntl(kill_pipe->ends[1], command, value);
    return first < 0 || second < 0 ? -1 : 0;
}

/* gVisor sends the signal as soon as O_ASYNC is set on a writable end, so set the owner last. Until
 * kill_pipe_enable, the signal is the harmless SIGURG. */
int kill_pipe_set_group(const struct kill_pipe *kill_pipe, pid_t group)
{
    if (set_on_both_ends(kill_pipe, F_SETSIG, SIGURG) < 0 ||
        set_on_both_ends(kill_pipe, F_SETFL, O_ASYNC) < 0)
        return -1;
    return set_on_both_ends(kill_pipe, F_SETOWN, -group);
}

int kill_pipe_enable(const struct kill_pipe *kill_pipe)
{
    return set_on_both_ends(kill_pipe, F_SETSIG, SIGKILL);
}

void kill_pipe_release(struct kill_pipe *kill_pipe)
{
    if (kill_pipe->ends[0] >= 0 || kill_pipe->ends[1] >= 0)
        set_on_both_ends(kill_pipe, F_SETFL, 0);
    close_at(&kill_pipe->ends[0]);
    close_at(&kill_pipe->ends[1]);
}

static bool signals_when_closed(int end)
{
    sigset_t harmless;
    sigemptyset(&harmless);
    sigaddset(&harmless, SIGURG);
    struct kill_pipe kill_pipe;
    if (kill_pipe_open(&kill_pipe) < 0)
        return false;
    if (kill_pipe_set_group(&kill_pipe, getpid()) == 0)
        close_at(&kill_pipe.ends[end]);
    bool signalled = sigtimedwait(&harmless, NULL, &(struct timespec){0}) == SIGURG;
    kill_pipe_release(&kill_pipe);
    return signalled;
}

bool kill_pipe_works(void)
{
    return signals_when_closed(0) && signals_when_closed(1);
}
