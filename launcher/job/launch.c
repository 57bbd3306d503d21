#include "launcher/job/launch.h"

#include "launcher/check/preflight.h"
#include "launcher/console/messages.h"
#include "launcher/gpus/memory_release.h"
#include "launcher/job/attempt.h"
#include "launcher/job/gpu_wait.h"
#include "launcher/job/multinode.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"

static enum next_action choose_sequel(const struct job *job)
{
    if (supervisor_stop_requests()->first)
        return NEXT_END;
    if (job->cluster)
        return cluster_next_action(job->cluster);
    if (!job->outcome.cause.kind || job->outcome.attempts > job->config->max_restarts ||
        job->outcome.cause.is_deadline)
        return NEXT_END;
    if (job->no_restart)
        say_always("not restarting, since a new attempt would meet the same obstacle");
    return job->no_restart ? NEXT_END : NEXT_RESTART;
}

static void announce(const struct job *job, enum next_action next_action)
{
    const struct client *client = job->cluster ? &job->cluster->client : NULL;
    if (next_action == NEXT_NEW_NODES) {
        say_always("forming the job anew");
        return;
    }
    say_always("%s", job->outcome.cause.message);
    say_always("restarting the ranks (restart %d of %d)",
               client ? (int)field_int(client->verdict, "restarts") : job->outcome.attempts,
               job_max_restarts(job));
}

static int meet_other_nodes(struct job *job, struct preflight_result *checked, struct error *err)
{
    for (int gpus = GPUS_TAKEN_OUTSIDE_ROUND; gpus == GPUS_TAKEN_OUTSIDE_ROUND;) {
        int gave_up = cluster_join(job, err);
        if (gave_up < 0 || (gpus = gpu_wait_take_again(job, gave_up, err)) < 0)
            return -1;
        if (gpus == GPUS_KEPT)
            break;
        job_adopt_gpus(job);
        job_status_starting(job);
        preflight_result_free(checked);
        if (preflight_run(job, checked, err) < 0)
            return -1;
    }
    return cluster_prepare_attempt(job, preflight_site(job, checked), err);
}

static int run_attempt(struct job *job, struct preflight_result *checked, struct error *err)
{
    if (supervisor_check_stop(err) < 0)
        return -1;
    if ((!job->cluster || meet_other_nodes(job, checked, err) == 0) && attempt_run(job, err) == 0) {
        gpu_memory_confirm(job);
        return 0;
    }
    if (!job->cluster || !job->cluster->called_off)
        return -1;
    /* Another node's news came before the ranks had started. */
    const json_t *verdict = cluster_verdict(job->cluster, json_object());
    if (supervisor_check_stop(err) < 0)
        return -1;
    outcome_from_verdict(&job->outcome, verdict);
    return 0;
}

/* The others go on without this node, which keeps its own cause and exit code. */
static int drop_out(struct job *job, struct error *err)
{
    error_set(err, EXIT_SETUP, "a new attempt would meet the same obstacle on this node");
    if (!job->outcome.cause.kind)
        return -1;
    say_always("leaving the job: %s", err->text);
    cluster_resign(job->cluster, err);
    return 0;
}

int restarts_run(struct job *job, struct error *err)
{
    if (job->config->meeting.rdzv.most > 1 && !job->cluster &&
        !(job->cluster = cluster_open(job->config, "launch", job->allocation.ranks, err)))
        return -1;
    for (bool first = true;; first = false) {
        AUTO_PRECHECK struct preflight_result checked = {0};
        if (((first || job->allocation.used.count) && preflight_run(job, &checked, err) < 0) ||
            run_attempt(job, &checked, err) < 0)
            return -1;
        enum next_action next_action = choose_sequel(job);
        /* Ranks that were stopped only to form the job anew have not finished. */
        if (next_action == NEXT_END)
            return job->cluster && !job->outcome.cause.kind && cluster_next_action(job->cluster)
                       ? supervisor_check_stop(err)
                       : 0;
        if (job->no_restart && !job->outcome.cause.is_deadline)
            return drop_out(job, err);
        announce(job, next_action);
        if (job_renew_gpus(job, err) < 0)
            return -1;
    }
}
