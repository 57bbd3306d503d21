#include "launcher/watch/hook_server.h"

#include "base/abstract_socket.h"
#include "base/host.h"
#include "health/ranks/timeouts.h"

#define MOST_CONNECTIONS 8192
#define MOST_READS_IN_A_DRAIN 32 /* since a rank may never stop sending */
#define LONGEST_CRASH 65536
#define CLOCK_TOLERANCE 2e-4 /* seconds */

/* One process that has loaded the hook. */
struct python {
    struct conn conn;
    pid_t pid;
    struct rank *own; /* the rank that we started, at or above it; NULL until it has said which */
    bool is_child, is_worker; /* by its hello; the first Python is neither */
    int number;          /* that another launcher gave it, until it has become a child; or -1 */
    bool speaks_for_own; /* its reports are those of `own` */
    bool answered;       /* a worker has sent its stack */
    struct text crash;
    struct reporter reporter; /* its `pid` is 0 unless a rank has accepted its last report */
    double clock_shift;       /* that it was last told */
};

static struct python *python_at(const struct hook *hook, size_t i)
{
    return (struct python *)hook->server.conns[i];
}

static struct python *find_python(const struct hook *hook, pid_t pid)
{
    for (size_t i = 0; i < hook->server.count; i++)
        if (python_at(hook, i)->pid == pid)
            return python_at(hook, i);
    return NULL;
}

/* A fork server may stand between a rank and its workers. */
static bool is_worker_of(const struct python *worker, const struct rank *rank)
{
    const struct job_process *process = snapshot_find(children_snapshot(), worker->pid);
    for (int depth = 0; process && depth < 2; depth++, process = process->parent)
        if (process->proc.parent == rank->hook.reporter)
            return true;
    return false;
}

/* Decides whose rank a process is, as it forms a process group. */
static void note_group(struct hook *hook, struct python *python, const json_t *group)
{
    struct rank *own = python->own;
    json_int_t number = field_int(group, "rank");
    json_int_t world_size = field_int(group, "world_size");
    bool we_start_peers = hook->world_size > 1;
    bool is_child = python->is_child && !python->speaks_for_own;
    bool is_side_group = world_size == 1 || (we_start_peers && rank_has_group(own));
    if (is_child && is_side_group)
        return;
    bool takes_our_place =
        we_start_peers && world_size == hook->world_size && number == own->number;
    bool has_own_peers = !we_start_peers && world_size > 1;
    bool is_valid = number >= 0 && number < INT_MAX;
    if (is_child && takes_our_place) { /* what we started is only a wrapper */
        for (size_t i = 0; i < hook->server.count; i++)
            if (python_at(hook, i)->own == own)
                python_at(hook, i)->speaks_for_own = false;
        python->speaks_for_own = true;
    } else if ((is_child || has_own_peers) && is_valid) {
        ranks_add_child(hook->ranks, own, python->pid, (int)number);
    }
}

static void note_for_rank(struct rank *rank, struct python *python, const json_t *message)
{
    if (!rank || !rank_note(rank, message, python->pid, loop_now()))
        return;
    timeouts_follow(rank, message, loop_now());
    python->reporter.pid = python->pid;
    python->reporter.rank = rank->number;
    python->reporter.collectives = rank->hook.collectives;
}

static void note(struct hook *hook, struct python *python, const json_t *message)
{
    struct rank *own = python->own;
    const char *role = field_text(message, "hello");
    if (*role) {
        python->is_worker = same_text(role, "worker");
        python->is_child = same_text(role, "child");
        python->speaks_for_own = same_text(role, "first") || own->hook.reporter == python->pid;
        python->number = (int)field_int(message, "number");
        if (same_text(role, "first") && !own->hook.beating)
            rank_note_python(own, python->pid);
        return;
    }

    if (python->is_worker) {
        json_t *stack = json_object_get(message, "stack");
        python->answered |= stack != NULL;
        /* One that is not fetching data only waits for its next index. */
        const json_t *called = json_array_get(stack, 1);
        if (!called || strstr(field_text(called, "file"), "/multiprocessing/queues.py"))
            return;
        FOR_RANKS (rank, ranks_all(hook->ranks))
            if (!rank->hook.awaits && is_worker_of(python, rank))
                rank_set_awaited(rank, "the worker", stack);
        return;
    }

    if (python->number >= 0 && hook->world_size == 1)
        ranks_add_child(hook->ranks, own, python->pid, python->number);
    python->number = -1;
    const json_t *group = json_object_get(message, "group");
    if (group)
        note_group(hook, python, group);
    /* Its child has spoken for the rank, but is done, and has left no error to report. */
    bool has_error = own->hook.exception || own->hook.crash;
    if (!python->is_child && own->hook.disconnected_at > 0)
        python->speaks_for_own |= group || !has_error;
    /* Under Lightning, the process that we started is also a child. */
    python->reporter.pid = 0;
    if (python->speaks_for_own)
        note_for_rank(own, python, message);
    note_for_rank(ranks_find_child(hook->ranks, python->pid), python, message);
}

