/* Turns the nodes' reports on their ranks into one answer: which rank caused a failure, how, and
 * how the others ended. The same code serves one node and many. It does no I/O. */
#pragma once

#include "base/json.h"

/* Gives cause_to_json's object, with "final", the "error_place" and whether it has "repeated", and
 * in "each" the roles of each node's ranks. */
json_t *failure_report(const json_t *node_reports);
