/* A tripwire makes the kernel SIGKILL a process group when this process dies, however it dies.
 *
 * It is a pipe with both ends held here and both set to signal the group. Whichever end closes
 * first fires the other. The kernel remembers the group itself, not its number, so a later owner
 * of the number is never hit. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct tripwire {
    int ends[2];
};

#define TRIPWIRE_NONE ((struct tripwire){{-1, -1}})

int tripwire_open(struct tripwire *wire);
/* Aiming and arming are apart so that the caller can confirm the target in between.
 * Both may be called between fork and exec. */
int tripwire_aim(const struct tripwire *wire, pid_t group);
int tripwire_arm(const struct tripwire *wire);
/* Closes it without firing. */
void tripwire_release(struct tripwire *wire);

/* Tries one on this process's own group, which must hold nothing else. Signals must be blocked. */
bool tripwire_works(void);
