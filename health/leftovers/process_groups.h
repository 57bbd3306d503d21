/* Groups the processes of a table in one pass, so that classifying each one is fast. */
#pragma once

#include "health/leftovers/process_table.h"

enum grouping {
    BY_JOB,
    BY_JOB_AND_RANK,
    BY_JOB_AND_SESSION,
    BY_USER, /* those that hold a GPU, have overwritten their variables and have no launcher */
    BY_NAME, /* those whose variables cannot be read */
    BY_NAME_AND_USER,
};

/* Records whether no value, one, or several different ones were added. */
struct variety {
    int first;
    bool any, several;
};

struct group {
    const struct process *launcher; /* above any member */
    struct variety local_sizes;
    struct variety ranks;
    struct variety leading_ranks; /* those that lead a session */
    bool busy;
    unsigned long long ticks;

    /* Results that leftovers.c keeps for the whole group. */
    bool cached;
    int missing_rank;
    int lock;
    const struct process *killable; /* an orphan or a leftover of this user */
};

struct groups {
    json_t *index; /* by key */
    struct group **items;
    size_t count;
};

/* The group that this process is or would be in. NULL if that is empty, unless `create`. */
struct group *groups_find(struct groups *groups, enum grouping by, const struct process *process,
                          bool create);
void groups_free(struct groups *groups);
void variety_add(struct variety *variety, int value);
bool variety_has_other_than(const struct variety *variety, int value);
