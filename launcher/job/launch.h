/* A job's attempts, one after another: the check, the ranks, and whether to go again. */
#pragma once

#include "launcher/job/state.h"

/* Fills job->outcome. Fails if an attempt could not be started. */
int restarts_run(struct job *job, struct error *err);
