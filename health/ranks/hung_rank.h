/* Where the ranks are, and which of them the others wait for. It does no I/O. It must take linear
 * time, because one launcher checks the ranks of all nodes and also keeps their links alive. */
#pragma once

#include "base/text.h"
#include "health/ranks/rank_state.h"

/* NULL if unknown. */
const struct rank_state *hung_rank_find(const struct rank_state *ranks, size_t count);
/* Adds the ranks, grouped by stack. */
void hung_rank_describe_stacks(struct text *text, const struct rank_state *ranks, size_t count);
