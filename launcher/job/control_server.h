/* A job's control socket, which is also its lock. It serves only the job's own user. It is an
 * abstract socket, which needs no shared folder and ends with its holder.
 *
 *     {"ask": "stop"}      {"stopping": true}; the connection ends when the supervisor does
 *     {"ask": "stacks"}    {"stacks": TEXT}, or {"state"} if no ranks are running
 *     {"ask": "show"}      {"performance", "usage", "time"}, as in the record */
#pragma once

#include "launcher/records/record.h"
#include "launcher/watch/rank_watch.h"

/* If the socket cannot be made, the job runs without it. It stays open until this process exits,
 * and `record` must stay in place for as long. `show` gives the answer to that question. */
struct control *control_open(const struct record *record, json_t *(*show)(void *), void *context);
/* On every turn of the loop while the ranks run: gathers stacks for those who asked. */
void control_step(struct control *control, struct rank_watch *watch);
/* The two halves of control_step, for a job whose ranks are on other hosts. */
bool control_wants_stacks(struct control *control);
void control_answer_stacks(struct control *control, const char *text);
