#include "launcher/cmd/commands.h"
#include "launcher/front.h"
#include "launcher/job.h"

int command_run(const struct config *config, struct error *err)
{
    if (!config->command.count)
        return FAIL(err, EXIT_USAGE,
                    "no script was given; try gpulaunch --gpus 0,1 train.py, or gpulaunch --help");
    return front_run(config, job_run);
}
