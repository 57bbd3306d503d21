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

static const struct config *config;
static struct numbers named;
static uint64_t given_gpus;          /* those of --gpus */
static struct gpu_usage seen, after; /* before and after the kill */
static struct procs to_kill;
static uint64_t freed;     /* the GPUs that `to_kill` uses */
static struct text memory; /* what became of each GPU's */

/* Other users choose their processes' names, which must not control the terminal. */
PRINTF_LIKE(1, 2) static void print(const char *format, ...)
{
    FORMAT_ARGUMENTS(text, format);
    AUTO_FREE char *safe = printable(text);
    output_print(safe);
}

static struct label show_processes(size_t count)
{
    return make_label(count == 1 ? "1 process" : "%zu processes", count);
}

/* Returns whether the text has pids, and nothing else. An empty one, as from an unset variable,
 * must not select all leftovers. */
static bool add_pids(const char *typed)
{
    AUTO_FREE char *clean = parse_clean(typed);
    AUTO_STRV struct strv words = strv_split(clean, ", \t\r\n");
    FOR_EACH (word, words)
        if (!parse_int(*word, 1, INT_MAX, APPEND(named.items, named.count)))
            return false;
    return words.count > 0;
}

static int read_gpus(struct error *err)
{
    const struct inventory *inventory = &seen.inventory;
    const char *typed = config->gpus;
    AUTO_GPU_SET struct gpu_set chosen = {0};
    if (inventory->driver == DRIVER_BROKEN && typed)
        return FAIL(err, EXIT_SETUP, "%s\nwithout --gpus, clean uses only the device files",
                    inventory->problem);
    if (inventory->driver == DRIVER_BROKEN)
        say_warning("%s\nusing only the device files", inventory->problem);
    /* No environment: CUDA_VISIBLE_DEVICES limits jobs, but not what clean looks at. */
    if (typed && gpu_list_select(typed, inventory, (char *[]){NULL}, &chosen, err) < 0)
        return FAIL(err, err->exit_code, "%s '%.200s': %.*s; gpulaunch ps lists the GPUs",
                    config->gpus_source, typed, (int)strcspn(err->text, "\n"), err->text);

    FOR_EACH (gpu, chosen)
        given_gpus |= gpu_bit(*gpu);
    return 0;
}

static bool is_in_scope(const struct process *process)
{
    if (named.count && !numbers_has(&named, process->proc.pid))
        return false;
    return !config->gpus || (process_gpus(process) | process->listed) & given_gpus;
}

static bool may_kill(const struct process *process)
{
    bool is_named_orphan = named.count && process->kind == PROCESS_ORPHAN;
    return (process->kind == PROCESS_LEFTOVER || is_named_orphan) && is_in_scope(process);
}

static const char *why_spared(const struct process *process)
{
    if (!process)
        return "there is no such process";
    if (process->unreadable)
        return "you have no permission to inspect it; its user can run gpulaunch clean, and the "
               "administrator sudo gpulaunch clean";
    if (!is_in_scope(process))
        return "it is not on any GPU of --gpus";
    return text_or(process->why,
                   process->holds ? "it has no launcher's variables" : "it holds no GPU");
}

static int check_named(struct error *err)
{
    FOR_EACH (pid, named) {
        const struct process *process = process_table_find(&seen.table, *pid);
        if (!process || !may_kill(process))
            return FAIL(
                err, EXIT_USAGE,
                "pid %d is not known to be a leftover, so nothing was killed: %s\nwithout pids, "
                "gpulaunch clean lists the leftovers",
                *pid, why_spared(process));
    }
    return 0;
}

static void describe_process(const struct process *process)
{
    AUTO_FREE char *command = process_command(process);
    AUTO_FREE char *line = line_cut(command, LONGEST_COMMAND, true);
    AUTO_NUMBERS struct numbers gpus = {0};
    for (int i = 0; i < 64; i++)
        if ((process_gpus(process) | process->listed) >> i & 1)
            numbers_add(&gpus, i);
    AUTO_TEXT struct text place = {0};
    if (gpus.count)
        text_add_list(&place, "GPU", &gpus);
    print("  pid %d, user %s, started %s ago, on %s%s\n    %s\n", process->proc.pid,
          user_name(process_user(process)).text, show_duration(proc_age(&process->proc)).text,
          text_or(place.data, "an unknown GPU"),
          process->listed ? "" : " (not listed by nvidia-smi)", line);
}

