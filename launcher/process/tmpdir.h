/* An attempt's private temporary folder: the hook, the heartbeat files and the error files.
 *
 * A thread of its own reads the heartbeat files, and makes again whatever a cleaner has removed. A
 * lock on the folder shows that its job lives, so the next launch can remove what a total kill
 * left, and systemd-tmpfiles keeps away. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct tmpdir_spec {
    char *const *env;
    const char *job_id;
    int attempt;
    size_t ranks;
    bool wants_hook, wants_errors;
    double interval; /* of the heartbeats */
};

/* Each is NULL if it is not there. */
struct tmpdir_paths {
    const char *path, *hook_folder, *error_folder;
};

struct tmpdir;

/* Takes the first of TMPDIR, /tmp, /var/tmp and /dev/shm that answers and has room. NULL if none
 * does: the job goes on. */
struct tmpdir *tmpdir_open(const struct tmpdir_spec *spec, struct tmpdir_paths *paths);
char *tmpdir_heartbeat_file(const char *path, int local_rank);
/* A count that grows when this rank touches its heartbeat file. Takes NULL. */
unsigned tmpdir_touches(const struct tmpdir *tmpdir, size_t local_rank);
/* Whether a touch could be going unseen, since the folder does not answer. Takes NULL. */
bool tmpdir_is_stalled(const struct tmpdir *tmpdir);
/* Removes it, and waits for that for a second at most, without the loop. Takes NULL. */
void tmpdir_close(struct tmpdir *tmpdir);
/* Removes this user's folders on this host whose jobs are dead. It may block. */
void tmpdir_prune(char *const *env);
