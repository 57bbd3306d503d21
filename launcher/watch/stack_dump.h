/* Where every rank is now, for `gpulaunch stacks`. It sends no signal: the hook's thread answers.
 * For a rank without the hook, it lists the processes from /proc. */
#pragma once

#include "launcher/watch/rank_watch.h"

struct stacks {
    json_t *seen; /* by local rank; NULL until they have been asked for */
    double due;
};

/* Call on every turn of the loop until it gives the text. */
char *stacks_gather(struct stacks *stacks, struct rank_watch *watch);
void stacks_forget(struct stacks *stacks);
