/* Which ranks the others wait for in init_process_group or new_group. Every rank must make these
 * calls in the same order, so the hook numbers them. Without the hook, the store may know. */
#pragma once

#include "health/ranks/node_reports.h"

/* The number of the call in which it waits; 0 if it is in none. */
int late_ranks_waiting_in(const struct rank_state *rank);
/* {"report": TEXT, "call": N} for the earliest call in which a rank waits, or {} if no rank is
 * known to be missing there. */
json_t *late_ranks_report(const struct all_ranks *all);
