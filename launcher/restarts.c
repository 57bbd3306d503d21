#include "launcher/restarts.h"

#include "launcher/attempt.h"
#include "launcher/console.h"
#include "launcher/gpu_memory.h"
#include "launcher/precheck.h"
#include "launcher/supervisor.h"

static bool may_restart(const struct job *job)
{
    if (!job->outcome.cause.kind || job->outcome.attempts > job->config->max_restarts ||
        supervisor_stop_requests()->first)
        return false;
    if (job->hopeless)
        say_always("not restarting, since a new attempt would meet the same obstacle");
    return !job->hopeless;
}

int restarts_run(struct job *job, struct error *err)
{
    if (precheck_run(job, err) < 0)
        return -1;
    for (;;) {
        if (supervisor_check_stop(err) < 0 || attempt_run(job, err) < 0)
            return -1;
        gpu_memory_confirm(job);
        if (!may_restart(job))
            return 0;
        say_always("%s", job->outcome.cause.message);
        say_always("restarting the ranks (restart %d of %d)", job->outcome.attempts,
                   job->config->max_restarts);
        if (job_renew_gpus(job, err) < 0 ||
            (job->allocation.used.count && precheck_run(job, err) < 0))
            return -1;
    }
}
