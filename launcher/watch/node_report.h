/* What this node knows of its ranks, for the reports on a failure or a hang. That includes the
 * likely cause of each rank's failure and the next step, since only its own node can read the
 * settings, counters and files that those depend on. */
#pragma once

#include "health/ranks/reports.h"
#include "launcher/watch/rank_watch.h"

/* Fills in what the watch knows, and returns `report` as JSON. `shift` converts this node's
 * clock_now to the clock of the launcher that reads the report. */
json_t *node_report_make(const struct rank_watch *watch, struct rank_list ranks,
                         struct node_report report, double shift);
