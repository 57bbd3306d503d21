/* `gpulaunch clean`: lists leftovers (health/leftovers/leftovers.h) and asks. It then kills exactly
 * those processes, identified by pid and start time, and confirms that their memory is freed. */
#include "base/containment.h"
#include "base/host.h"
#include "launcher/cmd/commands.h"
#include "launcher/cmd/gpu_usage.h"
#include "launcher/console/table.h"
#include "launcher/gpus/allocation.h"
#include "launcher/gpus/query.h"
#include "launcher/process/supervisor.h"

#define SECONDS_TO_WATCH 3 /* orphaned ranks, to see whether they are idle */
#define LONGEST_COMMAND 300
#define SECONDS_AFTER_TERM 3
#define SECONDS_AFTER_KILL 30 /* the driver is slow to free a large process */

struct cleanup {
    const struct config *config;
    struct gpu_usage seen;
    struct numbers named;
    uint64_t gpus; /* of --gpus, or all */
    struct procs to_kill;
    struct gpu_usage after; /* after the kill */
    struct text memory;     /* what became of each GPU's */
    uint64_t freed;         /* the GPUs that `to_kill` uses */
};

/* Other users choose their processes' names, which must not control the terminal. */
static void print(const char *text)
{
    AUTO_FREE char *safe = printable(text);
    output_print(safe);
}

/* Returns whether the text has pids, and nothing else. An empty one, as from an unset variable,
 * must not select all leftovers. */
static bool add_pids(struct numbers *named, const char *typed)
{
    AUTO_FREE char *clean = parse_clean(typed);
    AUTO_STRV struct strv words = strv_split(clean, ", \t\r\n");
    FOR_EACH (word, words)
        if (!parse_int(*word, 1, INT_MAX, APPEND(named->items, named->count)))
            return false;
    return words.count > 0;
}

static int read_gpus(struct cleanup *cleanup, struct error *err)
{
    const struct inventory *inventory = &cleanup->seen.inventory;
    const char *typed = cleanup->config->gpus;
    AUTO_GPU_SET struct gpu_set chosen = {0};
    if (inventory->driver == DRIVER_BROKEN && typed)
        return FAIL(err, EXIT_SETUP, "%s\nwithout --gpus, clean uses only the device files",
                    inventory->problem);
    if (inventory->driver == DRIVER_BROKEN)
        say_warning("%s\nusing only the device files", inventory->problem);
    /* No environment: CUDA_VISIBLE_DEVICES limits jobs, but not what clean looks at. */
    if (typed && gpu_list_select(typed, inventory, (char *[]){NULL}, &chosen, err) < 0)
        return FAIL(err, err->exit_code, "%s '%.200s': %.*s; gpulaunch ps lists the GPUs",
                    cleanup->config->gpus_source, typed, (int)strcspn(err->text, "\n"), err->text);
    cleanup->gpus = typed ? 0 : UINT64_MAX;
    FOR_EACH (gpu, chosen)
        cleanup->gpus |= gpu_bit(*gpu);
    return 0;
}

static bool is_in_scope(const struct cleanup *cleanup, const struct process *process)
{
    if (cleanup->named.count && !numbers_has(&cleanup->named, process->proc.pid))
        return false;
    return !cleanup->config->gpus || (process_gpus(process) | process->listed) & cleanup->gpus;
}

static bool may_kill(const struct cleanup *cleanup, const struct process *process)
{
    bool is_named_orphan = cleanup->named.count && process->kind == PROCESS_ORPHAN;
    return (process->kind == PROCESS_LEFTOVER || is_named_orphan) && is_in_scope(cleanup, process);
}

static const char *why_spared(const struct cleanup *cleanup, const struct process *process)
{
    if (!process)
        return "there is no such process";
    if (process->unreadable)
        return "you have no permission to inspect it; its user can run gpulaunch clean, and the "
               "administrator sudo gpulaunch clean";
    if (!is_in_scope(cleanup, process))
        return "it is not on any GPU of --gpus";
    return text_or(process->why,
                   process->holds ? "it has no launcher's variables" : "it holds no GPU");
}

