/* Runs a job, for run and exec. */
#pragma once

#include "launcher/config/config.h"

/* The commands `run` and `exec`. Returns the exit code, or -1. */
int launch(const struct config *config, struct error *err);

struct job;

/* The same, but `run` takes the place of the steps between the first and the report. It fills
 * job->cause, or fails if the ranks could not be started. */
int launch_with(const struct config *config, int (*run)(struct job *, struct error *),
                struct error *err);
