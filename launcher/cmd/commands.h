/* The commands. Each gets the validated configuration, and returns the exit code, or -1. */
#pragma once

#include "launcher/config.h"

int command_run(const struct config *config, struct error *err);
int command_check(const struct config *config, struct error *err);
