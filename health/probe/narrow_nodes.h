/* Finds the node at fault, by a number of probes that grows with the logarithm of the nodes. Pure.
 */
#pragma once

#include <stdbool.h>

/* The nodes from `first` to before `end`, without `except`, which may be -1. */
struct node_set {
    int first;
    int end;
    int except;
};

static inline bool node_set_has(struct node_set set, int node)
{
    return node >= set.first && node < set.end && node != set.except;
}

/* All `nodes` together are bad. Gives the one without which the rest are sound, or -1. Every set
 * that it asks about has two nodes or more. */
int narrow_nodes(int nodes, bool (*is_bad)(void *context, struct node_set set), void *context);
