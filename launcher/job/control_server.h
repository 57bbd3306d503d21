/* A job's control socket, which is also its lock. It serves only the job's own user.
 *
 *     {"ask": "stop"}      {"stopping": true}; the connection ends when the supervisor does
 *     {"ask": "stacks"}    {"stacks": TEXT}, or {"state"} if no ranks are running */
#pragma once

#include "launcher/records/record.h"
#include "launcher/watch/rank_watch.h"

/* A job whose socket cannot be made runs without. It stays open until this process exits. */
struct control *control_open(const char *job_id);
void control_set_state(struct control *control, enum job_state state);
/* On every turn of the loop while the ranks run: gathers stacks for those who asked. */
void control_step(struct control *control, struct rank_watch *watch);
