/* Which ranks the others wait for in init_process_group or new_group. Every rank must make these
 * calls in the same order, so the hook numbers them. Without the hook, the store may know.
 *
 * The hook describes a group by the call's "name", its "backend", and its "ranks": null for all, or
 * else a list of [FIRST, LAST, STEP], which is empty if they are not known. */
#pragma once

#include "health/ranks/node_reports.h"

/* The number of the call in which it waits; 0 if it is in none. */
int late_ranks_waiting_in(const struct rank_state *rank);
/* The earliest "call" after node 0's `late_call` in which a rank waits, with a "report" if a rank
 * is known to be missing there. {} if there is no such call. */
json_t *late_ranks_report(const struct all_ranks *all);