/* It also counts the steps that a rank finishes after it has been told to stop. */
static void note_work(struct performance *performance, struct python *python, const json_t *message)
{
    if (!performance || !python->reporter.pid || !json_object_get(message, "work"))
        return;
    performance_add_work(performance, &python->reporter, message);
    double shift = performance->clock_shift;
    if (python->reporter.collectives >= 0 && fabs(shift - python->clock_shift) > CLOCK_TOLERANCE) {
        python->clock_shift = shift;
        conn_send(&python->conn, json_pack("{sf}", "clock", shift));
    }
}

static void on_opened(struct conn *conn)
{
    struct python *python = (struct python *)conn;
    python->pid = abstract_peer(conn->channel.fd).pid;
    python->number = -1;
    python->speaks_for_own = true;
}

static void on_received(struct conn *conn)
{
    struct python *python = (struct python *)conn;
    struct hook *hook = conn->context;
    conn->channel.other_lines = python->crash.length < LONGEST_CRASH ? &python->crash : NULL;
    for (json_t *message; (message = channel_next(&conn->channel)); json_decref(message)) {
        json_int_t local = field_int(message, "rank");
        if (local < 0 || local >= hook->ranks->count)
            continue;
        conn->keep = true;
        python->own = &hook->ranks->items[local];
        if (!hook->frozen)
            note(hook, python, message);
        note_work(hook->performance, python, message);
    }
}

static void on_closing(struct conn *conn)
{
    struct python *python = (struct python *)conn;
    struct hook *hook = conn->context;
    const char *dump = strstr(text_get(&python->crash), "Fatal Python error: ");
    if (dump && python->own && !hook->frozen) {
        json_auto_t *message = json_pack("{so}", "crash", stack_parse_crash(dump));
        note(hook, python, message);
    }
    text_free(&python->crash);
    if (!hook->frozen)
        ranks_disconnect(hook->ranks, python->pid);
}

int hook_open(struct hook *hook)
{
    static const struct conn_kind kind = {.size = sizeof(struct python),
                                          .opened = on_opened,
                                          .received = on_received,
                                          .closing = on_closing,
                                          .most_conns = MOST_CONNECTIONS};
    hook->address = random_uuid();
    return conn_listen(&hook->server, abstract_bind(hook->address.text), &kind, hook);
}

void hook_drain(struct hook *hook)
{
    conn_accept(&hook->server);
    for (size_t i = 0; i < hook->server.count;) {
        struct conn *conn = hook->server.conns[i];
        for (int reads = 0; reads < MOST_READS_IN_A_DRAIN && conn_read(conn);)
            reads++;
        if (!conn->ended) /* or else the next has taken its place */
            i++;
    }
}

void hook_ask_stacks(struct hook *hook)
{
    for (size_t i = 0; i < hook->server.count; i++) {
        python_at(hook, i)->answered = false;
        conn_send(hook->server.conns[i], json_pack("{ss}", "ask", "stack"));
    }
}

void hook_ask_recorder(struct hook *hook, struct rank *rank)
{
    struct python *python = find_python(hook, rank->hook.reporter);
    if (python && !rank->recorder_asked)
        conn_send(&python->conn, json_pack("{ss}", "ask", "recorder"));
    rank->recorder_asked = true;
}

bool hook_is_connected(const struct hook *hook, pid_t pid)
{
    return find_python(hook, pid);
}

bool hook_is_worker(const struct hook *hook, pid_t pid)
{
    const struct python *python = find_python(hook, pid);
    return python && python->is_worker;
}

pid_t hook_silent_worker(const struct hook *hook, const struct rank *rank)
{
    for (size_t i = 0; i < hook->server.count; i++) {
        const struct python *worker = python_at(hook, i);
        if (worker->is_worker && !worker->answered && is_worker_of(worker, rank))
            return worker->pid;
    }
    return 0;
}
