#include "launcher/job/multinode.h"

#include "base/clock.h"
#include "health/ranks/root_cause.h"
#include "launcher/console/messages.h"
#include "launcher/gpus/reservation.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"

#include <math.h>
#include <string.h>

#define SECONDS_BEFORE_QUEUED 3

int cluster_join(struct job *job, struct error *err)
{
    double end = job_deadline(job);
    cluster_apply(job->cluster);
    int placed =
        cluster_await_place(job->cluster, fmin(end, loop_now() + SECONDS_BEFORE_QUEUED), err);
    bool gives_up = !placed && job->config->sharing.wait >= 0 && !job->outcome.attempts &&
                    !job->config->meeting.rdzv.is_static;
    if (gives_up)
        reservation_release();
    if (!placed) {
        job_status_queued(job, "the other nodes");
        placed = cluster_await_place(job->cluster, end, err);
        if (placed > 0 && job->env.items)
            job_status_starting(job);
    }
    if (!placed)
        return FAIL(err, EXIT_TIMEOUT, "--time-limit has run out");
    return placed < 0 ? -1 : gives_up;
}

/* In an elastic job only the node at fault leaves: the one named, or else the newcomers. */
static int bear_failure(struct cluster *cluster, int at_fault, struct error *err)
{
    const json_t *start = cluster->client.start;
    bool someone_goes = at_fault >= 0 || field_bool(start, "grown");
    bool we_go =
        at_fault >= 0 ? at_fault == cluster->membership.node_rank : field_bool(start, "newcomer");
    if (!rdzv_is_elastic(&cluster->client.rdzv) || !someone_goes || we_go)
        return -1;
    while (!cluster_is_stopping(cluster))
        supervisor_wait(INFINITY);
    return cluster_call_off(cluster, err);
}

/* By the rules of launcher/check/preflight.h. */
static int review(struct job *job, const struct findings *findings,
                  const struct cluster_result *result, struct error *err)
{
    bool on_gpus = job->config->check.enabled && job->allocation.used.count &&
                   job->cluster->membership.nodes > 1;
    for (int id = FIND_CLUSTER_MATCH; id <= FIND_CLUSTER_BANDWIDTH; id++) {
        const struct finding *finding = &findings->items[id];
        bool skipped = id == FIND_CLUSTER_SUMS && finding->status == STATUS_SKIP &&
                       (on_gpus || result->needs_sums);
        if (finding->status < STATUS_WARN && !skipped)
            continue;
        AUTO_FREE char *text =
            skipped ? xformat("no all-reduce was run across the nodes: %s", finding->summary.data)
                    : xformat("%s\nnext: %s", finding->summary.data, finding->fix.data);
        if ((finding->status == STATUS_FAIL && result->must_pass) ||
            (skipped ? result->needs_sums : result->strict)) {
            error_set(err, EXIT_SETUP,
                      "check failed: %.3500s\nno rank was started; --no-check starts them anyway",
                      text);
            return bear_failure(job->cluster, result->at_fault, err);
        }
        say_warning("%s", text);
    }
    if (findings->items[FIND_CLUSTER_BANDWIDTH].status == STATUS_PASS)
        say("all-reduce verified: %s; the check between the nodes took %s",
            findings->items[FIND_CLUSTER_BANDWIDTH].summary.data,
            show_duration(findings->items[FIND_CLUSTER_SUMS].seconds).text);
    return 0;
}

int cluster_prepare_attempt(struct job *job, const struct site *site, struct error *err)
{
    struct cluster *cluster = job->cluster;
    struct findings findings = {0};
    struct cluster_result result;
    /* So that the interfaces of an earlier round do not pass for the user's choice. */
    AUTO_STRV struct strv env = strv_copy(site->env);
    for (size_t i = 0; i < cluster->variables.count; i++) {
        AUTO_FREE char *name =
            xstrndup(cluster->variables.items[i], strcspn(cluster->variables.items[i], "="));
        env_unset(&env, name);
    }
    struct site own = *site;
    const struct check_config *check = &job->config->check;
    own.env = env.items;
    own.strict = check->enabled && check->strict;
    own.needs_sums =
        check->enabled && job->allocation.used.count && (check->strict || check->min_busbw > 0);
    int status = cluster_check(cluster, &own, &findings, &result, err) < 0
                     ? -1
                     : review(job, &findings, &result, err);
    json_decref(job->outcome.cluster);
    job->outcome.cluster = json_incref(findings.cluster);
    findings_free(&findings);
    env_merge(&job->workaround, &cluster->variables);
    env_merge(&job->env, &cluster->variables);
    return status;
}

int cluster_take_seat(struct cluster *cluster, struct membership *membership, struct port *port,
                      bool listening, struct error *err)
{
    const struct rdzv_settings *rdzv = &cluster->client.rdzv;
    *membership = cluster->membership;
    if (membership->node_rank != 0) {
        port_release(port);
        port->number = 0;
    } else {
        if (rdzv->is_static)
            server_stop_listening(cluster->client.server);
        if (port_reserve(port, rdzv->is_static ? rdzv->port : 0, listening, err) < 0) {
            AUTO_TEXT struct text holder = {0};
            port_describe_holder(&holder, rdzv->port);
            return rdzv->is_static ? FAIL(err, EXIT_SETUP, "%s; port %d was taken by %s", err->text,
                                          rdzv->port, holder.data)
                                   : -1;
        }
    }
    json_auto_t *answer =
        cluster_agree(cluster, "port", json_pack("{si}", "port", port->number), err);
    membership->master_port = rdzv->is_static ? rdzv->port : (int)field_int(answer, "port");
    return answer ? 0 : -1;
}

bool cluster_sync_failure(struct cluster *cluster, struct rank_watch *watch)
{
    struct client *client = &cluster->client;
    /* Of ranks that have never reported, we cannot say that they make no progress. */
    if (!cluster->idle)
        client->still =
            heartbeat_is_armed(watch->states, watch->count) ? watch_stillness(watch) : 0;
    if (watch->abort_reason.kind || watch->death_seen)
        cluster_alarm(cluster, json_pack("{sb sb}", "death", !watch->abort_reason.kind, "echo",
                                         !watch->abort_reason.kind &&
                                             root_cause_is_elsewhere(watch->states, watch->count)));
    if (client->ending)
        return true;
    return client->alarm && (!field_bool(client->alarm, "echo") || watch_collect_errors(watch));
}
