/* Gets an ended attempt its verdict: from this node's testimony alone, or from all nodes'. */
#pragma once

#include "launcher/job/state.h"
#include "launcher/watch/rank_watch.h"

/* Fills job->outcome. `by_signal`: the ranks ended because the launcher was told to stop. */
void verdict_reach(struct job *job, const struct rank_watch *watch, const struct strv *xids,
                   bool by_signal);
