/* The "cause:" and "next:" lines of a failure report. */
#pragma once

#include "launcher/watch/rank_watch.h"

/* Adds what the rank's words or its signal reveal; nothing if they reveal nothing. */
void advice_add(struct text *text, const struct rank_watch *watch, const struct rank_state *rank);
