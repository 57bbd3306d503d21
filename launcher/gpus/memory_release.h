/* After the job's processes are gone: did their GPU memory come back? */
#pragma once

#include "launcher/job/state.h"

/* Waits a few seconds for the driver, and warns of what stays. */
void gpu_memory_confirm(const struct job *job);
