#include "launcher/job/verdict.h"

#include "base/host.h"
#include "health/ranks/failure_report.h"
#include "health/ranks/root_cause.h"
#include "launcher/cluster/cluster.h"
#include "launcher/process/supervisor.h"
#include "launcher/watch/node_report.h"

#include <string.h>

static json_t *testify(const struct job *job, const struct rank_watch *watch,
                       const struct strv *xids)
{
    json_t *node_report = node_report_make(watch, cluster_clock_shift(job->cluster));
    AUTO_TEXT struct text lines = {0};
    for (size_t i = 0; i < xids->count; i++)
        text_printf(&lines, "\n%s%s%s", job->cluster ? host_name() : "", job->cluster ? ": " : "",
                    xids->items[i]);
    json_object_set_new(node_report, "xids", encode_text(text_get(&lines)));
    /* An elastic job can do without a hopeless node, but not go on past its time limit. */
    const char *kind = watch->abort_reason.kind;
    bool final = (kind && strcmp(kind, "time-limit") == 0) ||
                 (job->no_restart && !rdzv_is_elastic(&job->config->meeting.rdzv));
    json_object_set_new(node_report, "final", json_boolean(final));
    return node_report;
}

void verdict_reach(struct job *job, const struct rank_watch *watch, const struct strv *xids,
                   bool by_signal)
{
    json_t *node_report = testify(job, watch, xids);
    json_auto_t *alone = json_pack("[o]", node_report);
    const json_t *shared =
        job->cluster ? cluster_verdict(job->cluster, json_incref(node_report)) : NULL;
    int signal = supervisor_stop_requests()->first;
    /* Without the others' word, a failure here may be a mere echo of the signal that all got. */
    if (signal && job->cluster && !job->cluster->client.verdict) {
        shared = NULL;
        by_signal |= !watch->death_seen && !watch->abort_reason.kind;
    }
    if (by_signal)
        json_object_set_new(node_report, "signal", json_integer(signal));
    json_decref(job->outcome.ranks);
    job->outcome.ranks = ranks_as_json(watch->ranks);
    json_auto_t *own = failure_report(alone);
    json_object_set(own, "own", json_array_get(json_object_get(own, "each"), 0));
    outcome_from_verdict(&job->outcome, own);
    if (!shared || by_signal)
        return;
    outcome_from_verdict(&job->outcome, shared);
    /* A node was lost before all had testified, which must not hide what happened here. */
    if (!job->cluster->client.verdict && job->outcome.cause.kind && *field_text(own, "kind") &&
        (watch->abort_reason.kind || !root_cause_is_elsewhere(watch->states, watch->count))) {
        AUTO_FREE char *loss = job->outcome.cause.message;
        job->outcome.cause.message =
            xformat("%s\nof this node's ranks: %s", loss, field_text(own, "message"));
    }
}
