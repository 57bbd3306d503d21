/* After processes have ended: did their GPU memory come back? */
#pragma once

#include "base/proc.h"
#include "health/gpus/inventory.h"

/* The driver needs a moment. Calls `is_pending` until it gives false, for a few seconds at most,
 * or until a stop signal comes. Gives its last answer. */
bool memory_await_release(bool (*is_pending)(void *context), void *context);
/* For the end of an attempt. Warns about memory that is still in use. */
void memory_confirm_release(const struct gpu_set *gpus, const struct pids *ranks, char *const *env,
                            double timeout);
