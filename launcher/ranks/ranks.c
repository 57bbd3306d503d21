#include "launcher/ranks/ranks.h"

#include "base/host.h"
#include "base/loop.h"
#include "launcher/gpus/numa.h"
#include "launcher/process/children.h"

#define MOST_CHILDREN 1024
#define SECONDS_TO_START 5   /* between the first reports of the children that start together */
#define SECONDS_TO_FOLLOW 10 /* between the end of a child and that of its launcher */

static void name_rank(struct rank *rank)
{
    AUTO_TEXT struct text name = {0};
    text_printf(&name, "rank %d (pid %d", rank->number, rank->process.pid);
    if (rank->gpu)
        text_printf(&name, ", %s", gpu_label(rank->gpu).text);
    text_printf(&name, ")");
    set_text(&rank->name, name.data);
}

struct strv ranks_environment(const struct plan *plan, const struct rank_spec *spec)
{
    struct strv env = strv_copy(plan->config->env);
    env_unset(&env, NOTIFY_VARIABLE); /* a gpulaunch inside the job would send each event again */
    /* Those of a job that this gpulaunch runs inside. */
    env_unset(&env, "GPULAUNCH_HOOK");
    env_unset(&env, "GPULAUNCH_HOOK_PARENT");
    env_unset(&env, "GPULAUNCH_HOOK_HOLD");
    env_merge(&env, &spec->variables);
    env_merge(&env, &plan->overrides);
    /* Scripts often log their environment. Under exec the command may need the secret for a
     * launcher of its own. */
    if (!plan->config->exec)
        env_unset(&env, SECRET_VARIABLE);
    return env;
}

static int start_rank(struct rank *rank, const struct plan *plan, struct capture *capture,
                      struct error *err)
{
    AUTO_RANK_SPEC struct rank_spec spec = plan_rank(plan, rank->local);
    AUTO_STRV struct strv env = ranks_environment(plan, &spec);
    struct cpus cpus;
    struct spawn spawn = {
        .program = plan->program,
        .argv = spec.argv.items,
        .env = env.items,
        .cpus_size = sizeof cpus,
        .readable = plan->hook_folder != NULL,
        .takes_terminal = program_is_interactive(plan->config),
    };
    /* Binding only affects speed, so a rank that cannot be bound runs unbound. */
    if (plan->config->numa != NUMA_NONE) {
        cpus = cpus_allowed();
        if (numa_narrow(&cpus, plan->config->numa, &plan->allocation->visible, (size_t)rank->local,
                        "/sys", err) == 0)
            spawn.cpus = cpus.words;
        else
            say_warning_once("--numa-binding: local rank %d, and perhaps others, runs unbound: %s",
                             rank->local, err->text);
    }
    int result = capture_connect(capture, rank->local, spawn.fds, err);
    if (result == 0)
        result = children_spawn_rank(&spawn, &rank->process, err);
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
        if (spawn.fds[fd] > STDERR_FILENO)
            close(spawn.fds[fd]);
    name_rank(rank);
    return result;
}

static struct rank *append(struct ranks *ranks, struct rank *parent, int number)
{
    struct rank *rank = ranks->end++;
    rank_init(rank, number);
    rank->is_child = rank != parent;
    rank->parent = parent;
    rank->local = (int)(parent - ranks->items);
    rank->host = xstrdup(host_name());
    rank->suspended_since = rank->in_kernel_since = loop_now();
    return rank;
}

int ranks_start(struct ranks *ranks, const struct plan *plan, struct capture *capture,
                struct error *err)
{
    ranks->count = plan->membership.local_ranks;
    /* It is not cleared, so that the rows that are never used take no memory. */
    ranks->items = ranks->end =
        xrealloc(NULL, ((size_t)ranks->count + MOST_CHILDREN) * sizeof(struct rank));
    ranks->children = ranks->items + ranks->count;
    for (int i = 0; i < ranks->count; i++) {
        struct rank *rank = append(ranks, ranks->end, plan->membership.first_rank + i);
        rank->gpu = allocation_gpu(plan->allocation, i);
        if (rank->gpu)
            rank->gpu_index = rank->gpu->index;
        rank->process.running = false;
    }
    FOR_EACH (rank, *ranks)
        if (start_rank(rank, plan, capture, err) < 0)
            return -1;
    return capture_start(capture, err);
}

void ranks_mark_stopped(struct ranks *ranks)
{
    FOR_RANKS (rank, ranks_all(ranks)) {
        rank->stopped |= rank->process.running;
        if (!rank->is_child)
            continue;
        rank->process.running = false;
        const struct child *started = &rank->parent->process;
        if (rank->process.pid == started->pid && !started->running) { /* as Lightning's rank 0 */
            rank->process.status = started->status;
            rank->status_unknown = false;
            rank_settle(rank);
        }
    }
}

void ranks_free(struct ranks *ranks)
{
    FOR_RANKS (rank, ranks_all(ranks)) {
        children_forget(&rank->process);
        rank_free(rank);
    }
    free(ranks->items);
    *ranks = (struct ranks){0};
}

struct rank_list ranks_all(const struct ranks *ranks)
{
    return (struct rank_list){ranks->items, ranks->end};
}

struct rank_list ranks_ours(const struct ranks *ranks)
{
    return (struct rank_list){ranks->items, ranks->children};
}

struct rank_list ranks_children(const struct ranks *ranks)
{
    return (struct rank_list){ranks->children, ranks->end};
}

struct rank_list ranks_training(const struct ranks *ranks)
{
    bool children_train = false;
    FOR_RANKS (child, ranks_children(ranks))
        children_train |= child->process.running && child->hook.uses_torch;
    /* A rank with a group of its own may start a server that forms another. */
    FOR_EACH (own, *ranks)
        if (children_train && own->hook.formed_group && own->hook.disconnected_at == 0)
            children_train = ranks_find_child(ranks, own->hook.reporter);
    return children_train ? ranks_children(ranks) : ranks_ours(ranks);
}

