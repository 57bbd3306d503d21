/* Where the ranks are, and which of them the others wait for. Pure, and linear in the ranks, since
 * one launcher judges those of all nodes while it keeps their links alive. */
#pragma once

#include "base/text.h"
#include "health/ranks/rank_state.h"

/* NULL if it cannot be told. */
const struct rank_state *hung_rank_find(const struct rank_state *ranks, size_t count);
/* Adds the ranks, grouped by stack. */
void hung_rank_describe_stacks(struct text *text, const struct rank_state *ranks, size_t count);
