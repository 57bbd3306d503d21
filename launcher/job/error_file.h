/* The error files of torch's @record: those that the ranks write, and the one in which a launcher
 * above us expects the root cause. */
#pragma once

#include "launcher/watch/rank_watch.h"

/* Gives an exception to each failed rank that has recorded one, but told the hook none. */
void error_file_read(struct rank_watch *watch);
/* If the launcher itself has a TORCHELASTIC_ERROR_FILE: writes the cause there, or, after a
 * success, removes what an earlier attempt wrote. */
void error_file_pass_up(const struct cause *cause, const struct plan *plan);
