/* An attempt's private temporary folder: the hook, the heartbeat files and the error files.
 *
 * A thread of its own reads the heartbeat files, and makes again whatever a cleaner has removed. A
 * lock on the folder shows that its job lives, so the next launch can remove what a total kill
 * left, and systemd-tmpfiles keeps away. */
#pragma once

#include "launcher/ranks/environment.h"

struct tmpdir;

/* Takes the first of TMPDIR, /tmp, /var/tmp and /dev/shm that answers and has room, and fills in
 * the plan's paths. NULL if none does: the job goes on. `number` is the attempt's. */
struct tmpdir *tmpdir_open(struct plan *plan, int number);
/* A count that grows when this rank touches its heartbeat file. Takes NULL. */
unsigned tmpdir_touches(const struct tmpdir *tmpdir, size_t local_rank);
/* Whether a touch could be going unseen, since the folder does not answer. Takes NULL. */
bool tmpdir_is_stalled(const struct tmpdir *tmpdir);
/* Removes the open one, if any. It waits for that for a second at most, without the loop. */
void tmpdir_close(void);
/* Removes this user's folders on this host whose jobs are dead. It may block. */
void tmpdir_prune(char *const *env);
