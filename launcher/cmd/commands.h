/* The commands. Each gets the validated configuration, and returns the exit code, or -1. */
#pragma once

#include "launcher/config/config.h"

/* Also exec. */
int command_run(const struct config *config, struct error *err);
int command_check(const struct config *config, struct error *err);
int command_ps(const struct config *config, struct error *err);
int command_logs(const struct config *config, struct error *err);
int command_stacks(const struct config *config, struct error *err);
int command_stop(const struct config *config, struct error *err);
int command_clean(const struct config *config, struct error *err);
