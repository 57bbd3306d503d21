#include "launcher/standby.h"

#include "base/clock.h"
#include "base/proc.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SECONDS_TO_APPEAR 2

static bool has_variables(pid_t pid, const struct strv *wanted)
{
    AUTO_FREE char *path = xformat("/proc/%d/environ", pid);
    AUTO_FREE char *entry = NULL;
    FILE *file = fopen(path, "re");
    size_t found = 0;
    for (size_t size = 0; file && getdelim(&entry, &size, '\0', file) > 0;)
        found += strv_has(wanted, entry);
    if (file)
        fclose(file);
    return found >= wanted->count;
}

static bool find_first_task(char *const *env, struct proc *task)
{
    AUTO_STRV struct strv wanted = {0};
    strv_add(&wanted, "SLURM_LOCALID=0");
    strv_addf(&wanted, "SLURM_JOB_ID=%s", env_get(env, "SLURM_JOB_ID"));
    strv_addf(&wanted, "SLURM_STEP_ID=%s", env_get(env, "SLURM_STEP_ID"));
    AUTO_PIDS struct pids all = proc_all();
    for (size_t i = 0; i < all.count; i++)
        if (proc_read(all.items[i], task) && task->parent == getppid() && task->state != 'D' &&
            has_variables(task->pid, &wanted))
            return true;
    return false;
}

int standby_run(const struct config *config)
{
    /* The first task passes these on to the ranks; here they would end the task. */
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
    struct proc task;
    for (double deadline = clock_now() + SECONDS_TO_APPEAR; !find_first_task(config->env, &task);
         usleep(100000))
        if (clock_now() > deadline)
            return 0;
    for (struct proc now;
         proc_read(task.pid, &now) && now.started == task.started && now.state != 'Z';)
        usleep(250000);
    return 0;
}