static int check_named(const struct cleanup *cleanup, struct error *err)
{
    FOR_EACH (pid, cleanup->named) {
        const struct process *process = process_table_find(&cleanup->seen.table, *pid);
        if (!process || !may_kill(cleanup, process))
            return FAIL(
                err, EXIT_USAGE,
                "pid %d is not known to be a leftover, so nothing was killed: %s\nwithout pids, "
                "gpulaunch clean lists the leftovers",
                *pid, why_spared(cleanup, process));
    }
    return 0;
}

static void describe_process(struct text *text, const struct process *process)
{
    AUTO_FREE char *command = process_command(process);
    AUTO_FREE char *line = line_cut(command, LONGEST_COMMAND, true);
    text_printf(text, "  pid %d, user %s, started %s ago, on ", process->proc.pid,
                user_name(process_user(process)).text,
                show_duration(proc_age(&process->proc)).text);
    AUTO_NUMBERS struct numbers gpus = {0};
    for (int i = 0; i < 64; i++)
        if ((process_gpus(process) | process->listed) >> i & 1)
            numbers_add(&gpus, i);
    if (gpus.count)
        text_add_list(text, "GPU", &gpus);
    else
        text_printf(text, "an unknown GPU");
    text_printf(text, "%s\n    %s\n", process->listed ? "" : " (not listed by nvidia-smi)", line);
}

static void list_processes(struct cleanup *cleanup)
{
    AUTO_TEXT struct text to_kill = {0};
    AUTO_TEXT struct text left = {0};
    AUTO_TEXT struct text orphans = {0};
    FOR_EACH (process, cleanup->seen.table) {
        if (process->kind == PROCESS_NORMAL || !is_in_scope(cleanup, process))
            continue;
        struct text *list = &left;
        if (may_kill(cleanup, process)) {
            list = &to_kill;
            *APPEND(cleanup->to_kill.items, cleanup->to_kill.count) = process->proc;
            cleanup->freed |= process_gpus(process);
        } else if (process->kind == PROCESS_ORPHAN) {
            text_printf(&orphans, " %d", process->proc.pid);
        }
        describe_process(list, process);
        text_printf(list, "    %s\n", process->why);
    }
    AUTO_TEXT struct text all = {0};
    if (left.length)
        text_printf(&all, "Left alone:\n%s", left.data);
    if (orphans.length)
        text_printf(&all, "To kill the orphaned ranks anyway: gpulaunch clean%s\n", orphans.data);
    if (to_kill.length)
        text_printf(&all, "%s:\n%s", cleanup->named.count ? "Named" : "Leftovers", to_kill.data);
    else
        text_printf(&all, "No leftovers were found%s.\n", geteuid() ? " among your processes" : "");
    print(all.data);
}

/* Standard input is not made non-blocking for the loop, since the shell shares that flag. */
static bool user_confirms(size_t count)
{
    dprintf(STDERR_FILENO, "gpulaunch: kill %zu process%s? [y/N] ", count, count == 1 ? "" : "es");
    AUTO_TEXT struct text line = {0};
    char byte = 0;
    while (byte != '\n' && line.length < 100 && !supervisor_stop_requests()->first) {
        if (loop_is_paused() || poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) < 1)
            supervisor_wait(loop_now() + 0.05);
        else if (read(STDIN_FILENO, &byte, 1) == 1)
            text_add(&line, &byte, 1);
        else
            break;
    }
    if (byte != '\n' || !isatty(STDIN_FILENO))
        dprintf(STDERR_FILENO, "\n");
    AUTO_FREE char *answer = parse_clean(text_get(&line));
    return strcasecmp(answer, "y") == 0 || strcasecmp(answer, "yes") == 0;
}

