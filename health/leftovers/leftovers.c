#include "health/leftovers/leftovers.h"

#include "base/abstract_socket.h"
#include "base/containment.h"
#include "base/file.h"
#include "base/host.h"
#include "base/parse.h"
#include "base/secret.h"
#include "health/gpus/device_files.h"

/* A process that is in the kernel for a moment gets a few pauses of 1 ms to come out. */
#define PAUSES_FOR_ONE 5
#define PAUSES_FOR_ALL 50

#define LAUNCHERS                                                                                  \
    "gl-supervisor gl-warden torchrun pt_elastic torch.distributed.run torch.distributed.launch "  \
    "accelerate accelerate-launch deepspeed deepspeed.launcher.launch srun slurmstepd mpirun "     \
    "mpiexec mpiexec.hydra orterun orted prterun prted hydra_pmi_proxy"

static const char *variable(char *const *env, const char *name)
{
    return or_empty(env_get(env, name));
}

static bool read_number(char *const *env, const char *name, int *value)
{
    return parse_int(env_get(env, name), 0, INT_MAX, value);
}

static bool read_torchruns_rank(struct process *process, char *const *env)
{
    if (!env_get(env, "TORCHELASTIC_RUN_ID") ||
        !read_number(env, "LOCAL_RANK", &process->local_rank))
        return false;
    read_number(env, "LOCAL_WORLD_SIZE", &process->local_size);
    /* Under --virtual-local-rank every LOCAL_RANK is 0, so only RANK tells them apart. */
    const char *gpus = variable(env, "CUDA_VISIBLE_DEVICES");
    bool may_be_virtual = process->local_rank == 0 && *gpus && !strchr(gpus, ',');
    int rank;
    if (may_be_virtual && process->local_size && read_number(env, "RANK", &rank))
        process->local_rank = rank % process->local_size;
    return true;
}

/* Before torch 1.9, the launcher ran `python -u [-m] SCRIPT --local_rank=N`, and set no variable
 * that identifies it. */
static bool read_old_launchers_rank(struct process *process, char *const *env)
{
    int rank;
    int world;
    if (!read_number(env, "RANK", &rank) || !read_number(env, "WORLD_SIZE", &world))
        return false;
    AUTO_STRV struct strv words = proc_words(&process->proc);
    if (words.count < 4 || !same_text(words.items[1], "-u"))
        return false;
    const char *word = words.items[same_text(words.items[2], "-m") ? 4 : 3];
    if (!is_one_of(word, "--local_rank=* --local-rank=*") ||
        !parse_int(strchr(word, '=') + 1, 0, rank, &process->local_rank))
        return false;
    bool is_one_node = is_one_of(env_get(env, "MASTER_ADDR"), "127.* localhost");
    if (is_one_node && rank == process->local_rank)
        process->local_size = world;
    return true;
}

static bool mentions(struct text content, const char *part)
{
    return memmem(content.data, content.length, part, strlen(part));
}

static void read_origin(struct process *process)
{
    AUTO_TEXT struct text content = proc_read_memory(&process->proc, "environ");
    process->opaque = !content.length;
    process->stuck = proc_is_stuck(&process->proc);
    if (process->opaque)
        return;
    const char *end = content.data + content.length;
    bool is_padded = content.length > 2 && !end[-1] && !end[-2];
    process->wiped = is_padded || !mentions(content, "=");
    /* Most processes have neither, and splitting their variables would take most of the time. */
    if (!mentions(content, "RANK=") && !mentions(content, "GPULAUNCH_JOB_ID="))
        return;
    AUTO_STRV struct strv variables = proc_split(&content);
    char *const *env = variables.items;
    const char *id = variable(env, "GPULAUNCH_JOB_ID");
    if (*id) {
        process->origin = ORIGIN_GPULAUNCH;
        process->job = xstrdup(id);
        process->server = shared_server_named_in(env);
        process->place = copy_or_null(env_get(env, "GPULAUNCH_JOB_PLACE"));
        return;
    }
    if (read_torchruns_rank(process, env))
        process->origin = ORIGIN_TORCHRUN;
    else if (read_old_launchers_rank(process, env))
        process->origin = ORIGIN_OLD_LAUNCHER;
    else
        return;
    /* Run ids and ports are reused. The folder above each rank's own is new for every attempt. */
    AUTO_FREE char *own_folder = path_folder(variable(env, "TORCHELASTIC_ERROR_FILE"));
    AUTO_FREE char *attempt = path_folder(own_folder);
    process->job = xformat("%s %s:%s %s %s", variable(env, "TORCHELASTIC_RUN_ID"),
                           variable(env, "MASTER_ADDR"), variable(env, "MASTER_PORT"),
                           variable(env, "GROUP_RANK"), attempt);
}

