/* The job's private temporary folder. A lock on the folder shows that its job lives, so the next
 * launch can remove what a total kill left, and systemd-tmpfiles keeps away. */
#pragma once

/* Tries TMPDIR, /tmp, /var/tmp and /dev/shm. NULL if none can be written: the job goes on. */
const char *scratch_make(const char *job_id, char *const *env);
void scratch_remove(void);
/* Removes this user's folders on this host whose jobs are dead. */
void scratch_prune(char *const *env);
