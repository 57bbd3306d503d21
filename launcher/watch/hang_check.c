#include "launcher/watch/hang_check.h"

#include "launcher/watch/node_report.h"

#define SECONDS_FOR_NODES 10 /* without an answer by then, this node decides alone */

static const struct field request_fields[] = {
    FIELD(hang_check, fatal), FIELD(hang_check, limit), {0}};

static bool decides_alone(const struct hang_check *check, const struct cluster *cluster)
{
    return !cluster || loop_now() > check->began + SECONDS_FOR_NODES;
}

static void begin(struct hang_check *check, struct rank_watch *watch, struct cluster *cluster)
{
    struct label key = cluster_key("hang-request", check->number);
    const struct heartbeat_limits *limits = &watch->heartbeat.limits;
    check->fatal = watch->suspected == LIVENESS_HUNG;
    check->limit = check->fatal ? limits->hang : limits->hang_warn;
    if (watch->suspected && cluster && !check->asked) {
        cluster_post(cluster, key.text, fields_write(check, request_fields), 1);
        check->asked = true;
        check->began = loop_now();
    }
    json_auto_t *request = cluster ? cluster_take(cluster, key.text) : NULL;
    if (request)
        fields_read(check, request_fields, request);
    else if (!watch->suspected || !decides_alone(check, cluster))
        return;
    check->running = true;
    check->began = loop_now();
    watch_ask_stacks(watch);
}

static json_t *report(const struct hang_check *check, struct rank_watch *watch,
                      const struct cluster *cluster)
{
    watch_refresh(watch);
    return node_report_make(
        watch,
        (struct node_report){.still = watch_seconds_without_progress(watch), .limit = check->limit},
        cluster_clock_shift(cluster));
}

static void finish(struct hang_check *check, struct rank_watch *watch, const json_t *answer)
{
    struct heartbeat *heartbeat = &watch->heartbeat;
    const char *text = field_text(answer, "report");
    json_int_t local = field_int(answer, "rank") - watch->plan->membership.first_rank;
    if (*text && check->fatal)
        watch_abort(watch, CAUSE_HANG,
                    local >= 0 && (size_t)local < watch->count ? watch->states[local].rank : -1,
                    "--hang-timeout ended the job: %s", text);
    else if (*text)
        say_warning("%s\nthe job was not stopped: it may only be saving a checkpoint%s", text,
                    heartbeat->limits.hang > 0 ? "" : "; --hang-timeout would end it");
    else
        heartbeat->moved_elsewhere = loop_now() - field_number(answer, "still");
    if (*text && !check->fatal)
        heartbeat->warned_stalled = heartbeat_is_armed(watch->states, watch->count);
    else if (watch->suspected == LIVENESS_STALLED)
        heartbeat->warned_stalled = false;
    watch->suspected = LIVENESS_NOTHING;
    *check = (struct hang_check){.number = check->number + 1};
}

void hang_check_step(struct hang_check *check, struct rank_watch *watch, struct cluster *cluster)
{
    if (!check->running)
        begin(check, watch, cluster);
    if (!check->running || !watch_has_stacks(watch))
        return;
    struct label key = cluster_key("hang", check->number);
    if (cluster && !check->reported)
        cluster_post(cluster, key.text, report(check, watch, cluster), 0);
    check->reported = true;
    json_auto_t *answer = cluster ? cluster_take(cluster, key.text) : NULL;
    if (!answer && decides_alone(check, cluster)) {
        json_auto_t *alone = json_pack("[o]", report(check, watch, cluster));
        answer = hang_report(alone);
    }
    if (answer)
        finish(check, watch, answer);
}