static bool is_marked(const struct process *process)
{
    return process->origin || process->listed || process->wiped;
}

static void read_devices(struct process *process, const struct inventory *inventory)
{
    /* Our helpers have a job's variables, but those that read NVML only keep the files open. */
    bool is_user = is_marked(process) && !same_text(process->proc.name, "gl-helper");
    struct gpu_files files = gpu_files_read(&process->proc, is_user);
    process->unreadable = files.unreadable;
    process->holds = files.may_hold;
    process->stuck |= proc_is_stuck(&process->proc);
    FOR_EACH (gpu, *inventory) {
        if (files.opened & gpu_device_bit(gpu))
            process->opened |= gpu_bit(gpu);
        if (files.mapped & gpu_device_bit(gpu))
            process->mapped |= gpu_bit(gpu);
    }
}

/* A pid is the first member of a process. */
static int by_pid(const void *a, const void *b)
{
    return *(const pid_t *)a - *(const pid_t *)b;
}

struct process *process_table_find(const struct process_table *table, pid_t pid)
{
    if (!table || !table->count)
        return NULL;
    return bsearch(&pid, table->items, table->count, sizeof *table->items, by_pid);
}

static void link_peers(struct process_table *table)
{
    json_auto_t *last_by_job = json_object();
    FOR_EACH (process, *table) {
        if (!process->origin)
            continue;
        AUTO_FREE char *key = xformat("%d %s", process->origin, process->job);
        json_int_t last = field_int(last_by_job, key);
        process->first_peer = process;
        if (last >= 0) {
            table->items[last].next_peer = process;
            process->first_peer = table->items[last].first_peer;
        }
        json_object_set_new_nocheck(last_by_job, key, json_integer(process - table->items));
    }
}

struct process_table process_table_read(const struct inventory *inventory, enum process_depth depth)
{
    AUTO_NUMBERS struct numbers all = proc_all();
    struct process_table table = {.items = xcalloc(all.count, sizeof *table.items)};
    int pauses = 0;
    FOR_EACH (pid, all) {
        struct process *process = &table.items[table.count];
        if (!proc_read(*pid, &process->proc))
            continue;
        int most_pauses = MIN(pauses + PAUSES_FOR_ONE, PAUSES_FOR_ALL);
        for (; process->proc.state == 'D' && pauses < most_pauses; pauses++) {
            poll(NULL, 0, 1);
            if (!proc_read(*pid, &process->proc))
                process->proc.state = 'Z';
        }
        process->user = (uid_t)-1;
        if (process->proc.state != 'Z')
            read_origin(process);
        table.count++;
    }
    qsort(table.items, table.count, sizeof *table.items, by_pid);
    link_peers(&table);
    FOR_EACH (gpu, *inventory) {
        FOR_EACH (listed, gpu->processes) {
            struct process *process = process_table_find(&table, listed->pid);
            if (process)
                process->listed |= gpu_bit(gpu);
        }
    }
    FOR_EACH (process, table) {
        process->parent = process_table_find(&table, process->proc.parent);
        /* Pids that were reused during the scan could make a cycle. */
        for (const struct process *above = process->parent; above; above = above->parent)
            if (above == process)
                process->parent = NULL;
        if (depth == READ_ALL || is_marked(process))
            read_devices(process, inventory);
    }
    return table;
}

void process_table_read_the_rest(struct process_table *table, const struct inventory *inventory)
{
    FOR_EACH (process, *table)
        if (!is_marked(process) && process->proc.address_space >= LEAST_CUDA_SPACE)
            read_devices(process, inventory);
}

