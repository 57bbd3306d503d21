/* All that runs below the supervisor: ranks, our helpers, and the strays that it adopts as a
 * subreaper. Signals follow the rule of base/kill_children.h. */
#pragma once

#include "base/proc.h"
#include "base/spawn.h"

enum role { ROLE_RANK, ROLE_HELPER };

struct orphan_count {
    int rank_descendants; /* left by a rank that we told to stop, as by a shell wrapper */
    int orphans;          /* any other that is neither a rank nor a helper */
    bool runnable;        /* one of the strays waits for a CPU or a disk */
};

/* `child` must stay in place until children_forget. */
int children_spawn(const struct spawn *spawn, enum role role, struct child *child,
                   struct error *err);
/* Kills it first if it still runs. */
void children_forget(struct child *child);
/* Whether a child that we started, and so have a tripwire on, leads this group. */
bool children_leads(pid_t group);
/* Until children_reset, `ended` hears of each stray that is reaped. */
void children_on_orphan_end(void (*ended)(void *context, pid_t pid, int status), void *context);
/* Reaps all that has ended, `first` before the others. */
void children_reap(pid_t first);

/* To each running rank's own pid. */
void children_signal_ranks(int signal);
/* To the groups of the ranks, and of whatever they started. */
void children_signal_job(int signal);
/* Asks the ranks to stop with `signal`. */
void children_stop_ranks(int signal);
/* Sends SIGTERM to the strays that no stop signal has reached yet. */
void children_stop_orphans(int signal_of_ranks, bool only_descendants);
/* Whether it is a filter such as tee, which has yet to pass something on. */
bool children_filter_has_output(const struct proc *proc);
/* SIGKILL for all, helpers too. Repeat it while children_remain. */
void children_kill(void);
bool children_remain(void);
/* Names what SIGKILL has not ended, and from then on leaves it out of every count. */
void children_abandon(void);
bool children_any_abandoned(void);
/* Forgets who was told to stop, for the next attempt. */
void children_reset(void);

struct orphan_count children_count_orphans(void);
void children_describe_orphans(struct text *text);
/* The living strays, and if asked the ranks, with all that is below them; parents first. */
struct proc *children_list(bool with_ranks, size_t *count);
