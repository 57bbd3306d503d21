#include "launcher/job/verdict.h"

#include "base/host.h"
#include "health/ranks/failure_report.h"
#include "health/ranks/root_cause.h"
#include "launcher/cluster/cluster.h"
#include "launcher/process/supervisor.h"
#include "launcher/watch/node_report.h"

#include <string.h>

static json_t *testify(const struct job *job, const struct watch_state *watch,
                       const struct strv *xids)
{
    json_t *testimony = testimony_give(watch, cluster_clock_shift(job->cluster));
    AUTO_TEXT struct text lines = {0};
    for (size_t i = 0; i < xids->count; i++)
        text_printf(&lines, "\n%s%s%s", job->cluster ? host_name() : "", job->cluster ? ": " : "",
                    xids->items[i]);
    json_object_set_new(testimony, "xids", json_text(text_get(&lines)));
    /* An elastic job can do without a hopeless node, but not go on past its time limit. */
    const char *kind = watch->sentence.kind;
    bool final = (kind && strcmp(kind, "time-limit") == 0) ||
                 (job->hopeless && !terms_elastic(&job->config->meeting.terms));
    json_object_set_new(testimony, "final", json_boolean(final));
    return testimony;
}

void verdict_reach(struct job *job, const struct watch_state *watch, const struct strv *xids,
                   bool by_signal)
{
    json_t *testimony = testify(job, watch, xids);
    json_auto_t *alone = json_pack("[o]", testimony);
    const json_t *shared =
        job->cluster ? cluster_verdict(job->cluster, json_incref(testimony)) : NULL;
    int signal = supervisor_stop_requests()->first;
    /* Without the others' word, a failure here may be a mere echo of the signal that all got. */
    if (signal && job->cluster && !job->cluster->client.verdict) {
        shared = NULL;
        by_signal |= !watch->death_seen && !watch->sentence.kind;
    }
    if (by_signal)
        json_object_set_new(testimony, "signal", json_integer(signal));
    json_decref(job->outcome.ranks);
    job->outcome.ranks = ranks_as_json(watch->ranks);
    json_auto_t *own = post_mortem(alone);
    json_object_set(own, "own", json_array_get(json_object_get(own, "each"), 0));
    outcome_from_verdict(&job->outcome, own);
    if (!shared || by_signal)
        return;
    outcome_from_verdict(&job->outcome, shared);
    /* A node was lost before all had testified, which must not hide what happened here. */
    if (!job->cluster->client.verdict && job->outcome.cause.kind && *json_get_text(own, "kind") &&
        (watch->sentence.kind || !blame_lies_elsewhere(watch->witnesses, watch->count))) {
        AUTO_FREE char *loss = job->outcome.cause.message;
        job->outcome.cause.message =
            xformat("%s\nof this node's ranks: %s", loss, json_get_text(own, "message"));
    }
}
