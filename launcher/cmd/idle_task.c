/* An extra task of srun on a node starts nothing. It exits only when the node's first task does,
 * since Slurm may be set to end a step soon after any of its tasks exits. */
#include "base/proc.h"
#include "launcher/cmd/commands.h"

#define SECONDS_TO_APPEAR 2

static bool has_variables(const struct proc *task, const struct strv *wanted)
{
    AUTO_STRV struct strv env = proc_environment(task);
    for (size_t i = 0; i < wanted->count; i++)
        if (!strv_has(&env, wanted->items[i]))
            return false;
    return true;
}

static bool find_first_task(char *const *env, struct proc *task)
{
    AUTO_STRV struct strv wanted = {0};
    strv_add(&wanted, "SLURM_LOCALID=0");
    strv_addf(&wanted, "SLURM_JOB_ID=%s", env_get(env, "SLURM_JOB_ID"));
    strv_addf(&wanted, "SLURM_STEP_ID=%s", env_get(env, "SLURM_STEP_ID"));
    AUTO_PIDS struct pids all = proc_all();
    for (size_t i = 0; i < all.count; i++)
        if (proc_read(all.items[i], task) && task->parent == getppid() &&
            has_variables(task, &wanted))
            return true;
    return false;
}

int idle_task_run(const struct config *config)
{
    /* The first task passes these on to the ranks; here they would end the task. */
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
    struct proc task;
    for (double deadline = clock_now() + SECONDS_TO_APPEAR; !find_first_task(config->env, &task);
         usleep(100000))
        if (clock_now() > deadline)
            return 0;
    while (proc_is_alive(&task))
        usleep(250000);
    return 0;
}
