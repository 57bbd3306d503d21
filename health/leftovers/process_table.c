#include "health/leftovers/process_table.h"

#include "base/file.h"
#include "base/parse.h"
#include "base/secret.h"
#include "base/shared_server.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MOST_NAPS 50 /* of 1 ms, in all, for processes that are in the kernel for a moment */

uint64_t gpu_bit(const struct gpu *gpu)
{
    return gpu->index >= 0 && gpu->index < 64 ? 1ULL << gpu->index : 0;
}

int gpu_minor(const struct gpu *gpu)
{
    json_int_t minor = field_int(gpu->readings, "minor");
    return minor < 0 ? gpu->index : (int)minor;
}

static const char *variable(const struct strv *env, const char *name)
{
    const char *value = env_get(env->items, name);
    return value ? value : "";
}

static bool read_number(const struct strv *env, const char *name, int *value)
{
    const char *text = env_get(env->items, name);
    return text && parse_int(text, 0, INT_MAX, value);
}

/* Before torch 1.9 it ran `python -u [-m] SCRIPT --local_rank=N`, and set no variable of its own.
 */
static bool has_old_launchers_form(struct process *process, const struct strv *env)
{
    int rank;
    int world;
    if (!read_number(env, "RANK", &rank) || !read_number(env, "WORLD_SIZE", &world))
        return false;
    AUTO_STRV struct strv words = proc_words(&process->proc);
    if (words.count < 4 || strcmp(words.items[1], "-u") != 0)
        return false;
    const char *word = words.items[strcmp(words.items[2], "-m") == 0 ? 4 : 3];
    if (!word || !(starts_with(word, "--local_rank=") || starts_with(word, "--local-rank=")) ||
        !parse_int(strchr(word, '=') + 1, 0, rank, &process->local_rank))
        return false;
    const char *master = variable(env, "MASTER_ADDR");
    bool one_node = starts_with(master, "127.") || strcmp(master, "localhost") == 0;
    process->local_size = one_node && rank == process->local_rank ? world : 0;
    return true;
}

static bool mentions(const struct text *content, const char *part)
{
    return memmem(content->data, content->length, part, strlen(part)) != NULL;
}

static void read_origin(struct process *process)
{
    AUTO_TEXT struct text content = {0};
    process->opaque = !proc_read_memory(&process->proc, "environ", &content);
    process->stuck = proc_is_stuck(&process->proc);
    process->wiped =
        !process->opaque &&
        (!mentions(&content, "=") || (content.length > 2 && !content.data[content.length - 1] &&
                                      !content.data[content.length - 2]));
    if (process->opaque ||
        !(mentions(&content, "RANK=") || mentions(&content, "GPULAUNCH_JOB_ID=")))
        return;
    AUTO_STRV struct strv env = proc_split(&content);
    if (*variable(&env, "GPULAUNCH_JOB_ID")) {
        const char *place = env_get(env.items, "GPULAUNCH_JOB_PLACE");
        process->origin = ORIGIN_GPULAUNCH;
        process->job = xstrdup(variable(&env, "GPULAUNCH_JOB_ID"));
        process->server = shared_server_named_in(env.items);
        process->place = place ? xstrdup(place) : NULL;
        return;
    }
    if (env_get(env.items, "TORCHELASTIC_RUN_ID") &&
        read_number(&env, "LOCAL_RANK", &process->local_rank)) {
        process->origin = ORIGIN_TORCHRUN;
        read_number(&env, "LOCAL_WORLD_SIZE", &process->local_size);
        /* Under --virtual-local-rank every LOCAL_RANK is 0, so only RANK tells them apart. */
        int rank;
        if (process->local_rank == 0 && process->local_size && read_number(&env, "RANK", &rank) &&
            *variable(&env, "CUDA_VISIBLE_DEVICES") &&
            !strchr(variable(&env, "CUDA_VISIBLE_DEVICES"), ','))
            process->local_rank = rank % process->local_size;
    } else if (has_old_launchers_form(process, &env)) {
        process->origin = ORIGIN_OLD_LAUNCHER;
    } else {
        return;
    }
    /* Run ids and ports are reused. The folder above each rank's own is new for every attempt. */
    AUTO_FREE char *own_folder = path_folder(variable(&env, "TORCHELASTIC_ERROR_FILE"));
    AUTO_FREE char *attempt = path_folder(own_folder);
    process->job = xformat("%s %s:%s %s %s", variable(&env, "TORCHELASTIC_RUN_ID"),
                           variable(&env, "MASTER_ADDR"), variable(&env, "MASTER_PORT"),
                           variable(&env, "GROUP_RANK"), attempt);
}

