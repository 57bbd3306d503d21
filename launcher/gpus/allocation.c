#include "launcher/gpus/allocation.h"

#include "health/gpus/visible.h"
#include "launcher/gpus/auto_pick.h"
#include "launcher/gpus/list.h"
#include "launcher/gpus/numa.h"

static int choose(struct allocation *allocation, const struct config *config, const char *list,
                  const struct inventory *inventory, struct error *err)
{
    if (inventory->driver == DRIVER_BROKEN)
        return FAIL(err, EXIT_SETUP, "%s", inventory->problem);
    if (!list) {
        AUTO_RESERVATIONS struct reservations reserved = reservations_read(config->env);
        AUTO_GPU_SURVEY struct gpu_survey survey = {0};
        if (gpu_survey(&survey, config, inventory, NULL, &reserved, err) != PICKED)
            return -1;
        gpu_pick_closest(&allocation->visible, &survey.available, survey.needed);
        return 0;
    }
    if (gpu_list_select(list, inventory, config->env, &allocation->visible, err) == 0)
        return 0;
    AUTO_TEXT struct text existing = {0};
    if (inventory->count)
        inventory_describe(&existing, inventory);
    else
        text_printf(&existing,
                    " no GPU%s%s\nfor a CPU job, leave out --gpus and give --nproc-per-node",
                    *inventory->problem ? ": " : "", inventory->problem);
    return FAIL(err, err->exit_code, "%s%s'%.200s': %s\nthis node has%s%s", config->gpus_source,
                *config->gpus_source == '-' ? " " : "=", config->gpus, err->text,
                inventory->count ? ":" : "", text_get(&existing));
}

int allocation_count_ranks(const struct config *config, int gpus)
{
    struct cpus cpus = cpus_allowed();
    switch (config->count) {
    case COUNT_GIVEN:
        return config->ranks;
    case COUNT_GPUS:
        return gpus;
    case COUNT_CPUS:
        return cpus_count(&cpus);
    case COUNT_AUTO:
        return gpus ? gpus : cpus_count(&cpus);
    case COUNT_DEFAULT:
        break;
    }
    bool one_per_gpu = config->gpus || config->meeting.role == SLURM_LAUNCHER;
    return one_per_gpu && gpus && !config->exec ? gpus : 1;
}

int allocation_make(struct allocation *allocation, const struct config *config,
                    const struct inventory *inventory, struct error *err)
{
    return allocation_make_from(allocation, config,
                                config->sharing.auto_count ? NULL : config->gpus, inventory, err);
}

int allocation_make_from(struct allocation *allocation, const struct config *config,
                         const char *list, const struct inventory *inventory, struct error *err)
{
    *allocation = (struct allocation){.chosen = config->gpus != NULL, .pooled = config->exec};
    if (!allocation->chosen)
        allocation->visible = visible_gpus(inventory, config->env, NULL);
    else if (choose(allocation, config, list, inventory, err) < 0)
        return -1;
    bool counts_gpus = config->count == COUNT_GPUS || config->count == COUNT_AUTO ||
                       (config->count == COUNT_DEFAULT && config->meeting.role == SLURM_LAUNCHER &&
                        env_get(config->env, "SLURM_STEP_GPUS"));
    if (counts_gpus && inventory->driver == DRIVER_BROKEN)
        return FAIL(err, EXIT_SETUP, "cannot count the GPUs for --nproc-per-node: %s",
                    inventory->problem);
    allocation->ranks = allocation_count_ranks(config, (int)allocation->visible.count);
    if (!allocation->ranks)
        return FAIL(err, EXIT_USAGE, "--nproc-per-node 'gpu': %s; give a number, or auto",
                    inventory->driver == DRIVER_READY ? "no GPU is visible" : inventory->problem);
    allocation->allocated = config->meeting.role == SLURM_LAUNCHER &&
                            config->count != COUNT_GIVEN && config->count != COUNT_CPUS;
    if (config->output.stdin_rank >= allocation->ranks)
        return FAIL(err, EXIT_USAGE, "--stdin-rank '%d': the local ranks are 0 to %d",
                    config->output.stdin_rank, allocation->ranks - 1);
    for (size_t i = 0; i < allocation->visible.count &&
                       (allocation->chosen || allocation->pooled || i < (size_t)allocation->ranks);
         i++)
        gpu_set_add(&allocation->used, allocation->visible.gpus[i]);
    return 0;
}

const struct gpu *allocation_gpu(const struct allocation *allocation, int local_rank)
{
    return !allocation->pooled && (size_t)local_rank < allocation->used.count
               ? allocation->used.gpus[local_rank]
               : NULL;
}

void allocation_describe(struct text *text, const struct allocation *allocation)
{
    const struct gpu_set *used = &allocation->used;
    bool same_model = true;
    for (size_t i = 0; i < used->count; i++)
        same_model &= strcmp(used->gpus[i]->name, used->gpus[0]->name) == 0;
    for (size_t i = 0; i < used->count; i++) {
        text_printf(text, "%s", i ? ", " : "");
        if (i < (size_t)allocation->ranks && !allocation->pooled)
            text_printf(text, "local rank %zu on ", i);
        text_printf(text, "%s = cuda:%zu", gpu_label(used->gpus[i]).text, i);
        if (!same_model || i + 1 == used->count)
            text_printf(text, " (%s)", used->gpus[i]->name);
    }
}

void allocation_free(struct allocation *allocation)
{
    gpu_set_free(&allocation->visible);
    gpu_set_free(&allocation->used);
}
