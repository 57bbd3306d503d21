/* Where srun has started several tasks on a node: which of them start ranks, and what the rest do.
 *
 * Tasks may have GPUs of their own, or share some, and Slurm's variables do not say which. They do
 * not show a binding on a node with one task, and under a device cgroup every task has the same
 * numbers. So the tasks compare the UUIDs that they see, in a rendezvous of their own. */
#include "base/abstract_socket.h"
#include "base/proc.h"
#include "base/spawn.h"
#include "health/gpus/inventory.h"
#include "launcher/cluster/cluster.h"
#include "launcher/cmd/commands.h"
#include "launcher/gpus/query.h"
#include "launcher/process/supervisor.h"

#include <sys/mman.h>

#define SECONDS_TO_APPEAR 10
#define MICROSECONDS_BETWEEN_CALLS 50000 /* no event tells that an abstract name has been bound */

/* In memory that the supervisor shares with the process that started it. */
static struct division {
    int launchers, rank;
    char visible[4096]; /* the new CUDA_VISIBLE_DEVICES; "" if it stays */
} *division;

static json_t *read_gpus(const struct config *config, struct error *err)
{
    const struct slurm_job *slurm = &config->meeting.slurm;
    AUTO_INVENTORY struct inventory inventory = {0};
    if (env_get(config->env, "SLURM_STEP_GPUS"))
        query_gpus(&inventory, &(struct gpu_query){.env = config->env,
                                                   .timeout = config->check.timeout,
                                                   .in_order = true});
    if (supervisor_check_stop(err) < 0)
        return NULL;
    AUTO_GPU_SET struct gpu_set visible = visible_gpus(&inventory, config->env, NULL);
    /* A GPU that NVML does not show is another vendor's, or faulty. This task keeps it. */
    if (!visible.count && slurm->bound)
        return json_pack("[i]", slurm->task);
    return gpu_set_uuids(&visible);
}

/* `kept` has positions among the GPUs that this task sees. */
static void keep_gpus(char *const *env, const json_t *kept)
{
    AUTO_STRV struct strv entries = strv_split(env_get(env, "CUDA_VISIBLE_DEVICES"), ",");
    AUTO_TEXT struct text list = {0};
    for (size_t i = 0; i < json_array_size(kept); i++) {
        size_t position = (size_t)json_integer_value(json_array_get(kept, i));
        if (position < entries.count)
            text_item(&list, ",", "%s", entries.items[position]);
        else
            text_item(&list, ",", "%zu", position);
    }
    snprintf(division->visible, sizeof division->visible, "%s", text_get(&list));
}

static int exchange(const struct config *config, struct error *err)
{
    const struct slurm_job *slurm = &config->meeting.slurm;
    json_auto_t *gpus = read_gpus(config, err);
    if (!gpus)
        return -1;
    cluster_request_join();
    if (cluster_await_round(INFINITY, err) < 0)
        return -1;
    json_auto_t *result = cluster_end_round(
        json_pack("{si si sO si}", "node", slurm->node, "task", slurm->task, "gpus", gpus,
                  "allocated", json_is_string(json_array_get(gpus, 0)) ? slurm->gpus : 0));
    if (!cluster_state().has_result)
        return cluster_interrupt(err);
    const json_t *own = json_object_get(result, "own");
    const json_t *kept = json_object_get(own, "kept");
    division->launchers = (int)field_int(result, "launchers");
    division->rank = (int)field_int(own, "rank");
    if (json_array_size(kept) < json_array_size(gpus))
        keep_gpus(config->env, kept);
    if (division->rank != 0)
        return 0;
    if (division->launchers < slurm->tasks)
        say_warning("%s", IDLE_TASKS);
    if (field_int(result, "unused"))
        say_warning("no task sees %lld of the allocated GPUs, so they are not used; give srun "
                    "--ntasks-per-node=1, and leave out --gpu-bind",
                    field_int(result, "unused"));
    return 0;
}

static int meet_tasks(void *context, struct error *err)
{
    const struct config *config = context;
    const struct slurm_job *slurm = &config->meeting.slurm;
    /* In a heterogeneous step, several tasks of the first node can have SLURM_LOCALID=0. */
    AUTO_CLOSE int lock =
        slurm->node == 0 ? abstract_bind(make_label("slurm/%s", slurm->id.text).text) : -1;
    struct rdzv_settings rdzv = config->meeting.rdzv;
    rdzv.purpose = "Slurm task";
    rdzv.once = true;
    rdzv.is_static = false;
    rdzv.is_host = lock >= 0;
    rdzv.node_rank = -1;
    cluster_open(&rdzv, NULL, task_gpus_divide);
    cluster_connect(&rdzv);
    int result = exchange(config, err);
    cluster_disconnect();
    return result;
}

int srun_tasks_divide(struct config *config, struct error *err)
{
    division =
        mmap(NULL, sizeof *division, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (division == MAP_FAILED)
        return FAIL(err, EXIT_SETUP, "cannot start: %s; see ulimit -v", strerror(errno));

    int exit_code = command_supervise(config, meet_tasks, config);
    config_place_task(config, division->launchers, division->rank);
    if (*division->visible) {
        if (!config->own_env.items)
            config->own_env = strv_copy(config->env);
        env_set(&config->own_env, "CUDA_VISIBLE_DEVICES", "%s", division->visible);
        config->env = config->own_env.items;
    }

    return exit_code;
}

static bool find_first_task(const struct config *config, struct proc *task)
{
    AUTO_NUMBERS struct numbers all = proc_all();
    FOR_EACH (pid, all) {
        if (!proc_read(*pid, task) || task->parent != config->meeting.slurmstepd)
            continue;
        AUTO_STRV struct strv env = proc_environment(task);
        if (strv_has(&env, "SLURM_LOCALID=0") &&
            same_text(env_get(env.items, "SLURM_JOB_ID"), env_get(config->env, "SLURM_JOB_ID")) &&
            same_text(env_get(env.items, "SLURM_STEP_ID"), env_get(config->env, "SLURM_STEP_ID")))
            return true;
    }
    return false;
}

static struct label launcher_name(const struct config *config)
{
    return make_label("slurm/%s/launcher", config->meeting.slurm.id.text);
}

int srun_task_announce(const struct config *config)
{
    if (config->meeting.slurm.tasks <= config->meeting.slurm.step_nodes)
        return -1;
    int fd = abstract_bind(launcher_name(config).text);
    if (fd >= 0 && listen(fd, SOMAXCONN) < 0)
        close_at(&fd);
    return fd;
}

/* Slurm may be set to end a step soon after any of its tasks exits, and under `srun -K` does so at
 * once if one dies of a signal. So this task lives as long as the launcher, whatever it gets. */
int srun_task_wait(const struct config *config, bool have_met)
{
    signals_take_over();
    struct proc first;
    bool found = false;
    AUTO_CLOSE int connection = -1;
    double deadline = clock_now() + SECONDS_TO_APPEAR;
    while ((connection = abstract_connect(launcher_name(config).text)) < 0) {
        /* The first task may have other work to do before it starts gpulaunch. */
        if (!found && !have_met)
            found = find_first_task(config, &first);
        if (found ? !proc_is_alive(&first) : clock_now() > deadline)
            return 0;
        usleep(MICROSECONDS_BETWEEN_CALLS);
    }
    /* The launcher never accepts it, so it is reset when the launcher ends. */
    while (abstract_peer(connection).uid == geteuid() &&
           poll(&(struct pollfd){.fd = connection}, 1, -1) < 0 && errno == EINTR)
        ;
    return 0;
}
