/* `gpulaunch clean`: shows the leftovers of health/leftovers/leftovers.h, and after a yes kills
 * those very processes, each known by its pid and start time, and sees the memory come back. */
#include "base/file.h"
#include "base/kill_children.h"
#include "base/parse.h"
#include "launcher/cmd/clean_report.h"
#include "launcher/cmd/commands.h"
#include "launcher/gpus/list.h"
#include "launcher/gpus/memory_release.h"
#include "launcher/process/loop.h"
#include "launcher/process/supervisor.h"

#include <poll.h>
#include <strings.h>

#define SECONDS_TO_WATCH 3
#define SECONDS_AFTER_TERM 3
#define SECONDS_AFTER_KILL 30 /* the driver is slow to free a large process */

struct cleanup {
    const struct config *config;
    struct gpu_usage seen;
    struct pids named;
    uint64_t gpus; /* of --gpus; 0 for all */
    struct proc *to_kill;
    size_t count;
    struct gpu_usage after; /* the killing */
    uint64_t freed;         /* the GPUs that the doomed are on */
};

static int cleanup_read_pids(struct pids *named, const struct config *config, struct error *err)
{
    for (size_t i = 0; i < config->command.count; i++) {
        AUTO_FREE char *clean = parse_clean(config->command.items[i]);
        AUTO_STRV struct strv words = strv_split(clean, ", \t\r\n");
        /* An empty word, as from an unset variable, must not come to mean every leftover. */
        for (size_t j = 0; j == 0 || j < words.count; j++) {
            int pid;
            if (!words.count || !parse_int(words.items[j], 1, INT_MAX, &pid))
                return FAIL(err, EXIT_USAGE,
                            "'%.100s' is no pid; clean takes the pids that it has listed, and GPUs "
                            "after --gpus",
                            config->command.items[i]);
            pids_add(named, pid);
        }
    }
    return 0;
}

static int read_gpus(struct cleanup *cleanup, struct error *err)
{
    const struct inventory *inventory = &cleanup->seen.inventory;
    const char *typed = cleanup->config->gpus;
    AUTO_GPU_SET struct gpu_set chosen = {0};
    if (inventory->driver == DRIVER_BROKEN && typed)
        return FAIL(err, EXIT_SETUP, "%s\nwithout --gpus, clean goes by the device files alone",
                    inventory->problem);
    if (inventory->driver == DRIVER_BROKEN)
        say_warning("%s\ngoing by the device files alone", inventory->problem);
    /* No environment: CUDA_VISIBLE_DEVICES fences what is started, not what is looked at. */
    if (typed && gpu_list_select(typed, inventory, (char *[]){NULL}, &chosen, err) < 0)
        return FAIL(err, err->exit_code, "%s '%.200s': %.*s; gpulaunch ps lists the GPUs",
                    cleanup->config->gpus_source, typed, (int)strcspn(err->text, "\n"), err->text);
    for (size_t i = 0; i < chosen.count; i++)
        cleanup->gpus |= gpu_bit(chosen.gpus[i]);
    return 0;
}

static bool is_in_scope(const struct cleanup *cleanup, const struct process *process)
{
    return (!cleanup->config->gpus ||
            ((process_gpus(process) | process->listed) & cleanup->gpus)) &&
           (!cleanup->named.count || pids_has(&cleanup->named, process->proc.pid));
}

static bool may_kill(const struct cleanup *cleanup, const struct process *process)
{
    return process && is_in_scope(cleanup, process) &&
           (cleanup->named.count ? process_may_be_killed(process)
                                 : process->kind == PROCESS_LEFTOVER);
}

static int check_named(const struct cleanup *cleanup, struct error *err)
{
    for (size_t i = 0; i < cleanup->named.count; i++) {
        pid_t pid = cleanup->named.items[i];
        const struct process *process = process_table_find(&cleanup->seen.table, pid);
        if (may_kill(cleanup, process))
            continue;
        if (process && process->unreadable)
            return FAIL(err, EXIT_USAGE,
                        "pid %d is a process of %s that you may not look into, so nothing was "
                        "killed\nthey can run: gpulaunch clean %d\nthe administrator can run: sudo "
                        "gpulaunch clean %d",
                        pid, gpu_usage_user(process_user(process)).text, pid, pid);
        const char *why = "there is no such process";
        if (process && !is_in_scope(cleanup, process))
            why = "it is on none of --gpus";
        else if (process && process->why)
            why = process->why;
        else if (process)
            why = process->holds ? "it has no launcher's variables" : "it holds no GPU";
        return FAIL(
            err, EXIT_USAGE,
            "pid %d is not known to be a leftover, so nothing was killed: %s\nwithout pids, "
            "gpulaunch clean lists what is",
            pid, why);
    }
    return 0;
}

