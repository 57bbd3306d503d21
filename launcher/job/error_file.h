/* The error files of torch's @record: those that the ranks write, and the one in which an outer
 * launcher expects the root cause. */
#pragma once

#include "launcher/watch/rank_watch.h"

/* For each failed rank whose hook sent no exception, takes the one from its error file. */
void error_file_read(struct rank_watch *watch);
/* If the launcher itself has a TORCHELASTIC_ERROR_FILE: writes the cause there, or, after a
 * success, removes what an earlier attempt wrote. */
void error_file_write_cause(const struct cause *cause, const struct plan *plan);
