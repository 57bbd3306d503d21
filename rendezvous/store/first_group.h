/* Which ranks have not come to init_process_group, as far as the store can see. On gloo, each rank
 * sets a key that ends in its number, and waits for those of the others. NCCL leaves no such keys,
 * and those of later groups do not show the ranks' global numbers. */
#pragma once

#include "base/json.h"
#include "base/text.h"
#include "rendezvous/store/table.h"

struct first_group {
    int world_size;
    struct label prefix; /* of its keys */
};

/* Whether this waiter misses a rank's key. If so, the prefix is kept. */
bool first_group_note_wait(struct first_group *group, const struct waiter *waiter);
/* The ranks whose keys are not set, as an array. It is empty if nobody waits for them. */
json_t *first_group_absent(const struct first_group *group, const struct store_table *table);
