/* What one node knows of its ranks, as JSON, and the evidence that the testimonies of all nodes
 * add up to. One node's ranks are judged in the same way as a thousand nodes'. */
#pragma once

#include "launcher/watch/rank_watch.h"

/* `shift` turns this node's clock_now into that of the launcher which will judge. */
json_t *testimony_give(const struct watch_state *watch, double shift);

struct evidence {
    struct witness *witnesses;
    const json_t **records; /* each with "name", "host", "gpu", "advice" and "exec_failure" */
    size_t count;
    json_t *fewest; /* witness_fewest_launched's */
};

#define AUTO_EVIDENCE __attribute__((cleanup(evidence_free)))
/* It points into `testimonies`, an array in which any may be null. */
struct evidence evidence_gather(const json_t *testimonies);
const json_t *evidence_record(const struct evidence *evidence, const struct witness *witness);
void evidence_free(struct evidence *evidence);
