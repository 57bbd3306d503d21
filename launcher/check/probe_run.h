/* Runs one probe of health/probe/probe.h to its verdict. All of its processes are gone on return.
 */
#pragma once

#include "health/probe/probe.h"

struct probe_result probe_run(const struct probe_plan *plan);
