/* Writes one job's record on a thread, so that a stuck home folder holds up nothing else. The
 * thread also prunes, makes the record again if it is removed, and rewrites it every minute as a
 * sign of life. */
#pragma once

#include "base/json.h"

/* The first call starts the thread. A failure costs one warning. */
void record_write(const json_t *record, char *const *env);
/* Waits, in the supervisor's loop and for a few seconds at most, until the last one is written. */
void record_flush(void);
