/* The commands other than a launch. Each gets the validated configuration, and gives the exit
 * code, or -1. */
#pragma once

#include "launcher/config/config.h"
#include "launcher/process/front.h"

int command_check(const struct config *config, struct error *err);
int command_ps(const struct config *config, struct error *err);
int command_show(const struct config *config, struct error *err);
int command_logs(const struct config *config, struct error *err);
int command_stacks(const struct config *config, struct error *err);
int command_stop(const struct config *config, struct error *err);
int command_wait(const struct config *config, struct error *err);
int command_clean(const struct config *config, struct error *err);

/* For a command that takes one job. */
static inline int command_refuse_more_jobs(const struct config *config, struct error *err)
{
    if (config->command.count > 1)
        return FAIL(err, EXIT_USAGE, "%s takes one job, but was also given '%s'",
                    command_specs[config->command_id].name, config->command.items[1]);
    return 0;
}

/* For a command that starts helpers: runs `work` in a supervisor. */
static inline int command_supervise(const struct config *config,
                                    int (*work)(void *, struct error *), void *context)
{
    return front_run(&(struct supervision){work, context, config->stop_signals,
                                           config->longest_shutdown, config->env,
                                           config->meeting.slurmstepd});
}
