/* A job's control socket, which is also its lock. It serves only the job's own user.
 *
 *     {"ask": "stop"}      {"stopping": true}; the connection ends when the supervisor does
 *     {"ask": "stacks"}    {"stacks": TEXT}, or {"state"} if no ranks are running */
#pragma once

#include "launcher/watch/rank_watch.h"

/* A job whose socket cannot be made runs without. It stays open until this process exits. */
void control_open(const char *job_id);
/* `state` must be a constant. */
void control_set_state(const char *state);
/* On every turn of the loop while the ranks run: gathers stacks for those who asked. */
void control_step(struct rank_watch *watch);
