/* The one rule for a part that falls behind others of its kind: a GPU, a pair, a port or a node. */
#pragma once

#include "base/text.h"

struct sibling {
    struct label kind; /* only those with the same text are compared */
    double value;      /* more is better; negative if it was not measured */
    /* The results. */
    double usual; /* the median of its kind, and the higher of two in the middle */
    bool is_behind;
};

/* Marks those below `least` times the usual value, and returns how many they are. */
size_t siblings_judge(struct sibling *items, size_t count, double least);
