/* What the other nodes mean for one attempt of a launch. */
#pragma once

#include "launcher/check/multinode.h"
#include "launcher/job/state.h"
#include "launcher/watch/rank_watch.h"

/* Runs the check between the nodes, and gives the job its interfaces. */
int cluster_prepare_attempt(struct job *job, const struct site *site, struct error *err);
/* Node 0 takes the store's port, and all nodes learn it. */
int cluster_take_seat(struct cluster *cluster, struct membership *membership, struct port *port,
                      bool listening, struct error *err);
/* Call while the ranks run. It tells the others of a failure here, and returns whether one
 * elsewhere means that the ranks must now be stopped. */
bool cluster_sync_failure(struct cluster *cluster, struct rank_watch *watch);
/* Waits for a place in the next round, as a queued job if that takes long. Gives 1 if it has given
 * up its GPUs meanwhile, as it does with --wait under c10d. */
int cluster_join(struct job *job, struct error *err);
