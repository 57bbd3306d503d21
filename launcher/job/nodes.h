/* The steps of a launch that involve the other nodes. */
#pragma once

#include "launcher/job/state.h"

/* How the endpoint answers each kind of post: a server_reducer. */
json_t *nodes_reduce(const char *key, const json_t *posts);
/* Makes this node a cluster of one. */
void nodes_open(struct job *job);
/* Connects to the other nodes, unless it is connected or the job has one node. It does not wait. */
void nodes_meet(struct job *job, int ranks);
/* After a step has failed before the ranks started. If that was only because another node stopped
 * the round, takes the round's result as the attempt's, and returns 0. Else returns -1. */
int nodes_take_result(struct job *job, struct error *err);
/* Tells the other nodes why this one cannot continue, so that they do not wait for it. */
void nodes_leave(struct job *job, const struct error *why);