/* The prompt may wait for hours. By then an idle job may be active, or a pid reused. */
static int look_again(struct cleanup *cleanup, struct error *err)
{
    AUTO_GPU_USAGE struct gpu_usage now = {0};
    if (gpu_usage_make(&now, cleanup->config, READ_MARKED, SECONDS_TO_WATCH, err) < 0)
        return -1;
    struct procs *to_kill = &cleanup->to_kill;
    for (size_t i = to_kill->count; i-- > 0;) {
        struct proc *proc = &to_kill->items[i];
        const struct process *process = process_table_find(&now.table, proc->pid);
        if (!process || !proc_is_same(proc, &process->proc) || process->proc.state == 'Z')
            say_always("pid %d has ended by itself", proc->pid);
        else if (!may_kill(cleanup, process))
            say_always("pid %d no longer looks like a leftover, and is left alone", proc->pid);
        else
            continue;
        *proc = to_kill->items[--to_kill->count];
    }
    return 0;
}

/* Returns the processes that are still alive after `seconds`. They are not our children, and not
 * every kernel has pidfds, so no event tells of their end. */
static struct numbers signal_and_wait(const struct procs *procs, int signal, double seconds)
{
    FOR_EACH (proc, *procs)
        proc_signal(proc, signal);
    for (double deadline = loop_now() + seconds;; supervisor_pause(0.02)) {
        struct numbers left = {0};
        FOR_EACH (proc, *procs)
            if (proc_is_alive(proc))
                numbers_add(&left, proc->pid);
        if (!left.count || loop_now() >= deadline || supervisor_stop_requests()->first)
            return left;
        numbers_free(&left);
    }
}

/* Reads the GPUs again, and describes each in `memory`. Returns whether one has freed no memory,
 * and has memory in use that no process explains. */
static bool memory_is_pending(void *context)
{
    struct cleanup *cleanup = context;
    struct gpu_usage *now = &cleanup->after;
    gpu_usage_free(now);
    text_free(&cleanup->memory);
    if (gpu_usage_make(now, cleanup->config, READ_ALL, 0, &(struct error){0}) < 0)
        return false;
    bool is_pending = false;
    FOR_EACH (before, cleanup->seen.inventory) {
        const struct gpu *after = inventory_find(&now->inventory, before->uuid);
        if (!(cleanup->freed & gpu_bit(before)) || before->is_slice)
            continue;
        if (!after || after->memory_used < 0 || before->memory_used < 0) {
            text_printf(&cleanup->memory, "GPU %d does not report whether its memory came back.\n",
                        before->index);
            continue;
        }
        bool has_fallen = after->memory_used <= before->memory_used - LEAST_CONTEXT;
        const char *result =
            has_fallen ? "the memory came back" : "no memory is left unaccounted for";
        if (gpu_usage_unexplained(now, after)) {
            result = has_fallen ? "memory came back, but not all" : "the memory has not come back";
            is_pending |= !has_fallen;
        }
        text_printf(&cleanup->memory, "GPU %d: %s: %s in use, %s before.\n", before->index, result,
                    show_size((uint64_t)after->memory_used).text,
                    show_size((uint64_t)before->memory_used).text);
    }
    return is_pending;
}

/* Adds what only someone else can inspect on this GPU, with the command for them: other users'
 * processes, and memory that is held from outside the container or by no process. */
static void advise_on_gpu(struct text *text, const struct gpu_usage *usage, const struct gpu *gpu)
{
    pid_t holder = 0;
    FOR_EACH (other, usage->table) {
        if (!holder && process_gpus(other) & ~other->listed & gpu_bit(gpu))
            holder = other->proc.pid;
        if (!other->unreadable || !(other->listed & gpu_bit(gpu)) || process_launcher(other))
            continue;
        text_printf(
            text,
            "GPU %d has a process that you have no permission to inspect; it may be healthy:\n",
            gpu->index);
        describe_process(text, other);
        if (process_user(other) != geteuid())
            text_printf(text, "    %s can run: gpulaunch clean --gpus %d\n",
                        user_name(process_user(other)).text, gpu->index);
        text_printf(text, "    the administrator can run: sudo gpulaunch clean --gpus %d\n",
                    gpu->index);
    }
    int64_t bytes = gpu_usage_unexplained(usage, gpu);
    if (!bytes)
        return;
    const struct gpu_process *foreign = NULL;
    FOR_EACH (process, gpu->processes)
        if (!process_find_listed(&usage->table, process->pid))
            foreign = process;
    text_printf(text, "GPU %d has %s in use that ", gpu->index, show_size((uint64_t)bytes).text);
    if (holder)
        text_printf(text,
                    "NVML lists under no process here. It may belong to a process that holds its "
                    "device and was left alone, such as pid %d.\n",
                    holder);
    else if (foreign)
        text_printf(text,
                    "is held from outside this container, or by a process hidden from you: NVML "
                    "lists pid %d, which holds no GPU here.\n",
                    foreign->pid);
    else
        text_printf(text, "no process visible from here holds: it belongs to another user, to "
                          "another container, or to no process.\n");
    text_printf(text,
                "  on the host, the administrator can run: sudo gpulaunch clean --gpus %s; sudo "
                "fuser -v /dev/nvidia%d\n",
                gpu->uuid, gpu_minor(gpu));
    if (!holder && !foreign)
        text_printf(text, "  and if that finds no process: sudo nvidia-smi --gpu-reset -i %s\n",
                    gpu->uuid);
}

