#include "launcher/cmd/gpu_usage.h"

#include "launcher/gpus/query.h"
#include "launcher/process/supervisor.h"

static bool is_here(const void *table, pid_t pid)
{
    return process_find_listed(table, pid);
}

int64_t gpu_usage_unexplained(const struct gpu_usage *usage, const struct gpu *gpu)
{
    int64_t rest = gpu_unexplained_memory(gpu, is_here, &usage->table);
    /* The driver's own tables grow with what is allocated, and are listed under no process. */
    return rest > gpu_idle_memory_limit(gpu) + (gpu->memory_used / 50) ? rest : 0;
}

static void read_usage(struct gpu_usage *usage, const struct config *config,
                       enum process_depth depth)
{
    bool shows_health = config->command_id == COMMAND_PS;
    query_gpus(&usage->inventory,
               &(struct gpu_query){.env = config->env,
                                   .timeout = config->check.timeout,
                                   .depth = shows_health ? INVENTORY_ALL : INVENTORY_USE,
                                   .in_order = config->gpus &&
                                               env_get(config->env, "CUDA_VISIBLE_DEVICES")});
    usage->table = process_table_read(&usage->inventory, depth);
    for (size_t i = 0; depth != READ_ALL && i < usage->inventory.count; i++) {
        if (gpu_usage_unexplained(usage, &usage->inventory.items[i])) {
            process_table_read_the_rest(&usage->table, &usage->inventory);
            return;
        }
    }
}

int gpu_usage_make(struct gpu_usage *usage, const struct config *config, enum process_depth depth,
                   double seconds, struct error *err)
{
    read_usage(usage, config, depth);
    if (leftovers_classify(&usage->table, &usage->inventory, NULL, 0) && seconds > 0) {
        AUTO_GPU_USAGE struct gpu_usage before = *usage;
        supervisor_wait(loop_now()); /* so that the scan's own time does not count as watching */
        supervisor_pause(seconds);
        read_usage(usage, config, depth);
        leftovers_classify(&usage->table, &usage->inventory, &before.table, seconds);
    }
    return supervisor_check_stop(err);
}

void gpu_usage_free(struct gpu_usage *usage)
{
    process_table_free(&usage->table);
    inventory_free(&usage->inventory);
}