static void present(struct cleanup *cleanup)
{
    AUTO_TEXT struct text to_kill = {0};
    AUTO_TEXT struct text left = {0};
    AUTO_TEXT struct text orphans = {0};
    const struct process_table *table = &cleanup->seen.table;
    for (const struct process *p = table->items; p < table->items + table->count; p++) {
        if (may_kill(cleanup, p)) {
            cleanup_describe_process(&to_kill, p);
            *APPEND(cleanup->to_kill, cleanup->count) = p->proc;
            cleanup->freed |= process_gpus(p);
        } else if (p->kind != PROCESS_NORMAL && is_in_scope(cleanup, p)) {
            cleanup_describe_process(&left, p);
            if (p->kind == PROCESS_ORPHAN)
                text_printf(&orphans, " %d", p->proc.pid);
        }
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
    gpu_usage_print(all.data);
}

/* Standard input is not made non-blocking for the loop, since that would reach the shell. */
static bool hears_yes(size_t count)
{
    AUTO_FREE char *question =
        xformat("gpulaunch: kill %zu process%s? [y/N] ", count, count == 1 ? "" : "es");
    file_write_all(STDERR_FILENO, question, strlen(question));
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
        file_write_all(STDERR_FILENO, "\n", 1);
    AUTO_FREE char *answer = parse_clean(text_get(&line));
    return strcasecmp(answer, "y") == 0 || strcasecmp(answer, "yes") == 0;
}

/* A prompt can stand for hours, in which an idle job may wake or a pid be reused. */
static int look_again(struct cleanup *cleanup, struct error *err)
{
    AUTO_GPU_USAGE struct gpu_usage now = {0};
    if (gpu_usage_make(&now, cleanup->config, READ_MARKED, SECONDS_TO_WATCH, err) < 0)
        return -1;
    for (size_t i = cleanup->count; i-- > 0;) {
        const struct process *process = process_table_find(&now.table, cleanup->to_kill[i].pid);
        bool same = process && process->proc.started == cleanup->to_kill[i].started &&
                    process->proc.state != 'Z';
        if (same && may_kill(cleanup, process))
            continue;
        say_always("pid %d %s", cleanup->to_kill[i].pid,
                   same ? "no longer looks like a leftover, and is left alone"
                        : "has ended by itself");
        cleanup->to_kill[i] = cleanup->to_kill[--cleanup->count];
    }
    return 0;
}

/* Gives those that outlast it. */
static struct pids signal_and_wait(const struct cleanup *cleanup, int signal, double seconds)
{
    for (size_t i = 0; i < cleanup->count; i++)
        proc_signal(&cleanup->to_kill[i], signal);
    for (double deadline = loop_now() + seconds;; supervisor_pause(0.02)) {
        struct pids left = {0};
        for (size_t i = 0; i < cleanup->count; i++)
            if (proc_is_alive(&cleanup->to_kill[i]))
                pids_add(&left, cleanup->to_kill[i].pid);
        if (!left.count || loop_now() >= deadline || supervisor_stop_requests()->first)
            return left;
        pids_free(&left);
    }
}

/* Whether one of the GPUs still has as much memory that is nobody's as it had before. */
static bool describe_memory(struct text *text, const struct cleanup *cleanup,
                            const struct gpu_usage *now)
{
    bool pending = false;
    for (size_t i = 0; i < cleanup->seen.inventory.count; i++) {
        const struct gpu *before = &cleanup->seen.inventory.gpus[i];
        const struct gpu *after = inventory_find(&now->inventory, before->uuid);
        if (!(cleanup->freed & gpu_bit(before)) || before->is_slice)
            continue;
        if (!after || after->memory_used < 0 || before->memory_used < 0) {
            text_printf(text, "GPU %d does not say whether its memory came back.\n", before->index);
            continue;
        }
        const char *verdict = "the memory came back";
        if (after->memory_used > before->memory_used - LEAST_CONTEXT) {
            bool stuck = gpu_usage_unexplained(now, after) > 0;
            verdict = stuck ? "the memory has not come back" : "no memory is left unaccounted for";
            pending |= stuck;
        } else if (gpu_usage_unexplained(now, after)) {
            verdict = "memory came back, but not all";
        }
        text_printf(text, "GPU %d: %s: %s in use, %s before.\n", before->index, verdict,
                    show_size((uint64_t)after->memory_used).text,
                    show_size((uint64_t)before->memory_used).text);
    }
    return pending;
}

static void advise(const struct cleanup *cleanup, const struct gpu_usage *usage, uint64_t except)
{
    AUTO_TEXT struct text text = {0};
    for (size_t i = 0; i < usage->inventory.count; i++) {
        const struct gpu *gpu = &usage->inventory.gpus[i];
        if (!gpu->is_slice && !(except & gpu_bit(gpu)) &&
            (!cleanup->config->gpus || (cleanup->gpus & gpu_bit(gpu))))
            cleanup_advise_others(&text, usage, gpu);
    }
    gpu_usage_print(text_get(&text));
}

static bool memory_is_pending(void *context)
{
    struct cleanup *cleanup = context;
    AUTO_TEXT struct text unused = {0};
    gpu_usage_free(&cleanup->after);
    return gpu_usage_make(&cleanup->after, cleanup->config, READ_ALL, 0, &(struct error){0}) == 0 &&
           describe_memory(&unused, cleanup, &cleanup->after);
}

static int confirm_memory(struct cleanup *cleanup, struct error *err)
{
    AUTO_TEXT struct text text = {0};
    bool pending = memory_await_release(memory_is_pending, cleanup);
    if (supervisor_check_stop(err) < 0)
        return -1;
    describe_memory(&text, cleanup, &cleanup->after);
    gpu_usage_print(cleanup->freed ? text_get(&text)
                                   : "Their GPUs are not known, so no memory was confirmed.\n");
    advise(cleanup, &cleanup->after, 0);
    return pending;
}

static int kill_all(struct cleanup *cleanup, struct error *err)
{
    AUTO_PIDS struct pids stubborn = signal_and_wait(cleanup, SIGTERM, SECONDS_AFTER_TERM);
    if (supervisor_check_stop(err) < 0)
        return -1;
    AUTO_PIDS struct pids survivors = signal_and_wait(cleanup, SIGKILL, SECONDS_AFTER_KILL);
    AUTO_TEXT struct text text = {0};
    size_t killed = cleanup->count - survivors.count;
    text_printf(&text, "Killed %zu process%s.", killed, killed == 1 ? "" : "es");
    describe_survivors(&text, &survivors);
    text_printf(&text, "\n");
    gpu_usage_print(text.data);
    int result = confirm_memory(cleanup, err);
    return result ? result : survivors.count > 0;
}

static int clean(struct cleanup *cleanup, struct error *err)
{
    const struct config *config = cleanup->config;
    if (gpu_usage_make(&cleanup->seen, config, READ_ALL, SECONDS_TO_WATCH, err) < 0)
        return -1;
    if (read_gpus(cleanup, err) < 0)
        return -1;
    if (check_named(cleanup, err) < 0)
        return -1;
    present(cleanup);
    if (!cleanup->count) {
        advise(cleanup, &cleanup->seen, 0);
        return 0;
    }
    if (!config->sharing.yes && !hears_yes(cleanup->count)) {
        if (supervisor_check_stop(err) < 0)
            return -1;
        advise(cleanup, &cleanup->seen, cleanup->freed);
        return FAIL(err, 1, "nothing was killed; answer y, or give --yes");
    }
    if (!config->sharing.yes && look_again(cleanup, err) < 0)
        return -1;
    return kill_all(cleanup, err);
}

/* Gives 1 if a leftover is still there, or its memory is. */
static int run(void *context)
{
    struct cleanup *cleanup = context;
    struct error err;
    int exit_code = clean(cleanup, &err);
    if (exit_code < 0)
        say_always("%s", err.text);
    gpu_usage_free(&cleanup->seen);
    gpu_usage_free(&cleanup->after);
    free(cleanup->to_kill);
    return exit_code < 0 ? err.exit_code : exit_code;
}

int command_clean(const struct config *config, struct error *err)
{
    struct cleanup cleanup = {.config = config};
    int result = cleanup_read_pids(&cleanup.named, config, err) < 0
                     ? -1
                     : command_supervise(config, run, &cleanup);
    pids_free(&cleanup.named);
    return result;
}
