/* What this node knows of its ranks, for the reports on a failure or a hang. */
#pragma once

#include "health/ranks/node_reports.h"
#include "launcher/watch/rank_watch.h"

/* Fills in the ranks, the host and the reasons of `report`, and gives it as JSON. `shift` converts
 * this node's clock_now to the clock of the launcher that reads the report. */
json_t *node_report_make(const struct rank_watch *watch, struct members members,
                         struct node_report report, double shift);