/* Gives whether it is a GPU's device file. */
static bool note_device(struct process *process, const char *path, bool mapped,
                        const struct inventory *inventory)
{
    enum gpu_use use = proc_gpu_file_use(&process->proc, path, mapped);
    const char *rest = starts_with(path, "/dev/nvidia") ? path + strlen("/dev/nvidia") : "";
    bool is_card = strspn(rest, "0123456789") > 0;
    process->holds |= use == GPU_HELD;
    for (size_t i = 0; is_card && i < inventory->count; i++)
        if (!inventory->gpus[i].is_slice &&
            gpu_minor(&inventory->gpus[i]) == strtol(rest, NULL, 10))
            *(mapped ? &process->mapped : &process->opened) |= gpu_bit(&inventory->gpus[i]);
    return use != GPU_UNUSED;
}

static void read_devices(struct process *process, const struct inventory *inventory)
{
    pid_t pid = process->proc.pid;
    errno = 0;
    AUTO_STRV struct strv fds = file_list("/proc/%d/fd", pid);
    process->unreadable = errno == EACCES;
    bool open = false;
    for (size_t i = 0; i < fds.count && !process->unreadable; i++) {
        AUTO_FREE char *path = file_link("/proc/%d/fd/%s", pid, fds.items[i]);
        if (path)
            open |= note_device(process, path, false, inventory);
        else
            process->unreadable = errno == EACCES;
    }
    bool marked = process->origin || process->listed;
    /* Mappings are slow to read. */
    AUTO_STRV struct strv devices =
        open || marked ? proc_mapped_devices(&process->proc) : (struct strv){0};
    for (size_t i = 0; i < devices.count; i++)
        note_device(process, devices.items[i], true, inventory);
    process->stuck |= proc_is_stuck(&process->proc);
    /* An open file alone is a monitor's. But one that a rank's child inherited keeps the memory. */
    process->holds |= open && (marked || process->wiped || process->stuck);
}

static int by_pid(const void *a, const void *b)
{
    return ((const struct process *)a)->proc.pid - ((const struct process *)b)->proc.pid;
}

struct process *process_table_find(const struct process_table *table, pid_t pid)
{
    struct process key = {.proc.pid = pid};
    return table->count ? bsearch(&key, table->items, table->count, sizeof key, by_pid) : NULL;
}

static void note_listed(struct process_table *table, const struct gpu *gpu)
{
    size_t i;
    const json_t *entry;
    json_array_foreach (gpu->processes, i, entry) {
        struct process *process = process_table_find(table, (pid_t)field_int(entry, "pid"));
        if (process)
            process->listed |= gpu_bit(gpu);
    }
}

static bool is_marked(const struct process *process)
{
    return process->origin || process->listed || process->wiped;
}

struct process_table process_table_read(const struct inventory *inventory, enum process_depth depth)
{
    AUTO_PIDS struct pids all = proc_all();
    struct process_table table = {.items = xcalloc(all.count, sizeof *table.items)};
    int naps = 0;
    for (size_t i = 0; i < all.count; i++) {
        struct process *process = &table.items[table.count];
        bool exists;
        for (int tries = 0; (exists = proc_read(all.items[i], &process->proc)) &&
                            process->proc.state == 'D' && tries < 5 && naps++ < MOST_NAPS;
             tries++)
            poll(NULL, 0, 1);
        if (exists && process->proc.state != 'Z')
            read_origin(process);
        table.count += exists;
    }
    qsort(table.items, table.count, sizeof *table.items, by_pid);
    for (size_t i = 0; i < inventory->count; i++)
        note_listed(&table, &inventory->gpus[i]);
    for (struct process *process = table.items; process < table.items + table.count; process++)
        if (depth == READ_ALL || is_marked(process))
            read_devices(process, inventory);
    return table;
}

void process_table_read_the_rest(struct process_table *table, const struct inventory *inventory)
{
    for (struct process *process = table->items; process < table->items + table->count; process++)
        if (!is_marked(process) && process->proc.address_space >= LEAST_CUDA_SPACE)
            read_devices(process, inventory);
}

void process_table_free(struct process_table *table)
{
    for (size_t i = 0; i < table->count; i++) {
        free(table->items[i].job);
        free(table->items[i].place);
        free(table->items[i].why);
    }
    free(table->items);
    *table = (struct process_table){0};
}

uid_t process_user(const struct process *process)
{
    AUTO_FREE char *users = proc_status(process->proc.pid, "Uid");
    return users ? (uid_t)strtoul(users, NULL, 10) : (uid_t)-1;
}

char *process_command(const struct process *process)
{
    AUTO_STRV struct strv typed = proc_words(&process->proc);
    AUTO_STRV struct strv words = secret_hide_in_words(typed.items);
    while (words.count && !*words.items[words.count - 1]) /* setproctitle pads with empty words */
        free_at(&words.items[--words.count]);
    return words.count ? strv_command(&words) : xformat("[%s]", process->proc.name);
}

bool process_may_be_listed(const struct process *process)
{
    return process && (process->holds || process->unreadable);
}

uint64_t process_gpus(const struct process *process)
{
    uint64_t used = process->mapped | (process_may_be_listed(process) ? process->listed : 0);
    return used || !process->holds ? used : process->opened;
}
