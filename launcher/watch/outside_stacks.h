/* Stacks of the ranks and workers whose hook cannot give one, from helpers that run py-spy. */
#pragma once

#include "health/ranks/rank_state.h"
#include "launcher/process/helper.h"
#include "launcher/ranks/environment.h"

#define MOST_OUTSIDE_READS 16

struct outside_read {
    struct helper helper;
    pid_t rank; /* its Python */
    pid_t pid;  /* the same, or one of its workers */
    bool done;
};

struct outside_stacks {
    struct outside_read reads[MOST_OUTSIDE_READS];
    size_t count;
};

/* Does nothing if that rank has a read already. `stacks` must stay in place. */
void outside_stacks_start(struct outside_stacks *stacks, const struct plan *plan,
                          struct rank_state *rank, pid_t pid);
/* Gives the ranks what has arrived, and returns whether all has. */
bool outside_stacks_collect(struct outside_stacks *stacks, struct rank_state *ranks, size_t count);
void outside_stacks_close(struct outside_stacks *stacks);
