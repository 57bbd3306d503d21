#include "launcher/cmd/commands.h"
#include "launcher/cmd/idle_task.h"
#include "launcher/job/detach.h"
#include "launcher/job/state.h"

int command_run(const struct config *config, struct error *err)
{
    if (!config->command.count && config->exec)
        return FAIL(err, EXIT_USAGE,
                    "no command was given; try gpulaunch exec --gpus 0,1 bash train.sh");
    if (!config->command.count)
        return FAIL(err, EXIT_USAGE,
                    "no script was given; try gpulaunch --gpus 0,1 train.py, or gpulaunch --help");
    if (config->meeting.slurm == SLURM_IDLE_TASK)
        return idle_task_run(config);
    if (config->sharing.detach && !config->dry_run)
        return detach_run(config, job_run, err);
    return front_run(config, job_run);
}
