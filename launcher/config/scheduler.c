#include "launcher/config/scheduler.h"

#include "base/file.h"
#include "base/parse.h"
#include "base/proc.h"

enum scheduler { SCHEDULER_AUTO = 0, SCHEDULER_SLURM = 1, SCHEDULER_NONE = 2 };

/* The process that slurmstepd started. */
struct task_process {
    pid_t slurmstepd; /* 0 if it is not this process or an ancestor */
    bool runs_only_us;
};

/* As in `timeout 1h gpulaunch train.py`: our command line is the end of the wrapper's. */
static bool ends_in(const struct strv *words, const struct strv *ours)
{
    if (words->count < ours->count || !ours->count)
        return false;
    char *const *tail = words->items + words->count - ours->count;
    bool same = strcmp(path_name(tail[0]), path_name(ours->items[0])) == 0;
    for (size_t i = 1; i < ours->count; i++)
        same &= strcmp(tail[i], ours->items[i]) == 0;
    return same;
}

/* It replaces its command line with a title, and runs one command. */
static bool is_container_runtime(const struct strv *words)
{
    return words->count && (starts_with(words->items[0], "Apptainer runtime parent") ||
                            starts_with(words->items[0], "Singularity runtime parent"));
}

static struct task_process find_task(char *const *env)
{
    const char *text = env_get(env, "SLURM_TASK_PID");
    struct proc proc;
    int task;
    if (!text || !parse_int(text, 1, INT_MAX, &task))
        return (struct task_process){0};
    if (task == getpid())
        return (struct task_process){getppid(), true};
    AUTO_STRV struct strv ours = proc_read(getpid(), &proc) ? proc_words(&proc) : (struct strv){0};
    bool runs_only_us = true;
    for (pid_t pid = getppid(); pid > 0 && proc_read(pid, &proc); pid = proc.parent) {
        AUTO_STRV struct strv words = proc_words(&proc);
        /* The outermost decides: between it and us, `conda run` has a shell script. */
        runs_only_us = is_container_runtime(&words) ? runs_only_us : ends_in(&words, &ours);
        if (pid == task)
            return (struct task_process){proc.parent, runs_only_us};
    }
    return (struct task_process){0};
}

/* The shell of srun --pty. The variable alone is inherited by the steps that start from there. */
static bool is_interactive(char *const *env)
{
    AUTO_CLOSE int terminal =
        env_get(env, "SLURM_PTY_PORT") ? open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    return terminal >= 0;
}

/* A batch script inherits the variables of the step from which it was submitted. With hidepid,
 * slurmstepd's title is hidden, but such a cluster has cgroups. */
static bool is_batch_script(pid_t slurmstepd)
{
    struct proc proc;
    AUTO_STRV struct strv title =
        proc_read(slurmstepd, &proc) ? proc_words(&proc) : (struct strv){0};
    AUTO_FREE char *cgroup = title.count ? NULL : file_read("/proc/self/cgroup");
    return title.count ? strstr(title.items[0], ".batch") != NULL
                       : cgroup && strstr(cgroup, "/step_batch");
}

static const char *option_that_places_nodes(const struct reader *reader)
{
    for (int id = 0; id < OPTION_COUNT; id++)
        if ((option_specs[id].flags & PLACES_NODES) && value_given(reader, (enum option_id)id))
            return reader->options->sources[id];
    return NULL;
}

static void follow_step(struct config *config, struct placement *placement, struct reader *reader)
{
    struct meeting_config *meeting = &config->meeting;
    const struct slurm_job *slurm = &meeting->slurm;
    const char *given = NULL;
    int nodes;
    value_word(reader, OPT_NNODES, &given);
    placement->has_nnodes = given && parse_int(given, 1, INT_MAX, &nodes) &&
                            nodes == slurm->step_nodes && !value_given(reader, OPT_NODE_RANK);
    bool by_hand = (given && !placement->has_nnodes) || value_given(reader, OPT_NODE_RANK);
    bool undecided = slurm->may_be_bound && !by_hand && !value_given(reader, OPT_DRY_RUN);
    bool each_task = slurm->bound || undecided;
    placement->nodes = each_task ? slurm->tasks : slurm->step_nodes;
    placement->node_rank = each_task ? slurm->task : slurm->node;
    placement->host = slurm->step_nodes > 1 ? slurm->host : placement->host;
    placement->port = slurm->port;
    placement->run_id = slurm->id.text;
    if (undecided)
        meeting->role = SLURM_UNDECIDED;
    else if (!each_task && !slurm->first_on_node && !value_given(reader, OPT_NODE_RANK))
        meeting->role = SLURM_IDLE_TASK;
    if (slurm->node >= 0 && placement->node_rank >= 0 && placement->node_rank < placement->nodes &&
        placement->nodes <= MAX_NODES)
        return;
    error_set(reader->err, EXIT_USAGE,
              "Slurm's variables give this task no place among at most %d launchers "
              "(SLURM_STEP_NODELIST='%.200s'); give --scheduler none, --nnodes, --node-rank and "
              "--master-addr",
              MAX_NODES, env_get(config->env, "SLURM_STEP_NODELIST"));
    reader->failed = true;
}

static void follow_slurm(struct config *config, struct placement *placement, struct reader *reader)
{
    const struct slurm_job *slurm = &config->meeting.slurm;
    bool alone = value_given(reader, OPT_STANDALONE);
    config->meeting.role = SLURM_LAUNCHER;
    if (!slurm->nodes)
        value_reject(reader, OPT_SCHEDULER,
                     "SLURM_JOB_ID is not set; start gpulaunch with srun, and do not give a "
                     "container --cleanenv or --containall");
    else if (!slurm->tasks && slurm->nodes > 1 && !alone && !value_given(reader, OPT_NNODES))
        value_reject(reader, OPT_SCHEDULER,
                     "the allocation has %d nodes, but gpulaunch runs only on this one; write srun "
                     "before the command",
                     slurm->nodes);
    else if (slurm->tasks && !alone && !reader->failed)
        follow_step(config, placement, reader);
}

struct placement scheduler_place(struct config *config, struct reader *reader)
{
    static const char *const names[] = {
        [SCHEDULER_AUTO] = "auto", [SCHEDULER_SLURM] = "slurm", [SCHEDULER_NONE] = "none", NULL};
    struct meeting_config *meeting = &config->meeting;
    int scheduler = SCHEDULER_AUTO;
    value_choice(reader, OPT_SCHEDULER, names, &scheduler);
    struct task_process task = find_task(config->env);
    meeting->slurmstepd = task.slurmstepd;
    bool in_step = env_get(config->env, "SLURM_STEP_ID") && !is_batch_script(task.slurmstepd) &&
                   (task.runs_only_us || !is_interactive(config->env));
    meeting->slurm = slurm_read(config->env, in_step);
    struct placement placement = {.nodes = 1,
                                  .node_rank = -1,
                                  .host = "127.0.0.1",
                                  .ignores_slurm = scheduler == SCHEDULER_NONE,
                                  .wrapped = !task.runs_only_us,
                                  .option = option_that_places_nodes(reader)};
    bool is_torchrun = strcmp(path_name(config->invoked_as), "torchrun") == 0;
    bool is_plain = meeting->slurm.tasks && !placement.wrapped && !placement.option && !is_torchrun;
    if (command_specs[config->command_id].has_nodes &&
        (scheduler == SCHEDULER_SLURM || (scheduler == SCHEDULER_AUTO && is_plain)))
        follow_slurm(config, &placement, reader);
    return placement;
}
