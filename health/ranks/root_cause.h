/* Which rank caused a failure. Pure.
 *
 * The first rank to exit is often a victim, so in this order:
 *   1. the rank whose own failure began first; an echo of a peer's failure is none;
 *   2. a rank that left while the others still needed it;
 *   3. the rank that the others timed out waiting for;
 *   4. the first echo. */
#pragma once

#include "health/ranks/rank_state.h"

enum root_cause_kind { RANK_FAILED, RANK_LEFT, RANK_AWAITED };

struct root_cause {
    const struct rank_state *who; /* NULL if no rank has failed */
    enum root_cause_kind kind;
};

/* The witnesses must be as they were when the ranks were told to stop, but for their status. */
struct root_cause root_cause_find(const struct rank_state *ranks, size_t count);
/* For how many seconds after the first death it is worth holding the stop back, to hear more. */
double root_cause_delay(const struct rank_state *ranks, size_t count);
/* Whether all failures among these ranks are echoes, so that the cause may be on another node. */
bool root_cause_is_elsewhere(const struct rank_state *ranks, size_t count);
/* As root_cause_delay, when the first death was such an echo on another node. */
double root_cause_delay_after_secondary(const struct rank_state *ranks, size_t count);
/* `fewest` is rank_state_fewest_launched's. */
enum secondary_error rank_secondary_error(const struct rank_state *rank, const json_t *fewest);
