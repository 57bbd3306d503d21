#include "launcher/job/state.h"

double job_deadline(const struct job *job)
{
    double limit = job->config->sharing.time_limit;
    return limit > 0 && job->began >= 0 ? job->began + limit : INFINITY;
}

char *job_describe_time_limit(const struct job *job)
{
    return xformat("--time-limit ended the job after %s",
                   show_duration(job->config->sharing.time_limit).text);
}

int job_max_restarts(void)
{
    return cluster_settings()->max_restarts;
}

void job_make_env(struct job *job)
{
    AUTO_STRV struct strv variables =
        plan_job_variables(job->config, &job->allocation, job->id.text);
    strv_free(&job->env);
    job->env = strv_copy(job->config->env);
    env_merge(&job->env, &variables);
    env_merge(&job->env, &job->fixes);
}

void job_take_error_place(struct job *job, const json_t *result)
{
    job->error_place = field_int(result, "error_place");
    job->error_repeated = field_bool(result, "repeated");
}

void job_take_result(struct job *job, const json_t *result)
{
    cause_from_json(&job->cause, result);
    job_take_error_place(job, result);
    size_t i;
    json_t *role;
    json_array_foreach (json_object_get(result, "own"), i, role)
        json_object_set(json_array_get(job->ranks_report, i), "role", role);
}