static void advise(const struct cleanup *cleanup, const struct gpu_usage *usage, uint64_t except)
{
    AUTO_TEXT struct text text = {0};
    FOR_EACH (gpu, usage->inventory) {
        if (!gpu->is_slice && !(gpu_bit(gpu) & (except | ~cleanup->gpus)))
            advise_on_gpu(&text, usage, gpu);
    }
    print(text_get(&text));
}

/* Returns 1 if a leftover is still there, or its memory is. */
static int kill_all(struct cleanup *cleanup, struct error *err)
{
    free(signal_and_wait(&cleanup->to_kill, SIGTERM, SECONDS_AFTER_TERM).items);
    if (supervisor_check_stop(err) < 0)
        return -1;
    say_progress("waiting for the processes to end, and for their memory");
    AUTO_NUMBERS struct numbers survivors =
        signal_and_wait(&cleanup->to_kill, SIGKILL, SECONDS_AFTER_KILL);
    AUTO_TEXT struct text text = {0};
    size_t killed = cleanup->to_kill.count - survivors.count;
    text_printf(&text, "Killed %zu process%s.", killed, killed == 1 ? "" : "es");
    describe_survivors(&text, &survivors);
    text_printf(&text, "\n");
    print(text.data);

    bool is_pending = memory_await_release(memory_is_pending, cleanup);
    if (supervisor_check_stop(err) < 0)
        return -1;
    print(cleanup->freed ? text_get(&cleanup->memory)
                         : "Their GPUs are not known, so no memory was confirmed.\n");
    advise(cleanup, &cleanup->after, 0);
    return is_pending || survivors.count;
}

static int clean(void *context, struct error *err)
{
    struct cleanup *cleanup = context;
    if (gpu_usage_make(&cleanup->seen, cleanup->config, READ_ALL, SECONDS_TO_WATCH, err) < 0 ||
        read_gpus(cleanup, err) < 0 || check_named(cleanup, err) < 0)
        return -1;
    list_processes(cleanup);
    if (!cleanup->to_kill.count) {
        advise(cleanup, &cleanup->seen, 0);
        return 0;
    }
    if (cleanup->config->sharing.yes)
        return kill_all(cleanup, err);
    if (user_confirms(cleanup->to_kill.count))
        return look_again(cleanup, err) < 0 ? -1 : kill_all(cleanup, err);
    if (supervisor_check_stop(err) < 0)
        return -1;
    advise(cleanup, &cleanup->seen, cleanup->freed);
    return FAIL(err, 1, "nothing was killed; answer y, or give --yes");
}

int command_clean(const struct config *config, struct error *err)
{
    static struct cleanup cleanup; /* it is kept until the process exits */
    cleanup.config = config;
    FOR_EACH (word, config->command)
        if (!add_pids(&cleanup.named, *word))
            return FAIL(err, EXIT_USAGE,
                        "'%.100s' is not a pid; clean takes the pids that it has listed, and GPUs "
                        "after --gpus",
                        *word);
    return command_supervise(config, clean, &cleanup);
}
