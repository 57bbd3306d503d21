#include "launcher/watch/hang_check.h"

#include "base/clock.h"
#include "health/ranks/hung_rank.h"
#include "launcher/console/messages.h"
#include "launcher/watch/node_report.h"

#define SECONDS_FOR_NODES 10 /* then the link is silent, and this node's ranks must do */

json_t *hearing_judge(const json_t *testimonies)
{
    double still = 1e9;
    size_t i;
    const json_t *testimony;
    json_array_foreach (testimonies, i, testimony)
        still = earlier(still, json_get_number(testimony, "still"));
    if (still < json_get_number(json_array_get(testimonies, 0), "limit"))
        return json_pack("{sf}", "still", still);
    AUTO_EVIDENCE struct evidence evidence = evidence_gather(testimonies);
    const struct witness *who = straggler_find(evidence.witnesses, evidence.count);
    const json_t *record = evidence_record(&evidence, who);
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "no rank has made progress for %s", show_duration(still).text);
    if (who && evidence.count > 1)
        text_printf(&text, "; the one that is not waiting is %s", json_get_text(record, "name"));
    if (who && json_array_size(testimonies) > 1)
        text_printf(&text, " on %s", json_get_text(record, "host"));
    straggler_describe_stacks(&text, evidence.witnesses, evidence.count);
    if (!who && evidence.count && json_object_size(evidence.witnesses[0].nccl))
        text_printf(&text, "\nif all wait in their first collective, GPU-to-GPU transfers may be "
                           "broken (ACS, IOMMU): try NCCL_P2P_DISABLE=1");
    return json_pack("{sf so so}", "still", still, "report", json_text(text.data), "rank",
                     json_known(who ? who->rank : -1));
}

static json_t *testify(const struct hearing *hearing, struct watch_state *watch,
                       const struct cluster *cluster)
{
    watch_look(watch);
    json_t *testimony = testimony_give(watch, cluster_clock_shift(cluster));
    json_object_set_new(testimony, "still", json_real(watch_stillness(watch)));
    json_object_set(testimony, "limit", json_object_get(hearing->call, "limit"));
    return testimony;
}

static void pronounce(struct hearing *hearing, struct watch_state *watch, const json_t *answer)
{
    struct heartbeat *heartbeat = &watch->heartbeat;
    const char *report = json_get_text(answer, "report");
    bool fatal = json_get_bool(hearing->call, "fatal");
    json_int_t local = json_get_int(answer, "rank") - watch->plan->membership.first_rank;
    if (*report && fatal && !watch->sentence.kind)
        watch->sentence = (struct sentence){
            "hang", local >= 0 && (size_t)local < watch->count ? &watch->witnesses[local] : NULL,
            xformat("--hang-timeout ended the job: %s", report), EXIT_TIMEOUT};
    else if (*report && !fatal)
        say_warning("%s\nthe job goes on, since a long checkpoint looks the same%s", report,
                    heartbeat->limits.hang > 0 ? "" : "; --hang-timeout would end it");
    if (!*report)
        heartbeat->moved_elsewhere = loop_now() - json_get_number(answer, "still");
    if (*report && !fatal)
        heartbeat->warned_stalled = heartbeat_is_armed(watch->witnesses, watch->count);
    else if (watch->suspicion == PULSE_STALLED)
        heartbeat->warned_stalled = false;
    watch->suspicion = PULSE_NOTHING;
    hearing_close(hearing);
    *hearing = (struct hearing){.number = hearing->number + 1};
}

static void open_hearing(struct hearing *hearing, struct watch_state *watch,
                         struct cluster *cluster)
{
    struct label key = cluster_key("call", hearing->number);
    const struct heartbeat_limits *limits = &watch->heartbeat.limits;
    bool fatal = watch->suspicion == PULSE_HUNG;
    json_auto_t *own = watch->suspicion ? json_pack("{sb sf}", "fatal", fatal, "limit",
                                                    fatal ? limits->hang : limits->hang_warn)
                                        : NULL;
    if (own && cluster && !hearing->called) {
        cluster_post(cluster, key.text, json_incref(own), 1);
        hearing->called = true;
        hearing->began = loop_now();
    }
    hearing->call = cluster ? cluster_take(cluster, key.text) : NULL;
    if (!hearing->call && (!cluster || loop_now() > hearing->began + SECONDS_FOR_NODES))
        hearing->call = json_incref(own);
    if (!hearing->call)
        return;
    hearing->began = loop_now();
    watch_ask_stacks(watch);
}

void hearing_step(struct hearing *hearing, struct watch_state *watch, struct cluster *cluster)
{
    if (!hearing->call)
        open_hearing(hearing, watch, cluster);
    if (!hearing->call || !watch_stacks_are_in(watch))
        return;
    struct label key = cluster_key("hearing", hearing->number);
    if (cluster && !hearing->testified)
        cluster_post(cluster, key.text, testify(hearing, watch, cluster), 0);
    hearing->testified = true;
    json_auto_t *answer = cluster ? cluster_take(cluster, key.text) : NULL;
    if (!answer && (!cluster || loop_now() > hearing->began + SECONDS_FOR_NODES)) {
        json_auto_t *alone = json_pack("[o]", testify(hearing, watch, cluster));
        answer = hearing_judge(alone);
    }
    if (answer)
        pronounce(hearing, watch, answer);
}

void hearing_close(struct hearing *hearing)
{
    json_decref(hearing->call);
}
