/* What ps and clean both need to know: the GPUs, who holds them, and who is a leftover. It runs in
 * a supervisor with no job, which may therefore wait for /proc or a directory server. */
#pragma once

#include "health/leftovers/process_table.h"
#include "launcher/config/config.h"

#define AUTO_INQUIRY __attribute__((cleanup(inquiry_free)))

struct inquiry {
    struct inventory inventory;
    struct roster roster;
};

/* Orphaned ranks, if there are any, are watched for `seconds`. With ROSTER_MARKED, large processes
 * are still read if those do not explain the GPUs' memory. Fails only on a stop signal. */
int inquiry_make(struct inquiry *inquiry, const struct config *config, enum roster_depth depth,
                 double seconds, struct error *err);
/* Memory in use that NVML does not list under a process that is here, nor a display server. */
int64_t inquiry_unexplained(const struct inquiry *inquiry, const struct gpu *gpu);
struct label inquiry_user(uid_t uid);
void inquiry_free(struct inquiry *inquiry);
/* Prints on standard output, with nothing in it that can control the terminal. */
void inquiry_print(const char *text);
