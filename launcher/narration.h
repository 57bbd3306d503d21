/* Tells the user what the end of an attempt waits for, and what is being killed. */
#pragma once

#include "launcher/activity.h"
#include "launcher/lifecycle.h"
#include "launcher/ranks.h"

/* `actions` are lifecycle_step's. */
void narrate(const struct lifecycle *life, const struct ranks *ranks,
             const struct activity *activity, bool has_peers, unsigned actions);