/* Lists those that may be killed, or else those that are left alone. */
static void list_processes(const char *title, bool to_be_killed)
{
    AUTO_TEXT struct text orphans = {0};
    FOR_EACH (process, seen.table) {
        if (!process->kind || !is_in_scope(process) || may_kill(process) != to_be_killed)
            continue;
        print("%s", title);
        title = "";
        describe_process(process);
        print("    %s\n", process->why);
        if (to_be_killed) {
            *APPEND(to_kill.items, to_kill.count) = process->proc;
            freed |= process_gpus(process);
        } else if (process->kind == PROCESS_ORPHAN) {
            text_printf(&orphans, " %d", process->proc.pid);
        }
    }
    if (orphans.length)
        print("To kill the orphaned ranks anyway: gpulaunch clean%s\n", orphans.data);
}

/* Standard input is not made non-blocking for the loop, since the shell shares that flag. */
static bool user_confirms(void)
{
    dprintf(STDERR_FILENO, "gpulaunch: kill %s? [y/N] ", show_processes(to_kill.count).text);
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
static int look_again(struct error *err)
{
    AUTO_GPU_USAGE struct gpu_usage now = {0};
    if (gpu_usage_make(&now, config, READ_MARKED, SECONDS_TO_WATCH, err) < 0)
        return -1;

    for (size_t i = to_kill.count; i-- > 0;) {
        struct proc *proc = &to_kill.items[i];
        const struct process *process = process_table_find(&now.table, proc->pid);
        if (!process || !proc_is_same(proc, &process->proc) || process->proc.state == 'Z')
            say_always("pid %d has ended by itself", proc->pid);
        else if (!may_kill(process))
            say_always("pid %d no longer looks like a leftover, and is left alone", proc->pid);
        else
            continue;
        *proc = to_kill.items[--to_kill.count];
    }
    return 0;
}

/* Returns the processes that are still alive after `seconds`. They are not our children, and not
 * every kernel has pidfds, so no event tells of their end. */
static struct numbers signal_and_wait(int signal, double seconds)
{
    FOR_EACH (proc, to_kill)
        proc_signal(proc, signal);
    for (double deadline = loop_now() + seconds;; supervisor_pause(0.02)) {
        struct numbers left = {0};
        FOR_EACH (proc, to_kill)
            if (proc_is_alive(proc))
                numbers_add(&left, proc->pid);
        if (!left.count || loop_now() >= deadline || supervisor_stop_requests()->first)
            return left;
        numbers_free(&left);
    }
}

/* Reads the GPUs again, and describes each in `memory`. Returns whether one has freed no memory,
 * and has memory in use that no process explains. */
static bool memory_is_pending(void *unused)
{
    (void)unused;
    gpu_usage_free(&after);
    text_free(&memory);
    if (gpu_usage_make(&after, config, READ_ALL, 0, &(struct error){0}) < 0)
        return false;
    bool is_pending = false;
    FOR_EACH (before, seen.inventory) {
        const struct gpu *now = inventory_find(&after.inventory, before->uuid);
        if (!(freed & gpu_bit(before)) || before->is_slice)
            continue;
        if (!now || now->memory_used < 0 || before->memory_used < 0) {
            text_printf(&memory, "GPU %d does not report whether its memory came back.\n",
                        before->index);
            continue;
        }
        bool has_fallen = now->memory_used <= before->memory_used - LEAST_CONTEXT;
        const char *result =
            has_fallen ? "the memory came back" : "no memory is left unaccounted for";
        if (gpu_usage_unexplained(&after, now)) {
            result = has_fallen ? "memory came back, but not all" : "the memory has not come back";
            is_pending |= !has_fallen;
        }
        text_printf(&memory, "GPU %d: %s: %s in use, %s before.\n", before->index, result,
                    show_size((uint64_t)now->memory_used).text,
                    show_size((uint64_t)before->memory_used).text);
    }
    return is_pending;
}

/* Prints what only someone else can inspect on this GPU, with the command for them: other users'
 * processes, and memory that is held from outside the container or by no process. */
static void advise_on_gpu(const struct gpu_usage *usage, const struct gpu *gpu)
{
    pid_t holder = 0;
    FOR_EACH (other, usage->table) {
        if (!holder && process_gpus(other) & ~other->listed & gpu_bit(gpu))
            holder = other->proc.pid;
        if (!other->unreadable || !(other->listed & gpu_bit(gpu)) || process_launcher(other))
            continue;
        print("GPU %d has a process that you have no permission to inspect; it may be healthy:\n",
              gpu->index);
        describe_process(other);
        if (process_user(other) != geteuid())
            print("    %s can run: gpulaunch clean --gpus %d\n",
                  user_name(process_user(other)).text, gpu->index);
        print("    the administrator can run: sudo gpulaunch clean --gpus %d\n", gpu->index);
    }
    int64_t bytes = gpu_usage_unexplained(usage, gpu);
    if (!bytes)
        return;
    const struct gpu_process *foreign = NULL;
    FOR_EACH (process, gpu->processes)
        if (!process_find_listed(&usage->table, process->pid))
            foreign = process;
    print("GPU %d has %s in use that ", gpu->index, show_size((uint64_t)bytes).text);
    if (holder)
        print("NVML lists under no process here. It may belong to a process that holds its "
              "device and was left alone, such as pid %d.\n",
              holder);
    else if (foreign)
        print("is held from outside this container, or by a process hidden from you: NVML "
              "lists pid %d, which holds no GPU here.\n",
              foreign->pid);
    else
        print("no process visible from here holds: it belongs to another user, to "
              "another container, or to no process.\n");
    print("  on the host, the administrator can run: sudo gpulaunch clean --gpus %s; sudo "
          "fuser -v /dev/nvidia%d\n",
          gpu->uuid, gpu_minor(gpu));
    if (!holder && !foreign)
        print("  and if that finds no process: sudo nvidia-smi --gpu-reset -i %s\n", gpu->uuid);
}

static void advise(const struct gpu_usage *usage, uint64_t except)
{
    FOR_EACH (gpu, usage->inventory)
        if (!gpu->is_slice && !(gpu_bit(gpu) & except) &&
            (!config->gpus || gpu_bit(gpu) & given_gpus))
            advise_on_gpu(usage, gpu);
}

/* Returns 1 if a leftover is still there, or its memory is. */
static int kill_all(struct error *err)
{
    free(signal_and_wait(SIGTERM, SECONDS_AFTER_TERM).items);
    if (supervisor_check_stop(err) < 0)
        return -1;
    say_progress("waiting for the processes to end, and for their memory");
    AUTO_NUMBERS struct numbers survivors = signal_and_wait(SIGKILL, SECONDS_AFTER_KILL);
    AUTO_TEXT struct text text = {0};
    describe_survivors(&text, &survivors);

    print("Killed %s.%s\n", show_processes(to_kill.count - survivors.count).text, text_get(&text));

    bool is_pending = memory_await_release(memory_is_pending, NULL);
    if (supervisor_check_stop(err) < 0)
        return -1;
    print("%s", text_get(&memory));
    if (!freed)
        print("Their GPUs are not known, so no memory was confirmed.\n");
    advise(&after, 0);
    return is_pending || survivors.count;
}

static int clean(void *unused, struct error *err)
{
    (void)unused;
    if (gpu_usage_make(&seen, config, READ_ALL, SECONDS_TO_WATCH, err) < 0 || read_gpus(err) < 0 ||
        check_named(err) < 0)
        return -1;
    list_processes("Left alone:\n", false);
    list_processes(named.count ? "Named:\n" : "Leftovers:\n", true);
    if (!to_kill.count) {
        print("No leftovers were found%s.\n", geteuid() ? " among your processes" : "");
        advise(&seen, 0);
        return 0;
    }
    if (config->sharing.yes)
        return kill_all(err);
    if (user_confirms())
        return look_again(err) < 0 ? -1 : kill_all(err);
    if (supervisor_check_stop(err) < 0)
        return -1;
    advise(&seen, freed);
    return FAIL(err, 1, "nothing was killed; answer y, or give --yes");
}

int command_clean(const struct config *given, struct error *err)
{
    config = given;
    FOR_EACH (word, config->command)
        if (!add_pids(*word))
            return FAIL(err, EXIT_USAGE,
                        "'%.100s' is not a pid; clean takes the pids that it has listed, and GPUs "
                        "after --gpus",
                        *word);
    return command_supervise(config, clean, NULL);
}
