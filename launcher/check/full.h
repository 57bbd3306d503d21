/* `gpulaunch check`: gathers the facts through helpers, has them judged, and reports. */
#pragma once

#include "launcher/config/config.h"

/* Runs in the supervisor. */
int full_check_run(const struct config *config);