void process_table_free(struct process_table *table)
{
    FOR_EACH (process, *table) {
        free(process->job);
        free(process->place);
        free(process->why);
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

const struct process *process_find_listed(const struct process_table *table, pid_t pid)
{
    const struct process *process = process_table_find(table, pid);
    return process && (process->holds || process->unreadable) ? process : NULL;
}

uint64_t process_gpus(const struct process *process)
{
    uint64_t used = process->mapped;
    if (process->holds || process->unreadable)
        used |= process->listed;
    return used || !process->holds ? used : process->opened;
}

/* What leftovers_classify is working on. */
static struct scan {
    const struct process_table *table, *before;
    const struct inventory *inventory;
    double seconds;
    bool wants_second_look;
} scan;

static enum answer as_answer(bool is_so)
{
    return is_so ? ANSWER_YES : ANSWER_NO;
}

static uid_t user_of(struct process *process)
{
    if (process->user == (uid_t)-1)
        process->user = process_user(process);
    return process->user;
}

static bool same_job(const struct process *a, const struct process *b)
{
    return a->origin && a->first_peer == b->first_peer;
}

static bool has_launchers_name(const struct proc *proc)
{
    if (is_one_of(proc->name, LAUNCHERS))
        return true;
    AUTO_STRV struct strv words = proc_words(proc);
    /* Check the program, and for Python also its script or module: the first non-option word. */
    for (size_t i = 0; i < words.count; i++) {
        const char *word = words.items[i];
        if (is_one_of(path_name(word), LAUNCHERS) || strstr(word, "/torch/distributed/"))
            return true;
        bool next_may_be_script = i == 0 ? starts_with(path_name(word), "python") : *word == '-';
        if (!next_may_be_script)
            break;
    }
    return false;
}

/* Any subreaper may have adopted the process, so a parent other than pid 1 proves nothing. */
const struct process *process_launcher(const struct process *process)
{
    for (struct process *above = process->parent; above; above = above->parent) {
        if (same_job(above, process))
            continue;
        if (!above->is_launcher)
            above->is_launcher = as_answer(has_launchers_name(&above->proc));
        if (above->is_launcher == ANSWER_YES)
            return above;
    }
    return NULL;
}

/* Why the process above its job might be a launcher by another name; NULL if it cannot be. */
static const char *may_have_other_launcher(struct process *top)
{
    while (top->parent && top->parent->origin == top->origin)
        top = top->parent;
    struct process *above = top->parent;
    if (!above) {
        /* With hidepid, another user's process is not listed. A launcher has its ranks' user. */
        if (top->proc.parent > 0 && kill(top->proc.parent, 0) < 0 && errno == EPERM)
            return NULL;
        return "its parent cannot be seen from here, and may be its launcher";
    }
    if (user_of(above) != user_of(top))
        return NULL;
    if (top->origin == ORIGIN_OLD_LAUNCHER && above->proc.session == top->proc.session)
        return "its parent may be its launcher";
    /* systemd --user lets nobody read its mappings. */
    if (same_text(above->proc.name, "systemd"))
        return NULL;
    /* Any program can be a launcher through torch's elastic_launch, but only with torch loaded. */
    if (!above->may_have_torch) {
        AUTO_TEXT struct text maps = proc_read_memory(&above->proc, "maps");
        above->may_have_torch = as_answer(!maps.length || strstr(maps.data, "/libtorch"));
    }
    if (above->may_have_torch == ANSWER_YES)
        return "its parent may have torch loaded, and so be its launcher";
    return NULL;
}

/* screen may have a group of its own, which hides its variables. */
static bool has_passed_mark_on(const struct process *server, const struct process *process)
{
    return (server->opaque || same_job(server, process)) && is_shared_server(&server->proc);
}

/* The tmux, screen or ssh master that a job started, and from which this process may merely have
 * inherited the job's mark; or NULL. */
static const struct process *find_server(const struct process *process)
{
    /* It may have outlived its window. */
    const struct process *named = process_table_find(scan.table, process->server);
    if (named && has_passed_mark_on(named, process))
        return named;
    const struct process *above = process;
    while (above && !has_passed_mark_on(above, process))
        above = above->parent;
    return above;
}

PRINTF_LIKE(3, 4)
static void set_kind(struct process *process, enum process_kind kind, const char *format, ...)
{
    FORMAT_ARGUMENTS(why, format);
    set_text(&process->why, why);
    process->kind = kind;
}

/* Whether its job's lock is held. That is unknown if we cannot see the lock from here. */
static enum answer read_lock(const struct process *process)
{
    for (const struct process *peer = process->first_peer; peer != process; peer = peer->next_peer)
        if (peer->has_lock && same_text(or_empty(peer->place), or_empty(process->place)))
            return peer->has_lock;
    AUTO_FREE char *name = xformat(JOB_LOCK_PREFIX "%s", process->job);
    struct label its_place = host_namespace_id(process->proc.pid);
    const char *place = process->place ? process->place : its_place.text;
    if (same_text(place, host_namespace_id(0).text))
        return as_answer(abstract_is_listening(name));
    AUTO_STRV struct strv held = {0};
    if (!same_text(place, its_place.text) || abstract_list(&held, name, process->proc.pid) < 0)
        return ANSWER_UNKNOWN;
    return as_answer(held.count);
}

static void check_ours(struct process *process)
{
    const struct process *launcher = process_launcher(process);
    const struct process *server = find_server(process);
    process->has_lock = read_lock(process);
    if (process->has_lock == ANSWER_YES)
        set_kind(process, PROCESS_NORMAL, "its gpulaunch job %.16s is alive", process->job);
    else if (launcher) /* sbatch, for one, passes our variables on to a job of its own */
        set_kind(process, starts_with(launcher->proc.name, "gl-") ? PROCESS_NORMAL : PROCESS_UNSURE,
                 "it has the variables of gpulaunch job %.16s, but %s (pid %d) is still running "
                 "above it",
                 process->job, launcher->proc.name, launcher->proc.pid);
    else if (process->has_lock == ANSWER_UNKNOWN)
        set_kind(process, PROCESS_UNSURE,
                 "its gpulaunch job %.16s was started in another host or container", process->job);
    else if (server)
        set_kind(process, PROCESS_ORPHAN,
                 "it has the variables of the dead gpulaunch job %.16s, but so does every process "
                 "started in %s (pid %d), which that job started",
                 process->job, server->proc.name, server->proc.pid);
    else
        set_kind(process, PROCESS_LEFTOVER,
                 "its gpulaunch job %.16s is dead: the job's lock is free", process->job);
}

/* A dead rank's data loaders still carry its variables. Newer torchruns make each rank lead a
 * session, so there we recognize the loaders: their session has only one rank, and no leader. */
static bool outlived_its_rank(const struct process *process)
{
    pid_t session = process->proc.session;
    const struct process *leader = process_table_find(scan.table, session);
    bool has_leader = leader && (leader->proc.state != 'Z' || leader->proc.threads > 1);
    if (process->origin != ORIGIN_TORCHRUN || session <= 0 || has_leader)
        return false;
    bool ranks_lead_sessions = false;
    for (const struct process *peer = process->first_peer; peer; peer = peer->next_peer) {
        if (peer->local_rank == process->local_rank)
            continue;
        if (peer->proc.session == session)
            return false;
        ranks_lead_sessions |= peer->proc.session == peer->proc.pid;
    }
    return ranks_lead_sessions;
}

/* It has overwritten its variables, so it could belong to any job of its user. */
static bool is_nameless(const struct process *process)
{
    return process->wiped && !process->origin && process->holds && !process_launcher(process);
}

/* The first local rank of its job that no process has, or -1. */
static int missing_rank(const struct process *first)
{
    AUTO_NUMBERS struct numbers present = {0};
    for (const struct process *peer = first; peer; peer = peer->next_peer) {
        /* Ranks that disagree on their number were started by hand. */
        if (peer->local_size != first->local_size)
            return -1;
        if (!numbers_has(&present, peer->local_rank) && !outlived_its_rank(peer))
            numbers_add(&present, peer->local_rank);
    }
    for (int rank = 0; rank < first->local_size; rank++)
        if (!numbers_has(&present, rank))
            return rank;
    return -1;
}

/* A rank may sleep while its kernels run. Load counts as the job's unless NVML lists only
 * processes that we know to be others. */
static bool may_be_loading(const struct process *member)
{
    FOR_EACH (gpu, *scan.inventory) {
        if (!(process_gpus(member) & gpu_bit(gpu)) || gpu->load <= 0)
            continue;
        FOR_EACH (process, gpu->processes) {
            const struct process *listed = process_find_listed(scan.table, process->pid);
            if (!listed || same_job(listed, member))
                return true;
        }
        if (!gpu->processes.count)
            return true;
    }
    return false;
}

/* The CPU time that it has used between the two tables; infinite if it may be working otherwise. */
static double work_of(const struct process *process)
{
    const struct process *then = process_table_find(scan.before, process->proc.pid);
    bool is_new = !then || !proc_is_same(&then->proc, &process->proc);
    bool sleeps = process->proc.state == 'S' && !process->stuck;
    if (is_new || !sleeps || may_be_loading(process))
        return INFINITY;
    return process->proc.cpu - then->proc.cpu;
}

static struct job_facts read_facts(const struct process *first)
{
    struct job_facts facts = {.are_known = true, .missing_rank = missing_rank(first)};
    /* A rank's background child is adopted by others, and is still its job's. */
    for (const struct process *peer = first; peer && !facts.launcher; peer = peer->next_peer) {
        facts.launcher = process_launcher(peer);
        facts.work += work_of(peer);
    }
    /* A process that is in the kernel hides its variables, so those that it had before count. */
    const struct process *then = process_table_find(scan.before, first->proc.pid);
    if (!then || !then->origin) {
        facts.work = INFINITY;
        return facts;
    }
    for (then = then->first_peer; then; then = then->next_peer) {
        const struct process *now = process_table_find(scan.table, then->proc.pid);
        if (now && !same_job(now, first))
            facts.work += work_of(now);
    }
    return facts;
}

/* Allows for the processes without variables, each of which might belong to this one's job. */
static void add_doubts(struct process *process, struct job_facts *facts)
{
    FOR_EACH (other, *scan.table) {
        if (!other->opaque && !other->wiped)
            continue;
        bool is_hidden_twin = other->opaque && same_text(other->proc.name, process->proc.name);
        if (is_hidden_twin && other->stuck)
            facts->work = INFINITY;
        if (!(is_hidden_twin || is_nameless(other)) || user_of(other) != user_of(process))
            continue;
        facts->missing_rank = -1;
        if (!is_hidden_twin)
            facts->work += work_of(other);
    }
}

static void check_rank(struct process *process)
{
    struct process *first = process->first_peer;
    if (!first->facts.are_known)
        first->facts = read_facts(first);
    struct job_facts facts = first->facts;
    if (facts.launcher) {
        set_kind(process, PROCESS_NORMAL, "its launcher, pid %d, is alive",
                 facts.launcher->proc.pid);
        return;
    }
    add_doubts(process, &facts);
    const char *doubt = may_have_other_launcher(process);
    bool certain = process->origin == ORIGIN_TORCHRUN;
    const char *name = certain ? "torchrun" : "torch.distributed.launch";
    if (doubt) {
        set_kind(process, PROCESS_UNSURE, "no %s is above it, but %s", name, doubt);
    } else if (facts.missing_rank >= 0) {
        set_kind(process, PROCESS_LEFTOVER, "its %s has exited, and local rank %d of %d is missing",
                 name, facts.missing_rank, process->local_size);
    } else if (!certain) {
        set_kind(process, PROCESS_ORPHAN,
                 "no %s is above it, but no rank is known to be missing, and it may have been "
                 "started by hand",
                 name);
    } else if (facts.work <= scan.seconds * IDLE_CPU_SHARE) {
        set_kind(process, PROCESS_LEFTOVER,
                 "its %s is gone, and its whole job has been idle for %s", name,
                 show_duration(scan.seconds).text);
    } else {
        set_kind(process, PROCESS_ORPHAN,
                 "its %s is gone, but no rank is known to be missing, and the job is not idle",
                 name);
        scan.wants_second_look = true;
    }
}

static void classify(struct process *process)
{
    bool is_hidden_in_kernel = process->stuck && process->opaque && !process->unreadable;
    if (process->origin == ORIGIN_GPULAUNCH)
        check_ours(process);
    else if (process->origin)
        check_rank(process);
    else if (is_hidden_in_kernel && !process_launcher(process))
        set_kind(process, PROCESS_UNSURE,
                 "it is waiting in the kernel, so its variables were not read");
    if (process->kind >= PROCESS_ORPHAN && !process->holds)
        set_kind(process, PROCESS_UNSURE,
                 "%s; but it has no GPU's device file, so the pid that NVML lists may be another "
                 "process's, outside this container",
                 process->why);
}

static void check_nameless(struct process *process)
{
    FOR_EACH (peer, *scan.table)
        if (!process->kind && peer->kind >= PROCESS_ORPHAN && user_of(peer) == user_of(process))
            set_kind(process, PROCESS_UNSURE,
                     "it has overwritten its variables, and may belong to the same job as pid %d",
                     peer->proc.pid);
}

bool leftovers_classify(struct process_table *table, const struct inventory *inventory,
                        const struct process_table *before, double seconds)
{
    scan = (struct scan){table, before, inventory, seconds, false};
    FOR_EACH (process, *table)
        if (process->holds || process->listed)
            classify(process);
    FOR_EACH (process, *table)
        if (is_nameless(process))
            check_nameless(process);
    return scan.wants_second_look;
}
