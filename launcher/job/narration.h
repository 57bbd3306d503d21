/* Tells the user what the end of an attempt waits for, and what is being killed. */
#pragma once

#include "launcher/job/shutdown.h"
#include "launcher/ranks/ranks.h"
#include "launcher/watch/activity.h"

/* `actions` are shutdown_step's. */
void narrate(const struct shutdown *shutdown, const struct ranks *ranks,
             const struct activity *activity, bool has_peers, unsigned actions);
