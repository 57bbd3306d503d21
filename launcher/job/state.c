#include "launcher/job/state.h"

#include "base/host.h"
#include "launcher/check/preflight.h"
#include "launcher/cluster/cluster.h"
#include "launcher/cluster/network.h"
#include "launcher/console/messages.h"
#include "launcher/console/output_loss.h"
#include "launcher/gpus/memory_release.h"
#include "launcher/gpus/reservation.h"
#include "launcher/job/attempt.h"
#include "launcher/job/detach.h"
#include "launcher/job/gpu_wait.h"
#include "launcher/job/launch.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"
#include "launcher/ranks/environment.h"
#include "launcher/ranks/log_dir.h"
#include "launcher/watch/gpu_holders.h"

#include <math.h>
#include <stdlib.h>

void job_adopt_gpus(struct job *job)
{
    const struct config *config = job->config;
    AUTO_STRV struct strv variables = plan_job_variables(config, &job->allocation, job->id.text);
    strv_free(&job->env);
    job->env = strv_copy(config->env);
    env_merge(&job->env, &variables);
    env_merge(&job->env, &job->unset);
    env_merge(&job->env, &job->workaround);
    AUTO_TEXT struct text places = {0};
    allocation_describe(&places, &job->allocation);
    if (places.length && !job->outcome.attempts)
        say("%s", places.data);
}

static int prepare(struct job *job, struct error *err)
{
    const struct config *config = job->config;
    if (network_check_interfaces(config, err) < 0)
        return -1;
    /* Only where GPUs are sure to be checked, and soon. */
    if (config->gpus && config->sharing.wait < 0)
        preflight_prepare(job);
    if (gpu_wait_take(job, err) < 0)
        return -1;
    job_adopt_gpus(job);
    misuse_review_count(config, &job->allocation);
    return 0;
}

double job_deadline(const struct job *job)
{
    double limit = job->config->sharing.time_limit;
    return limit > 0 && job->began >= 0 ? job->began + limit : INFINITY;
}

int job_max_restarts(const struct job *job)
{
    return job->cluster ? job->cluster->client.rdzv.max_restarts : job->config->max_restarts;
}

static bool is_out_of_time(const struct job *job)
{
    return loop_now() >= job_deadline(job);
}

static char *describe_time_limit(const struct job *job)
{
    return xformat("--time-limit ended the job after %s",
                   show_duration(job->config->sharing.time_limit).text);
}

static void release_gpus(struct job *job)
{
    strv_free(&job->env);
    allocation_free(&job->allocation);
    inventory_free(&job->inventory);
}

/* The failure may have been a GPU's, and someone else may have taken one since. */
int job_renew_gpus(struct job *job, struct error *err)
{
    if (is_out_of_time(job))
        return FAIL(err, EXIT_TIMEOUT, "cannot restart: --time-limit has run out");
    if (!job->allocation.used.count)
        return 0;
    int ranks = job->allocation.ranks;
    preflight_prepare(job);
    if (gpu_wait_renew(job, err) < 0)
        return FAIL(err, err->exit_code == EXIT_USAGE ? EXIT_SETUP : err->exit_code,
                    "cannot restart: %s", err->text);
    job_adopt_gpus(job);
    if (job->allocation.ranks != ranks)
        return FAIL(
            err, EXIT_SETUP,
            "cannot restart: the job had %d GPUs, and now %d answer; see nvidia-smi and dmesg",
            ranks, job->allocation.ranks);
    return 0;
}

void job_step(struct job *job, struct rank_watch *watch)
{
    if (job->began < 0)
        job->began = loop_now();
    misuse_review_ranks(&job->misuse, watch, false);
    job_status_step(job, watch);
    /* Without --gpus the job may never touch a GPU, and if it has, NVML shows that by now. */
    if (!job->allocation.chosen && loop_now() > job->began + SECONDS_TO_SETTLE)
        reservation_release();
    if (is_out_of_time(job) && !watch->abort_reason.kind &&
        (ranks_running(watch->ranks) || job->config->exec) && !ranks_first_failed(watch->ranks)) {
        watch->abort_reason =
            (struct abort_reason){"time-limit", NULL, describe_time_limit(job), EXIT_TIMEOUT};
        job->no_restart = true;
    }
}

static int run_command(struct job *job, struct error *err)
{
    AUTO_PRECHECK struct preflight_result checked = {0};
    if (preflight_run(job, &checked, err) < 0 || supervisor_check_stop(err) < 0 ||
        attempt_run(job, err) < 0)
        return -1;
    gpu_memory_confirm(job);
    return 0;
}

static int launch(struct job *job, struct error *err)
{
    const struct config *config = job->config;
    misuse_review_settings(config);
    if (logs_make_run_folder(&job->run_folder, config, job->allocation.ranks, job->run_id, err) < 0)
        return -1;
    job_status_starting(job);
    return (config->exec ? run_command : restarts_run)(job, err);
}

/* So that they need not wait for it. A slip of the user's is shown at once instead. */
static void tell_other_nodes(struct job *job, const struct error *err)
{
    const struct rdzv_settings *rdzv = &job->config->meeting.rdzv;
    if (!job->cluster && rdzv->most > 1 && !rdzv_is_elastic(rdzv) && !job->config->dry_run &&
        err->exit_code == EXIT_SETUP)
        job->cluster =
            cluster_open(job->config, gpu_wait_purpose(job->config), 1, &(struct error){0});
    if (job->cluster)
        cluster_resign(job->cluster, err);
}

/* The GPUs are free by now, so waiting holds up nothing but the exit. */
static void announce_end(struct job *job)
{
    struct outcome *outcome = &job->outcome;
    struct result_file *report = job->config->dry_run ? NULL : job->config->files.result;
    gpu_holders_name_spared();
    capture_await_files();
    if (!outcome->cause.kind)
        supervisor_flush_output();
    if (!outcome->cause.kind && output_loss())
        outcome_set_cause(
            outcome, EXIT_SETUP, "output",
            xformat("the ranks succeeded, but some of their output is lost: %s", output_loss()));
    if (report && (result_file_has_begun(report) || outcome->exit_code != EXIT_USAGE))
        outcome_write_report(outcome, report);
    if (outcome->cause.kind)
        say_always("%s", outcome->cause.message);
    supervisor_flush_output();
    job_status_ended(job);
}

int job_run(const struct config *config)
{
    struct job job = {.config = config,
                      .id = detach_job_id(),
                      .python = config->files.python,
                      .port = PORT_NONE,
                      .began = -1};
    job.run_id =
        config->meeting.run_id ? xstrdup(config->meeting.run_id) : xstrdup(random_uuid().text);
    struct error err;
    if (prepare(&job, &err) < 0 ||
        (config->dry_run ? attempt_print_plan : launch)(&job, &err) < 0) {
        if (err.exit_code == EXIT_TIMEOUT && is_out_of_time(&job))
            outcome_set_cause(&job.outcome, EXIT_TIMEOUT, "time-limit", describe_time_limit(&job));
        else
            outcome_from_error(&job.outcome, &err);
        question_close(&job.library_search);
        tell_other_nodes(&job, &err);
    }
    cluster_close(&job.cluster);
    supervisor_kill_children(5);
    reservation_release();
    port_release(&job.port);
    announce_end(&job);
    int exit_code = job.outcome.exit_code;
    outcome_free(&job.outcome);
    release_gpus(&job);
    strv_free(&job.workaround);
    strv_free(&job.unset);
    free(job.run_id);
    free(job.run_folder);
    return exit_code;
}
