/* Where the ranks are, and which of them the others wait for. Pure, and linear in the ranks, since
 * one launcher judges those of all nodes while it keeps their links alive. */
#pragma once

#include "base/text.h"
#include "health/ranks/rank_state.h"

/* NULL if it cannot be told. */
const struct witness *straggler_find(const struct witness *ranks, size_t count);
/* Adds the ranks, grouped by stack. */
void straggler_describe_stacks(struct text *text, const struct witness *ranks, size_t count);
