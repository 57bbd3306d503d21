/* Which rank caused a failure. It does no I/O.
 *
 * The first rank to exit often failed because of another. So the cause is, in this order:
 *   1. the rank whose own failure began first; secondary errors do not count;
 *   2. a rank that left while the others still needed it;
 *   3. the rank that the others timed out waiting for;
 *   4. the first rank with a secondary error. */
#pragma once

#include "health/ranks/rank_state.h"

enum root_cause_kind { RANK_FAILED, RANK_LEFT, RANK_AWAITED };

struct root_cause {
    const struct rank_state *who; /* NULL if no rank has failed */
    enum root_cause_kind kind;
};

/* The states must be those from when the ranks were told to stop, except for `status`. */
struct root_cause root_cause_find(const struct rank_state *ranks, size_t count);
/* Seconds to wait after the first failure before stopping the ranks, to collect their errors. */
double root_cause_delay(const struct rank_state *ranks, size_t count);
/* Whether all failures among these ranks are secondary, so the cause may be on another node. */
bool root_cause_is_elsewhere(const struct rank_state *ranks, size_t count);
/* As root_cause_delay, when the first failure was a secondary error on another node. */
double root_cause_delay_after_secondary(const struct rank_state *ranks, size_t count);
/* `fewest` is from rank_state_fewest_launched. */
enum secondary_error rank_secondary_error(const struct rank_state *rank, const json_t *fewest);