int ranks_running(const struct ranks *ranks)
{
    int running = 0;
    FOR_EACH (rank, *ranks)
        running += rank->process.running;
    return running;
}

struct numbers ranks_pids(const struct ranks *ranks)
{
    struct numbers pids = {0};
    FOR_EACH (rank, *ranks)
        numbers_add(&pids, rank->process.pid);
    return pids;
}

json_t *ranks_as_json(const struct ranks *ranks)
{
    json_t *records = json_array();
    FOR_EACH (rank, *ranks) {
        int signal = rank_signal(rank);
        int exit_code = rank->process.running ? -1 : status_exit_code(rank->process.status);
        json_array_append_new(
            records,
            json_pack("{si si so si so so so sb}", "rank", rank->number, "local_rank", rank->local,
                      "host", encode_text(rank->host), "pid", rank->process.pid, "gpu",
                      encode_known(rank->gpu_index), "exit_code", encode_known(exit_code), "signal",
                      encode_text(signal ? signal_name(signal).text : NULL), "stopped",
                      rank->stopped));
    }
    return records;
}

struct rank *ranks_find_child(const struct ranks *ranks, pid_t pid)
{
    FOR_RANKS (child, ranks_children(ranks))
        if (child->process.running && child->process.pid == pid)
            return child;
    return NULL;
}

static void forget_child(struct ranks *ranks, struct rank *child)
{
    rank_free(child);
    ranks->end--;
    memmove(child, child + 1, (size_t)(ranks->end - child) * sizeof *child);
}

static int by_number(const void *a, const void *b)
{
    return ((const struct rank *)a)->number - ((const struct rank *)b)->number;
}

void ranks_add_child(struct ranks *ranks, struct rank *parent, pid_t pid, int number)
{
    /* Forget the children of an earlier run, and any that only inherited this rank's variables. */
    bool others_run = false;
    bool number_has_ended = false;
    FOR_RANKS (old, ranks_children(ranks)) {
        if (old->process.running)
            others_run |= old->hook.formed_group && old->process.pid != pid;
        else
            number_has_ended |= old->number == number;
    }
    for (struct rank *old = ranks->end; old-- > ranks->children;) {
        bool ended_long_ago = clock_now() > old->process.ended_at + SECONDS_TO_START;
        bool is_of_earlier_run = number_has_ended || (!others_run && ended_long_ago);
        bool only_inherited =
            old->number == number && !old->hook.formed_group && old->process.pid != pid;
        if (old->process.running ? only_inherited : is_of_earlier_run)
            forget_child(ranks, old);
    }

    struct rank *child = ranks_find_child(ranks, pid);
    if (!child && ranks->end == ranks->children + MOST_CHILDREN)
        return;
    if (!child)
        child = append(ranks, parent, number);
    child->number = number;
    child->process.pid = pid;
    name_rank(child);
    qsort(ranks->children, (size_t)(ranks->end - ranks->children), sizeof *child, by_number);
}

static void end_child(struct ranks *ranks, struct rank *child)
{
    const struct rank_hook *hook = &child->hook;
    bool is_exiting = hook->phase == RANK_EXITING;
    struct proc proc = {0};
    bool is_listed = proc_read(child->process.pid, &proc);
    if (proc.address_space && !is_exiting) { /* it called exec */
        forget_child(ranks, child);
        return;
    }
    /* Its reports may imply its status. The kernel shows that only until it is reaped. */
    int status = is_exiting ? 0 : -1;
    if (hook->crash)
        status = (int)field_int(hook->crash, "signal");
    else if (is_exiting && hook->last_exit > 0)
        status = W_EXITCODE(hook->last_exit, 0);
    else if (hook->exception && !(is_exiting && hook->provisional))
        status = W_EXITCODE(1, 0);
    if (is_listed && (proc.exit_code > 0 || status < 0))
        status = proc.exit_code;
    child->status_unknown = status < 0;
    if (child->status_unknown)
        status = SIGKILL;
    /* Its launcher stops it once another rank has failed. */
    child->stopped =
        WIFSIGNALED(status) && !hook->crash && rank_first_failed(ranks_children(ranks));
    child->process.status = status;
    child->process.running = false;
    child->process.ended_at = clock_now();
    rank_settle(child);
    /* The failure report needs it as it was before the stop, as for our own ranks. */
    if (!child->stopped)
        rank_disconnect(child);
    if (status == 0 && hook->exception)
        rank_forget_end(child);
}

void ranks_disconnect(struct ranks *ranks, pid_t pid)
{
    struct rank *child = ranks_find_child(ranks, pid);
    if (child)
        end_child(ranks, child);
    FOR_EACH (own, *ranks)
        if (own->hook.reporter == pid)
            rank_disconnect(own);
}

bool ranks_children_explain(const struct ranks *ranks)
{
    const struct rank *own = rank_first_failed(ranks_ours(ranks));
    if (!own)
        return false;
    const char *type = field_text(own->hook.exception, "type");
    bool passes_it_on = !*type || contains_any(type, "Process|Child") ||
                        field_int(own->hook.exception, "spawned") >= 0;
    bool any_failed = false;
    bool just_ended = false;
    FOR_RANKS (child, ranks_children(ranks)) {
        double ended_at = child->process.ended_at;
        any_failed |= rank_has_died(child) || rank_raised(child);
        just_ended |= ended_at == 0 || own->process.ended_at < ended_at + SECONDS_TO_FOLLOW;
        passes_it_on |= child->process.pid == own->hook.reporter;
    }
    return any_failed && just_ended && passes_it_on;
}
