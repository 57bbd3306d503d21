/* Watches one attempt's ranks: samples them, gathers their stacks, warns, and says when the attempt
 * has failed. The rules are in health/ranks/heartbeat.h and health/ranks/blame.h. */
#pragma once

#include "base/cause.h"
#include "health/ranks/heartbeat.h"
#include "launcher/process/tmpdir.h"
#include "launcher/ranks/torch_store.h"
#include "launcher/watch/activity.h"
#include "launcher/watch/hook_server.h"

#define MOST_OUTSIDE_READS 16

/* A helper that runs py-spy, for a rank or a worker whose hook cannot send its stack. */
struct outside_read {
    struct helper helper;
    pid_t python; /* the rank's */
    pid_t pid;    /* the same, or one of its workers */
};

/* Its owner sets the first five members. It must stay in place. */
struct rank_watch {
    struct plan *plan;
    struct ranks *ranks;
    const struct store *store;
    struct tmpdir *tmpdir;
    struct strv settings; /* the ranks' variables and NCCL's settings, for advice */

    struct gpu_monitor monitor;
    struct hook hook;
    struct heartbeat heartbeat;
    long long oom_kills; /* at the start */
    double began;        /* by loop_now */
    struct loop_timer next_check;
    enum liveness pending;   /* a silent rank's end; handled once the ranks' stacks have arrived */
    enum liveness suspected; /* a stall or a hang, for launcher/watch/hang_check.c */
    double stacks_asked_at;
    struct outside_read reads[MOST_OUTSIDE_READS];
    size_t read_count;

    /* How the attempt fails. Each time is 0 until then. */
    double raised_at;        /* since when a rank that has raised is still running */
    struct activity saving;  /* measured from then on */
    bool death_seen;         /* on this node */
    double collecting_since; /* the other ranks' errors */
    double recorder_asked_at;
    struct cause abort_reason; /* if the launcher ends the ranks, and no rank has failed */
    bool aborted_children;     /* that reason is about the ranks of another launcher */
};

/* The OOM killer's kills so far: in our cgroup, or else on the machine. -1 if neither is known. */
long long oom_count(void);

/* Call before the ranks start. Fills in the plan's hook. */
void watch_open(struct rank_watch *watch);
/* Call when the ranks may run their script. No limit counts the time before that. */
void watch_begin(struct rank_watch *watch);
/* Call while the ranks run. Returns whether they must now be stopped. */
bool watch_step(struct rank_watch *watch);
/* After a rank has failed on any node. Its error may be secondary, so the other ranks get some time
 * to report theirs. Returns whether that time is over. */
bool watch_collect_errors(struct rank_watch *watch);
/* Resolves the reports of the ranks that have ended. Returns whether one has ended with an error,
 * without being told to stop, or is overdue. */
bool watch_any_failed(struct rank_watch *watch);
/* Ends the attempt for this reason, unless it has one already. `rank` is at fault, or is -1. */
void watch_abort(struct rank_watch *watch, enum cause_kind kind, int rank, const char *format, ...)
    PRINTF_LIKE(4, 5);
/* Call just before the ranks are told to stop. Further reports of the hook are ignored. */
void watch_freeze(struct rank_watch *watch);
void watch_close(struct rank_watch *watch);

struct peers watch_peers(const struct rank_watch *watch);
/* Of this node's ranks. After Ctrl-Z, both times are the present. */
struct last_progress watch_progress(const struct rank_watch *watch);

/* Updates the ranks from the hook, the heartbeat files and /proc. */
void watch_refresh(struct rank_watch *watch);
void watch_ask_stacks(struct rank_watch *watch);
/* Whether every rank that can send a stack has sent it, or the time is up. */
bool watch_has_stacks(struct rank_watch *watch);

/* Whether a rank waits for its peers with a propagating error, and no file is being saved. */
bool watch_has_hidden_error(struct rank_watch *watch);
/* Counts that error as the rank's failure, if it is one of this node's. */
void watch_fail_rank(struct rank_watch *watch, int number);
