/* One run of the ranks: start them, follow the lifecycle until nothing is left, record the end. */
#pragma once

#include "launcher/job/state.h"

/* Fills job->outcome. Fails only if the ranks could not be started. */
int attempt_run(struct job *job, struct error *err);
/* For --dry-run: one shell line for each rank, on standard output. */
int attempt_print_plan(struct job *job, struct error *err);
