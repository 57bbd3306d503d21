#include "launcher/job.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/host.h"
#include "launcher/attempt.h"
#include "launcher/console.h"
#include "launcher/logs.h"
#include "launcher/network.h"
#include "launcher/plan.h"
#include "launcher/precheck.h"
#include "launcher/program.h"
#include "launcher/restarts.h"
#include "launcher/scratch.h"
#include "launcher/supervisor.h"
#include "launcher/survey.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OPTIONAL_SURVEY_SECONDS 10

static int check_files(const struct config *config, struct error *err)
{
    if (config->report && file_check_writable(config->report) < 0)
        return FAIL(err, EXIT_USAGE,
                    "--report '%s': %s; name a file in a folder that you can write to",
                    config->report, strerror(errno));
    if (config->report && !config->dry_run)
        file_discard(
            config->report); /* an earlier run's success must not outlive a kill of this one */
    return precheck_library_files(&config->check, err);
}

static int allocate(struct job *job, struct error *err)
{
    const struct config *config = job->config;
    bool needed = config->gpus || config->check.enabled || config->count == COUNT_GPUS ||
                  config->count == COUNT_AUTO;
    survey_gpus(&job->inventory, config->env,
                needed ? config->check.timeout
                       : earlier(config->check.timeout, OPTIONAL_SURVEY_SECONDS),
                SURVEY_BASICS);
    if (supervisor_check_stop(err) < 0 ||
        allocation_make(&job->allocation, config, &job->inventory, err) < 0 ||
        plan_check(config, &job->allocation, err) < 0)
        return -1;
    AUTO_STRV struct strv variables = plan_job_variables(config, &job->allocation, job->id.text);
    job->env = strv_copy(config->env);
    env_merge(&job->env, &variables);
    env_merge(&job->env, &job->workaround);
    AUTO_TEXT struct text places = {0};
    allocation_describe(&places, &job->allocation);
    if (places.length && !job->outcome.attempts)
        say("%s", places.data);
    return 0;
}

static int prepare(struct job *job, struct error *err)
{
    const struct config *config = job->config;
    if (check_files(config, err) < 0 || network_check_interfaces(config, err) < 0 ||
        allocate(job, err) < 0)
        return -1;
    job->program = program_find(config, err);
    job->python = config->program == PROGRAM_NATIVE ? NULL : job->program;
    return job->program ? 0 : -1;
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
    if (!job->allocation.used.count)
        return 0;
    int ranks = job->allocation.ranks;
    release_gpus(job);
    if (allocate(job, err) < 0)
        return FAIL(err, err->exit_code == EXIT_USAGE ? EXIT_UNFIT : err->exit_code,
                    "cannot restart: %s", err->text);
    if (job->allocation.ranks != ranks)
        return FAIL(
            err, EXIT_UNFIT,
            "cannot restart: the job had %d GPUs, and now %d answer; see nvidia-smi and dmesg",
            ranks, job->allocation.ranks);
    return 0;
}

void job_step(struct job *job, struct watch_state *watch)
{
    slips_review_ranks(&job->slips, watch, false);
}

static int launch(struct job *job, struct error *err)
{
    const struct config *config = job->config;
    slips_review_settings(config);
    scratch_prune(config->env);
    job->scratch = scratch_make(job->id.text, config->env);
    if (logs_make_run_folder(&job->run_folder, config, job->allocation.ranks, job->run_id,
                             job->scratch, err) < 0)
        return -1;
    return restarts_run(job, err);
}

int job_run(const struct config *config)
{
    struct job job = {.config = config, .id = random_uuid(), .port = config->meeting.port};
    job.id.text[8] = '\0';
    job.run_id =
        config->meeting.run_id ? xstrdup(config->meeting.run_id) : xstrdup(random_uuid().text);
    struct error err;
    if (prepare(&job, &err) < 0 || (config->dry_run ? attempt_print_plan : launch)(&job, &err) < 0)
        outcome_from_error(&job.outcome, &err);
    supervisor_sweep(5);
    scratch_remove();
    outcome_announce(&job.outcome, config->dry_run ? NULL : config->report);
    int exit_code = job.outcome.exit_code;
    outcome_free(&job.outcome);
    release_gpus(&job);
    strv_free(&job.workaround);
    free(job.run_id);
    free(job.run_folder);
    free(job.program);
    return exit_code;
}
