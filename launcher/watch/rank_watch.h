/* Watches one attempt's ranks: gathers what is known of them, warns, and says when the attempt
 * has failed. The judgements themselves are health/ranks/heartbeat.h's and
 * health/ranks/root_cause.h's. */
#pragma once

#include "base/cause.h"
#include "health/ranks/oom.h"
#include "launcher/process/tmpdir.h"
#include "launcher/ranks/ranks.h"
#include "launcher/watch/hook_server.h"

struct rank_watch {
    const struct plan *plan;
    struct ranks *ranks;
    struct rank_state *states;
    size_t count;
    const struct tmpdir *tmpdir;
    unsigned *touches; /* of each heartbeat file, at the last look */
    struct hook hook;
    struct heartbeat heartbeat;
    struct oom_counters oom;
    double began; /* by loop_now */
    double next_look;
    struct liveness_change pending; /* on a silent rank; it waits for the ranks' stacks */
    enum liveness suspicion;        /* of a stall or a hang, for launcher/watch/hang_check.h */
    double stacks_due;
    bool death_seen;         /* on this node */
    const char *store_death; /* how PyTorch's store was killed, or NULL */
    bool collecting_errors;
    double collecting_since;
    struct cause abort_reason; /* if the launcher ends the ranks, and no rank has failed */
};

/* Before the ranks start. Fills in the plan's hook. `watch` must stay in place. */
void watch_open(struct rank_watch *watch, struct plan *plan, struct ranks *ranks,
                const struct tmpdir *tmpdir);
/* Call while the ranks run. Returns whether they must now be stopped. */
bool watch_step(struct rank_watch *watch);
/* After a victim's death on another node: returns whether the ranks have had their say. */
bool watch_collect_errors(struct rank_watch *watch);
/* Brings the witnesses up to date with the hook, the heartbeat files and /proc. */
void watch_look(struct rank_watch *watch);
void watch_ask_stacks(struct rank_watch *watch);
/* Whether all that will answer have, or their time is up. */
bool watch_stacks_are_in(const struct rank_watch *watch);
/* Seconds since this node's ranks last made progress; 0 after Ctrl-Z. */
double watch_stillness(const struct rank_watch *watch);
/* Ends the attempt for this reason, unless it has one. `rank` is the one at fault, or -1. */
void watch_abort(struct rank_watch *watch, enum cause_kind kind, int rank, const char *format, ...)
    PRINTF_LIKE(4, 5);
/* Whether a rank has ended with an error, without being told to stop. */
bool watch_any_failed(struct rank_watch *watch);
/* Ends the attempt if a rank is waiting for a store that will never answer. */
void watch_store_gone(struct rank_watch *watch);
/* Closes the evidence, just before the ranks are told to stop. */
void watch_freeze(struct rank_watch *watch);
/* Brings the witnesses up to date with the ranks' processes. */
void watch_sync(struct rank_watch *watch);
void watch_close(struct rank_watch *watch);
