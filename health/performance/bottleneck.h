/* What holds a job back, from the usage that each of its nodes reports. It does no I/O.
 *
 * A node's usage is {"ranks": [...], "gpus": [...], "cpus", "local_ranks", "world_size"};
 * docs/reference.md has the rows. */
#pragma once

#include "base/json.h"
#include "health/performance/samples.h"

/* Beyond this many ranks, each node shows only its own. */
#define MOST_RANKS_SHARED 64

/* "data", "cpu", "gc" and "throttle". */
extern const char *const bottleneck_causes[CAUSE_COUNT];

/* From the array of usages, any of which may be null: {"bottleneck": null or {...}}, and for a
 * small job also the "ranks" and "gpus" of all nodes. */
json_t *bottleneck_find(const json_t *usages);
