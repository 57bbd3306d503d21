#include "launcher/cmd/clean_report.h"

#include "health/leftovers/ancestors.h"

static void add_gpus(struct text *text, uint64_t gpus)
{
    int numbers[64];
    size_t count = 0;
    for (int i = 0; i < 64; i++)
        if (gpus >> i & 1)
            numbers[count++] = i;
    text_printf(text, count ? "GPU%s " : "a GPU that cannot be named%.0s", plural(count));
    text_add_numbers(text, numbers, count);
}

static void add_identity(struct text *text, const struct process *process)
{
    enum { SHOWN = 300 };
    AUTO_FREE char *command = process_command(process);
    /* A command line could otherwise forge lines of the evidence. */
    for (char *c = command; (c = strchr(c, '\n'));)
        *c = ' ';
    text_printf(text, "  pid %d, user %s, started %s ago, on ", process->proc.pid,
                gpu_usage_user(process_user(process)).text,
                show_duration(proc_age(&process->proc)).text);
    add_gpus(text, process_gpus(process) | process->listed);
    text_printf(text, "%s\n    %.*s%s\n", process->listed ? "" : " (not listed by nvidia-smi)",
                SHOWN, command, strlen(command) > SHOWN ? "..." : "");
}

void cleanup_describe_process(struct text *text, const struct process *process)
{
    add_identity(text, process);
    text_printf(text, "    %s\n", process->why);
}

static void add_strangers(struct text *text, const struct process_table *table,
                          const struct gpu *gpu)
{
    for (const struct process *other = table->items; other < table->items + table->count; other++) {
        if (!other->unreadable || !(other->listed & gpu_bit(gpu)) ||
            ancestor_launcher(table, other))
            continue;
        text_printf(text,
                    "GPU %d has a process that you may not look into, and that may be healthy:\n",
                    gpu->index);
        add_identity(text, other);
        if (process_user(other) != geteuid())
            text_printf(text, "    %s can run: gpulaunch clean --gpus %d\n",
                        gpu_usage_user(process_user(other)).text, gpu->index);
        text_printf(text, "    the administrator can run: sudo gpulaunch clean --gpus %d\n",
                    gpu->index);
    }
}

/* Adds the pids that NVML lists and that hold no GPU here. */
static void add_outsiders(struct text *pids, const struct process_table *table,
                          const struct gpu *gpu)
{
    for (size_t i = 0; i < gpu->processes.count; i++)
        if (!process_may_be_listed(process_table_find(table, gpu->processes.items[i].pid)))
            text_item(pids, ", ", "%d", gpu->processes.items[i].pid);
}

void cleanup_advise_others(struct text *text, const struct gpu_usage *usage, const struct gpu *gpu)
{
    const struct process_table *table = &usage->table;
    add_strangers(text, table, gpu);
    int64_t bytes = gpu_usage_unexplained(usage, gpu);
    if (!bytes)
        return;
    AUTO_TEXT struct text holders = {0};
    AUTO_TEXT struct text outsiders = {0};
    add_outsiders(&outsiders, table, gpu);
    for (size_t i = 0; i < table->count && holders.length < 200; i++)
        if (process_gpus(&table->items[i]) & ~table->items[i].listed & gpu_bit(gpu))
            text_item(&holders, ", ", "%d", table->items[i].proc.pid);
    text_printf(text, "GPU %d has %s in use that ", gpu->index, show_size((uint64_t)bytes).text);
    if (holders.length)
        text_printf(text, "NVML lists under no process here. It may belong to pid %s, which %s",
                    holders.data, "holds its device and was left alone.\n");
    else if (outsiders.length)
        text_printf(text,
                    "is held from outside this container, or by a process hidden from you: NVML "
                    "lists pid %s, which holds no GPU here.\n",
                    outsiders.data);
    else
        text_printf(text, "no process that can be seen from here holds: it is another user's, "
                          "another container's, or no process's at all.\n");
    text_printf(text,
                "  on the host, the administrator can run: sudo gpulaunch clean --gpus %s; sudo "
                "fuser -v /dev/nvidia%d\n",
                gpu->uuid, gpu_minor(gpu));
    if (!holders.length && !outsiders.length)
        text_printf(text, "  and if that finds no process: sudo nvidia-smi --gpu-reset -i %s\n",
                    gpu->uuid);
}
