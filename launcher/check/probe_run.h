/* Runs one probe of health/probe/probe.h. All of its processes have ended when it returns. */
#pragma once

#include "health/probe/probe.h"

struct probe_result probe_run(const struct probe_plan *plan);
