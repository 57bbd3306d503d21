/* Finds a rank that the others wait for. It does no I/O.
 *
 * The hooks of all ranks look at their training threads at the same instants. A rank is compared
 * with the job's median rank, the reference, and two things must hold. It is behind, having
 * launched fewer collectives. And it is at some line more often, or waits less. Neither is enough
 * alone: a small delay leaves a rank behind for a whole backward pass, and on NCCL any line may be
 * the one that waits for the GPU. */
#pragma once

#include "base/json.h"

#define LOOKS_KEPT 512

/* The latest looks at one rank, oldest first. */
struct looks {
    struct look {
        int64_t instant, launched, step;
        uint32_t place; /* a checksum of `text`, or 0 where the thread is seen to wait */
        char text[108]; /* "train.py:28 in augment"; empty in another node's looks */
    } *items;
    size_t count;
};

struct delay {
    double share; /* of the time that the reference waits for it; -1 if they cannot be compared */
    const char *place; /* the line with the largest part of that, or NULL; it is in the looks */
};

/* Takes an array of [INSTANT, LAUNCHED, STEP, PLACE], from the hook or from looks_to_json. */
void looks_add(struct looks *looks, const json_t *rows);
json_t *looks_to_json(const struct looks *looks);
void looks_free(struct looks *looks);
/* A shallow copy of the median rank's looks; of two, those of the one that is ahead. */
struct looks looks_median(const struct looks *all, size_t count);
/* `ranks` is the size of the job. The share is 0 unless it is well beyond chance. */
struct delay straggler_judge(const struct looks *own, const struct looks *reference, int ranks);
