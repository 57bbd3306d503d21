/* A launch and `check`, with --hosts or --hostfile. Each returns the exit code, or -1. */
#pragma once

#include "launcher/config/config.h"
#include "launcher/records/result_file.h"

/* On this machine it is a job with no ranks, whose record follows that of the first host. */
int launch_on_hosts(const struct config *config, struct error *err);
/* Call it in the supervisor. `python` and `junit` may be NULL. */
int check_on_hosts(const struct config *config, const char *python, struct result_file *junit,
                   struct error *err);
