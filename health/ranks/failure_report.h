/* Turns what is known of an ended attempt into its verdict: who caused the failure, how, what to
 * do about it, and what became of the other ranks. Pure. */
#pragma once

#include "base/json.h"

/* Takes an array of launcher/watch/node_report.h's documents, which may also have "xids", "final",
 * and the "signal" that told the launcher to stop. Gives {"exit_code"}, and after a failure "kind",
 * "message", "rank", "host", "gpu", "exception" and "final". "each" has every node's ranks' roles.
 */
json_t *failure_report(const json_t *node_reports);
