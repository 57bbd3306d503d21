#include "launcher/check/full.h"
#include "launcher/cmd/commands.h"
#include "launcher/cmd/idle_task.h"
#include "launcher/process/front.h"

int command_check(const struct config *config, struct error *err)
{
    if (config->command.count)
        return FAIL(err, EXIT_USAGE,
                    "check takes no script, but was given '%s'; to launch a script named check, "
                    "write ./check",
                    config->command.items[0]);
    if (config->meeting.slurm == SLURM_IDLE_TASK)
        return idle_task_run(config);
    return front_run(config, full_check_run);
}
