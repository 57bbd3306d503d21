/* The "cause:" and "next:" lines of a failure report. */
#pragma once

#include "launcher/watch/rank_watch.h"

/* Adds what the rank's words or its signal reveal; nothing if they reveal nothing. */
void advice_add(struct text *text, const struct watch_state *watch, const struct witness *rank);
