/* The reservations and the queue of this host at one moment, as the rules take them. */
#pragma once

#include "launcher/gpus/reservation.h"
#include "launcher/queue/rules.h"

#define AUTO_SNAPSHOT __attribute__((cleanup(snapshot_free)))

struct snapshot {
    struct reservations reserved;
    uint32_t view;
    struct tickets tickets; /* of that view, without jobs that have just got their GPUs */
    struct queue_facts facts;
};

struct snapshot snapshot_take(const struct inventory *inventory, char *const *env);
void snapshot_free(struct snapshot *snapshot);
/* A number that changes when a reservation or a ticket does. `owners` is replaced by the names of
 * the sockets that say who has reserved what. */
uint64_t snapshot_checksum(struct strv *owners);
/* A GPU beyond the first QUEUE_GPUS has no bit, and so is not kept for anyone. */
uint64_t snapshot_bits(const struct inventory *inventory, const struct gpu_set *gpus);
