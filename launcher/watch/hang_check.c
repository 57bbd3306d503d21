#include "launcher/watch/hang_check.h"

#include "base/clock.h"
#include "health/ranks/hung_rank.h"
#include "launcher/console/messages.h"
#include "launcher/watch/node_report.h"

#define SECONDS_FOR_NODES 10 /* then the link is silent, and this node's ranks must do */

json_t *hang_check_judge(const json_t *node_reports)
{
    double still = 1e9;
    size_t i;
    const json_t *node_report;
    json_array_foreach (node_reports, i, node_report)
        still = fmin(still, field_number(node_report, "still"));
    if (still < field_number(json_array_get(node_reports, 0), "limit"))
        return json_pack("{sf}", "still", still);
    AUTO_EVIDENCE struct evidence evidence = evidence_gather(node_reports);
    const struct rank_state *who = hung_rank_find(evidence.states, evidence.count);
    const json_t *record = evidence_record(&evidence, who);
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "no rank has made progress for %s", show_duration(still).text);
    if (who && evidence.count > 1)
        text_printf(&text, "; the one that is not waiting is %s", field_text(record, "name"));
    if (who && json_array_size(node_reports) > 1)
        text_printf(&text, " on %s", field_text(record, "host"));
    hung_rank_describe_stacks(&text, evidence.states, evidence.count);
    if (!who && evidence.count && json_object_size(evidence.states[0].nccl))
        text_printf(&text, "\nif all wait in their first collective, GPU-to-GPU transfers may be "
                           "broken (ACS, IOMMU): try NCCL_P2P_DISABLE=1");
    return json_pack("{sf so so}", "still", still, "report", encode_text(text.data), "rank",
                     encode_known(who ? who->rank : -1));
}

static json_t *testify(const struct hang_check *hang_check, struct rank_watch *watch,
                       const struct cluster *cluster)
{
    watch_look(watch);
    json_t *node_report = node_report_make(watch, cluster_clock_shift(cluster));
    json_object_set_new(node_report, "still", json_real(watch_stillness(watch)));
    json_object_set(node_report, "limit", json_object_get(hang_check->call, "limit"));
    return node_report;
}

static void pronounce(struct hang_check *hang_check, struct rank_watch *watch, const json_t *answer)
{
    struct heartbeat *heartbeat = &watch->heartbeat;
    const char *report = field_text(answer, "report");
    bool fatal = field_bool(hang_check->call, "fatal");
    json_int_t local = field_int(answer, "rank") - watch->plan->membership.first_rank;
    if (*report && fatal && !watch->abort_reason.kind)
        watch->abort_reason = (struct abort_reason){
            "hang", local >= 0 && (size_t)local < watch->count ? &watch->states[local] : NULL,
            xformat("--hang-timeout ended the job: %s", report), EXIT_TIMEOUT};
    else if (*report && !fatal)
        say_warning("%s\nthe job goes on, since a long checkpoint looks the same%s", report,
                    heartbeat->limits.hang > 0 ? "" : "; --hang-timeout would end it");
    if (!*report)
        heartbeat->moved_elsewhere = loop_now() - field_number(answer, "still");
    if (*report && !fatal)
        heartbeat->warned_stalled = heartbeat_is_armed(watch->states, watch->count);
    else if (watch->suspicion == LIVENESS_STALLED)
        heartbeat->warned_stalled = false;
    watch->suspicion = LIVENESS_NOTHING;
    hang_check_close(hang_check);
    *hang_check = (struct hang_check){.number = hang_check->number + 1};
}

static void begin_hang_check(struct hang_check *hang_check, struct rank_watch *watch,
                             struct cluster *cluster)
{
    struct label key = cluster_key("call", hang_check->number);
    const struct heartbeat_limits *limits = &watch->heartbeat.limits;
    bool fatal = watch->suspicion == LIVENESS_HUNG;
    json_auto_t *own = watch->suspicion ? json_pack("{sb sf}", "fatal", fatal, "limit",
                                                    fatal ? limits->hang : limits->hang_warn)
                                        : NULL;
    if (own && cluster && !hang_check->called) {
        cluster_post(cluster, key.text, json_incref(own), 1);
        hang_check->called = true;
        hang_check->began = loop_now();
    }
    hang_check->call = cluster ? cluster_take(cluster, key.text) : NULL;
    if (!hang_check->call && (!cluster || loop_now() > hang_check->began + SECONDS_FOR_NODES))
        hang_check->call = json_incref(own);
    if (!hang_check->call)
        return;
    hang_check->began = loop_now();
    watch_ask_stacks(watch);
}

void hang_check_step(struct hang_check *hang_check, struct rank_watch *watch,
                     struct cluster *cluster)
{
    if (!hang_check->call)
        begin_hang_check(hang_check, watch, cluster);
    if (!hang_check->call || !watch_stacks_are_in(watch))
        return;
    struct label key = cluster_key("hearing", hang_check->number);
    if (cluster && !hang_check->testified)
        cluster_post(cluster, key.text, testify(hang_check, watch, cluster), 0);
    hang_check->testified = true;
    json_auto_t *answer = cluster ? cluster_take(cluster, key.text) : NULL;
    if (!answer && (!cluster || loop_now() > hang_check->began + SECONDS_FOR_NODES)) {
        json_auto_t *alone = json_pack("[o]", testify(hang_check, watch, cluster));
        answer = hang_check_judge(alone);
    }
    if (answer)
        pronounce(hang_check, watch, answer);
}

void hang_check_close(struct hang_check *hang_check)
{
    json_decref(hang_check->call);
}
