#include "health/leftovers/process_groups.h"

static char *key_of(enum grouping by, const struct process *process)
{
    switch (by) {
    case BY_USER:
        return xformat("%d %u", by, process_user(process));
    case BY_NAME:
        return xformat("%d %s", by, process->proc.name);
    case BY_NAME_AND_USER:
        return xformat("%d %u %s", by, process_user(process), process->proc.name);
    case BY_JOB_AND_RANK:
        return xformat("%d %d %d %s", by, process->local_rank, process->origin, process->job);
    case BY_JOB_AND_SESSION:
        return xformat("%d %d %d %s", by, process->proc.session, process->origin, process->job);
    case BY_JOB:
        break;
    }
    return xformat("%d %d %s %s", by, process->origin, process->place ? process->place : "",
                   process->job);
}

struct group *groups_find(struct groups *groups, enum grouping by, const struct process *process,
                          bool create)
{
    AUTO_FREE char *key = key_of(by, process);
    json_int_t position = field_int(groups->index, key);
    if (position >= 0 || !create)
        return position >= 0 ? groups->items[position] : NULL;
    groups->index = groups->index ? groups->index : json_object();
    json_object_set_new_nocheck(groups->index, key, json_integer((json_int_t)groups->count));
    return *APPEND(groups->items, groups->count) = xcalloc(1, sizeof(struct group));
}

void groups_free(struct groups *groups)
{
    for (size_t i = 0; i < groups->count; i++)
        free(groups->items[i]);
    free((void *)groups->items);
    json_decref(groups->index);
}

void variety_add(struct variety *variety, int value)
{
    variety->several |= variety->any && variety->first != value;
    variety->first = variety->any ? variety->first : value;
    variety->any = true;
}

bool variety_has_other_than(const struct variety *variety, int value)
{
    return variety->several || (variety->any && variety->first != value);
}
