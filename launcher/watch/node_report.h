/* What one node knows of its ranks, as JSON, and the evidence that the testimonies of all nodes
 * add up to. One node's ranks are judged in the same way as a thousand nodes'. */
#pragma once

#include "launcher/watch/rank_watch.h"

/* `shift` turns this node's clock_now into that of the launcher which will judge. */
json_t *node_report_make(const struct rank_watch *watch, double shift);

struct evidence {
    struct rank_state *states;
    const json_t **records; /* each with "name", "host", "gpu", "advice" and "exec_failure" */
    size_t count;
    json_t *fewest; /* rank_state_fewest_launched's */
};

#define AUTO_EVIDENCE __attribute__((cleanup(evidence_free)))
/* It points into `testimonies`, an array in which any may be null. */
struct evidence evidence_gather(const json_t *node_reports);
const json_t *evidence_record(const struct evidence *evidence, const struct rank_state *state);
void evidence_free(struct evidence *evidence);
