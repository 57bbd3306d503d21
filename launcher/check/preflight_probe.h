/* The all-reduce of the check before the start, with what is tried when it does not pass. */
#pragma once

#include "health/probe/probe.h"
#include "launcher/job/state.h"

/* Where a setting is known to cure a failure and was not applied, adds that to its text. */
struct probe_result preflight_probe(struct job *job, struct probe_plan *plan,
                                    const json_t *libraries);
