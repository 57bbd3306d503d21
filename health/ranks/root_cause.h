/* Which rank caused a failure. Pure.
 *
 * The first rank to exit is often a victim, so in this order:
 *   1. the rank whose own failure began first; an echo of a peer's failure is none;
 *   2. a rank that left while the others still needed it;
 *   3. the rank that the others timed out waiting for;
 *   4. the first echo. */
#pragma once

#include "health/known_errors.h"
#include "health/ranks/rank_state.h"

enum guilt { GUILT_FAILED, GUILT_LEFT, GUILT_AWAITED };

struct blame {
    const struct witness *who; /* NULL if no rank has failed */
    enum guilt guilt;
};

/* The witnesses must be as they were when the ranks were told to stop, but for their status. */
struct blame blame_find(const struct witness *ranks, size_t count);
/* For how many seconds after the first death it is worth holding the stop back, to hear more. */
double blame_patience(const struct witness *ranks, size_t count);
/* Whether all failures among these ranks are echoes, so that the cause may be on another node. */
bool blame_lies_elsewhere(const struct witness *ranks, size_t count);
/* As blame_patience, when the first death was such an echo on another node. */
double blame_patience_for_echo(const struct witness *ranks, size_t count);
/* `fewest` is witness_fewest_launched's. */
enum echo blame_echo(const struct witness *rank, const json_t *fewest);
