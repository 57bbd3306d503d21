/* Turns the nodes' reports on their ranks into one answer: which rank caused a failure or a hang,
 * how, and how the others ended. The same code serves one node and many. It does no I/O. */
#pragma once

#include "base/json.h"

/* What one node knows. On the wire it is an object with node_report_fields. */
struct node_report {
    json_t *ranks; /* of rank_state_to_json */
    const char *host;
    json_t *abort_reason;    /* of cause_to_json, if the launcher ended the ranks */
    const char *store_death; /* how PyTorch's store was killed */
    const char *xids;
    bool final; /* no restart would help */
    int signal; /* that told the launcher to stop */
    /* For a hang: seconds without progress, and how many count as a hang. */
    double still, limit;
};

extern const struct field node_report_fields[];

/* Both take an array of node reports, any of which may be null. */

/* Gives cause_to_json's object, with "final", and in "each" the roles of each node's ranks. */
json_t *failure_report(const json_t *node_reports);
/* Gives {"still"}, and if no node has made progress for long enough, "report" and "rank". */
json_t *hang_report(const json_t *node_reports);
