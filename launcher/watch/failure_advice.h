/* The "cause:" and "next:" lines of a failure report. */
#pragma once

#include "launcher/watch/rank_watch.h"

/* Adds advice from the rank's error text or its signal, if there is any. */
void advice_add(struct text *text, const struct rank_watch *watch, const struct rank_state *rank);
