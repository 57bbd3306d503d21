#include "base/kill_pipe.h"

#include "base/alloc.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

int tripwire_open(struct tripwire *wire)
{
    *wire = TRIPWIRE_NONE;
    return pipe2(wire->ends, O_CLOEXEC);
}

static int set_on_both_ends(const struct tripwire *wire, int command, int value)
{
    int first = fcntl(wire->ends[0], command, value);
    int second = fcntl(wire->ends[1], command, value);
    return first < 0 || second < 0 ? -1 : 0;
}

/* gVisor fires as soon as O_ASYNC is set on a writable end, so that comes before there is an owner.
 * Until it is armed, the wire carries a signal that does nothing. */
int tripwire_aim(const struct tripwire *wire, pid_t group)
{
    if (set_on_both_ends(wire, F_SETSIG, SIGURG) < 0 ||
        set_on_both_ends(wire, F_SETFL, O_ASYNC) < 0)
        return -1;
    return set_on_both_ends(wire, F_SETOWN, -group);
}

int tripwire_arm(const struct tripwire *wire)
{
    return set_on_both_ends(wire, F_SETSIG, SIGKILL);
}

void tripwire_release(struct tripwire *wire)
{
    if (wire->ends[0] >= 0 || wire->ends[1] >= 0)
        set_on_both_ends(wire, F_SETFL, 0);
    close_at(&wire->ends[0]);
    close_at(&wire->ends[1]);
}

static bool fires_when_closing(int end)
{
    sigset_t harmless;
    sigemptyset(&harmless);
    sigaddset(&harmless, SIGURG);
    struct tripwire wire;
    if (tripwire_open(&wire) < 0)
        return false;
    if (tripwire_aim(&wire, getpid()) == 0)
        close_at(&wire.ends[end]);
    bool fired = sigtimedwait(&harmless, NULL, &(struct timespec){0}) == SIGURG;
    tripwire_release(&wire);
    return fired;
}

bool tripwire_works(void)
{
    return fires_when_closing(0) && fires_when_closing(1);
}
