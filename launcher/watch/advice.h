/* The likely cause of a rank's failure, and the next step. Only its own node can tell them. */
#pragma once

#include "launcher/watch/rank_watch.h"

/* Adds "cause:" and "next:" lines from the rank's error text or its signal, if there are any. */
void advice_add(struct text *text, const struct rank_watch *watch, const struct rank_state *rank);
/* The ranks' variables, NCCL's settings as NAME=VALUE, and the options that advice may name. */
struct strv advice_settings_in_force(const struct plan *plan);
