/* `gpulaunch clean`: shows the leftovers of health/leftovers/leftovers.h, and after a yes kills
 * those very processes, each known by its pid and start time, and sees the memory come back. */
#pragma once

#include "base/proc.h"
#include "launcher/config/config.h"

int cleanup_read_pids(struct pids *named, const struct config *config, struct error *err);
/* Runs in the supervisor. Gives 1 if a leftover is still there, or its memory is. */
int cleanup_run(const struct config *config);
