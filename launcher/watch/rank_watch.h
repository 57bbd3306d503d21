/* Watches one attempt's ranks: gathers what is known of them, warns, and says when the attempt
 * has failed. The judgements themselves are health/ranks/heartbeat.h's and
 * health/ranks/root_cause.h's. */
#pragma once

#include "health/ranks/heartbeat.h"
#include "health/ranks/oom.h"
#include "launcher/process/tmpdir.h"
#include "launcher/ranks/ranks.h"
#include "launcher/watch/hook_server.h"

/* An end that we decided, and no rank's death. */
struct sentence {
    const char *kind; /* NULL for none */
    const struct witness *who;
    char *message;
    int exit_code;
};

struct watch_state {
    const struct plan *plan;
    struct ranks *ranks;
    struct witness *witnesses;
    size_t count;
    const struct scratch *scratch;
    unsigned *touches; /* of each heartbeat file, at the last look */
    struct hook hook;
    struct heartbeat heartbeat;
    struct oom_counters oom;
    double began; /* by loop_now */
    double next_look;
    struct pulse_verdict pending; /* on a silent rank; it waits for the ranks' stacks */
    enum pulse suspicion;         /* of a stall or a hang, for launcher/watch/hang_check.h */
    double stacks_due;
    bool death_seen;         /* on this node */
    const char *store_death; /* how PyTorch's store was killed, or NULL */
    bool in_inquest;
    double inquest_began;
    struct sentence sentence;
};

/* Before the ranks start. Fills in the plan's hook. `watch` must stay in place. */
void watch_open(struct watch_state *watch, struct plan *plan, struct ranks *ranks,
                const struct scratch *scratch);
/* Call while the ranks run. Returns whether they must now be stopped. */
bool watch_step(struct watch_state *watch);
/* After a victim's death on another node: returns whether the ranks have had their say. */
bool watch_hear_out(struct watch_state *watch);
/* Brings the witnesses up to date with the hook, the heartbeat files and /proc. */
void watch_look(struct watch_state *watch);
void watch_ask_stacks(struct watch_state *watch);
/* Whether all that will answer have, or their time is up. */
bool watch_stacks_are_in(const struct watch_state *watch);
/* Seconds since this node's ranks last made progress; 0 after Ctrl-Z. */
double watch_stillness(const struct watch_state *watch);
/* Ends the attempt if a rank is waiting for a store that will never answer. */
void watch_store_gone(struct watch_state *watch);
/* Closes the evidence, just before the ranks are told to stop. */
void watch_freeze(struct watch_state *watch);
/* Brings the witnesses up to date with the ranks' processes. */
void watch_sync(struct watch_state *watch);
void watch_close(struct watch_state *watch);
