/* The one table of this node's ranks in an attempt, and the writer of their processes' states.
 *
 * First come the ranks that we start. After them come the children: the ranks that another launcher
 * starts below ours, such as torchrun, accelerate or deepspeed under exec, Lightning, or mp.spawn.
 * The same rules judge both kinds. We know the children only from their hooks, and their own
 * launcher stays in charge of them. */
#pragma once

#include "health/ranks/rank.h"
#include "launcher/ranks/capture.h"

/* The array never moves, and neither do our ranks in it. The children are ordered by rank, so they
 * move when one is added or forgotten. */
struct ranks {
    struct rank *items;
    int count; /* of ours, so FOR_EACH visits those */
    struct rank *children, *end;
};

/* All of the environment that a rank starts with. */
struct strv ranks_environment(const struct plan *plan, const struct rank_spec *spec);
/* On failure, the ranks that did start are still running. */
int ranks_start(struct ranks *ranks, const struct plan *plan, struct capture *capture,
                struct error *err);
/* Call just before the ranks are told to stop. The children then count as ended. */
void ranks_mark_stopped(struct ranks *ranks);
void ranks_free(struct ranks *ranks);

struct rank_list ranks_all(const struct ranks *ranks);
struct rank_list ranks_ours(const struct ranks *ranks);
struct rank_list ranks_children(const struct ranks *ranks);
/* The ranks that train: the children while they run, or else ours. */
struct rank_list ranks_training(const struct ranks *ranks);

/* These three are about our ranks. */
int ranks_running(const struct ranks *ranks);
struct numbers ranks_pids(const struct ranks *ranks);
/* For --report. */
json_t *ranks_as_json(const struct ranks *ranks);

/* NULL if no child is that running process. */
struct rank *ranks_find_child(const struct ranks *ranks, pid_t pid);
/* Adds a process, or gives it another number. It does nothing if there are too many. */
void ranks_add_child(struct ranks *ranks, struct rank *parent, pid_t pid, int number);
/* The connection of this process's hook has ended. */
void ranks_disconnect(struct ranks *ranks, pid_t pid);
/* Whether the first of our ranks to fail did so only because a child had failed. */
bool ranks_children_explain(const struct ranks *ranks);
