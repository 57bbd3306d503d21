/* Turns what is known of an ended attempt into its outcome: who caused the failure, how, what to
 * do about it, and what became of the other ranks. */
#pragma once

#include "launcher/outcome.h"
#include "launcher/watch.h"

/* `signal` is the one that told the launcher to stop, if that is why the ranks ended. */
void post_mortem(struct outcome *outcome, const struct watch_state *watch, const struct strv *xids,
                 int signal);
