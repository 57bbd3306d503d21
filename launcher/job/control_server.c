#include "launcher/job/control_server.h"

#include "base/abstract_socket.h"
#include "health/ranks/places.h"
#include "launcher/process/supervisor.h"

#define MOST_CLIENTS 32
#define MOST_PROCESSES 32
#define RANKS_GONE_AFTER 1 /* seconds without a step */

struct client {
    struct conn conn;
    bool wants_stacks;
};

struct control {
    struct conn_server server;
    const struct record *record;
    json_t *(*show)(void *);
    void *context;
    double ranks_run_until;
    bool wants_stacks, asked_stacks;
};

static void answer(struct client *client, const char *question)
{
    struct conn *conn = &client->conn;
    struct control *control = conn->context;
    if (same_text(question, "stop")) {
        if (!supervisor_stop_requests()->first)
            say_always("stopping, as gpulaunch stop asked");
        if (supervisor_stop_requests()->latest != SIGTERM)
            supervisor_request_stop();
        conn_send(conn, json_pack("{sb}", "stopping", true));
    } else if (same_text(question, "show")) {
        conn_send(conn, control->show(control->context));
    } else if (same_text(question, "stacks") && loop_now() < control->ranks_run_until) {
        client->wants_stacks = control->wants_stacks = true;
    } else {
        enum job_state state = control->record->state;
        const char *name = state == JOB_RUNNING ? "ending or restarting" : job_state_names[state];
        conn_send(conn, json_pack("{ss}", "state", name));
    }
}

static void on_received(struct conn *conn)
{
    for (json_t *message; (message = channel_next(&conn->channel)); json_decref(message)) {
        conn->keep = true; /* `stop` takes the end of its connection for the end of the job */
        answer((struct client *)conn, field_text(message, "ask"));
    }
}

struct control *control_open(const struct record *record, json_t *(*show)(void *), void *context)
{
    static const struct conn_kind kind = {
        .size = sizeof(struct client), .received = on_received, .most_conns = MOST_CLIENTS};
    struct control *control = xcalloc(1, sizeof *control);
    AUTO_FREE char *name = xformat(JOB_LOCK_PREFIX "%s", record->id);
    *control = (struct control){.record = record, .show = show, .context = context};
    conn_listen(&control->server, abstract_bind(name), &kind, control);
    return control;
}

/* The processes of the ranks that have no process group, unless a stack says all there is. */
static void describe_processes(struct text *text, const struct rank_watch *watch)
{
    const struct job_snapshot *job = children_snapshot();
    size_t shown = 0;
    FOR_RANKS (rank, ranks_ours(watch->ranks)) {
        size_t family = 0;
        FOR_EACH (process, *job)
            family += descends_from(process, rank->process.pid);
        bool has_stack = (rank->hook.beating && rank->hook.stack) || rank->sample.outside_stack;
        bool stack_says_all = rank_has_group(rank) || (has_stack && family == 1);
        if (!rank->process.running || stack_says_all)
            continue;
        FOR_EACH (process, *job) {
            if (!descends_from(process, rank->process.pid) || shown++ >= MOST_PROCESSES)
                continue;
            text_printf(text, "\n");
            if (!watch->plan->config->exec)
                text_printf(text, "rank %d, ", rank->number);
            proc_describe(text, process->proc.pid, false);
            text_printf(text, ": %s", proc_state_in_words(process->proc.state));
        }
    }
    if (shown > MOST_PROCESSES)
        text_printf(text, "\nand %zu more processes", shown - MOST_PROCESSES);
}

/* Each line begins with a newline. */
static void describe_stacks(struct text *text, const struct rank_watch *watch)
{
    const struct plan *plan = watch->plan;
    struct evidence all = evidence_of(ranks_training(watch->ranks), MOMENT_NOW);
    bool has_python =
        all.first->is_child || hook_is_connected(&watch->hook, all.first->hook.python);
    if (plan->config->exec && !has_python)
        text_printf(text, "\nno stack: none of the command's processes is a Python with the hook");
    else
        places_describe(text, &all, NULL);
    if (!all.first->is_child)
        describe_processes(text, watch);
    int elsewhere = plan->membership.world_size - plan->membership.local_ranks;
    if (elsewhere > 0 && !plan->config->is_host_node)
        text_printf(text,
                    "\nthe job has %d more rank%s on other nodes: run gpulaunch stacks there too",
                    elsewhere, plural((size_t)elsewhere));
}

bool control_wants_stacks(struct control *control)
{
    control->ranks_run_until = loop_now() + RANKS_GONE_AFTER;
    return control->wants_stacks;
}

void control_answer_stacks(struct control *control, const char *text)
{
    control->wants_stacks = control->asked_stacks = false;
    FOR_ARRAY (conn, control->server.conns, control->server.count) {
        struct client *client = (struct client *)*conn;
        if (client->wants_stacks)
            conn_send(&client->conn, json_pack("{so}", "stacks", encode_text(text)));
        client->wants_stacks = false;
    }
}

void control_step(struct control *control, struct rank_watch *watch)
{
    if (!control_wants_stacks(control))
        return;
    /* Asking again would discard the answers that a report is waiting for. */
    bool report_waits = watch->pending || watch->suspected || watch->collecting_since > 0;
    if (!control->asked_stacks && !report_waits)
        watch_ask_stacks(watch);
    control->asked_stacks = true;
    if (!watch_has_stacks(watch))
        return;
    watch_refresh(watch);
    AUTO_TEXT struct text text = {0};
    describe_stacks(&text, watch);
    control_answer_stacks(control, text.data + 1);
}
