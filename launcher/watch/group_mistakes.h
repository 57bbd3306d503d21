/* Arguments of init_process_group with which the group can never form. */
#pragma once

#include "health/ranks/rank_state.h"
#include "rendezvous/settings.h"

/* A warning with the cause and the next step, or NULL. */
char *group_mistake(const struct rank_state *ranks, size_t count, const struct membership *job,
                    double now);
