/* Binary searches for the GPUs, nodes or settings that matter. Each step costs a probe. Subsets are
 * bit masks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline uint64_t subset_first(size_t count)
{
    return count < 64 ? (UINT64_C(1) << count) - 1 : UINT64_MAX;
}

/* A small subset for which `holds` is true. It must be true for all `count` items, and stay true
 * when items are added to a subset. Earlier items are preferred. Above 64 items it gives all. */
uint64_t subset_smallest(size_t count, bool (*holds)(void *context, uint64_t subset),
                         void *context);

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

/* Given that all `nodes` together fail, returns the one without which the rest pass, or -1. Every
 * set that it tests has two nodes or more. */
int narrow_nodes(int nodes, bool (*is_bad)(void *context, struct node_set set), void *context);
