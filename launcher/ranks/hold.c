#include "launcher/ranks/hold.h"

#include "base/abstract_socket.h"
#include "base/host.h"
#include "health/ranks/places.h"
#include "launcher/process/supervisor.h"

#define MOST_CONNECTIONS 8192
#define SECONDS_FOR_A_TRIAL 30 /* for Python to start, also from a slow file server */
#define SECONDS_TO_DIE 5
#define LOOK_EVERY 0.1

struct waiter {
    struct conn conn;
    json_int_t local; /* once it has asked, which also sets `conn.keep` */
};

static void answer(const struct hold *hold, struct conn *conn)
{
    if (hold->state == HOLD_HOLDS || !conn->keep)
        return;
    if (hold->state == HOLD_RELEASED)
        conn_send(conn, json_pack("{sb}", "go", true));
    conn_close(conn);
}

static void on_received(struct conn *conn)
{
    struct hold *hold = conn->context;
    json_auto_t *message = channel_next(&conn->channel);
    if (!message)
        return;
    conn->keep = true;
    ((struct waiter *)conn)->local = field_int(message, "rank");
    hold->last_held_at = loop_now();
    answer(hold, conn);
}

static bool is_held(const struct hold *hold, int local)
{
    FOR_ARRAY (conn, hold->server.conns, hold->server.count)
        if ((*conn)->keep && ((struct waiter *)*conn)->local == local)
            return true;
    return false;
}

/* The ranks are not watched until they are released, and their output may go to files. */
static void look_for_failure(void *context)
{
    struct hold *hold = context;
    const struct rank *rank = rank_first_failed(ranks_ours(hold->ranks));
    if (!rank || !hold->has_seen_failure) { /* the hook's last message may still be unread */
        hold->has_seen_failure = rank;
        loop_timer_set(&hold->next_look, LOOK_EVERY);
        return;
    }
    AUTO_TEXT struct text error = {0};
    if (rank->hook.exception)
        places_add_exception(&error, rank->hook.exception, 1, 300);
    say("%s has failed in its imports%s%s\nwaiting for the check, which may find the cause",
        rank->name, error.length ? ": " : "", text_get(&error));
}

/* It would kill a rank whose script has set no handler yet. Nor is it kept for later: a handler
 * that runs as soon as it is set could save an untrained model over the checkpoint. */
static void drop_signal(int signal)
{
    say_warning("%s was not passed on, since the ranks still wait for the check",
                signal_name(signal).text);
}

bool hold_open(struct hold *hold, struct plan *plan)
{
    static const struct conn_kind kind = {
        .size = sizeof(struct waiter), .received = on_received, .most_conns = MOST_CONNECTIONS};
    hold->address = random_uuid();
    if (!plan->hook_folder ||
        conn_listen(&hold->server, abstract_bind(hold->address.text), &kind, hold) < 0)
        return false;
    plan->hold_address = hold->address.text;
    hold->state = HOLD_HOLDS;
    supervisor_signal_ranks = drop_signal;
    hold->next_look = (struct loop_timer){.fire = look_for_failure, hold};
    look_for_failure(hold);
    return true;
}

/* Only a trial can tell: the interpreter may be too old, or a wrapper that changes PYTHONPATH, adds
 * -I, or enters a container. */
bool hold_works(struct hold *hold, const struct plan *plan)
{
    AUTO_RANK_SPEC struct rank_spec spec = plan_rank(plan, 0);
    AUTO_STRV struct strv env = ranks_environment(plan, &spec);
    struct spawn spawn = {.program = plan->program,
                          .argv =
                              (char **)(const char *[]){plan->program, "-u", "-c", "pass", NULL},
                          .env = env.items,
                          .fds = {SPAWN_NULL, SPAWN_NULL, SPAWN_NULL}};
    struct child trial;
    if (children_spawn_helper(&spawn, SCOPE_TASK, &trial, &(struct error){0}) < 0)
        return false;
    double deadline = loop_now() + SECONDS_FOR_A_TRIAL;
    while (trial.running && !is_held(hold, 0) && supervisor_keep_waiting(deadline))
        continue;
    bool works = is_held(hold, 0);
    children_forget(&trial);
    supervisor_kill_children(SCOPE_TASK, SECONDS_TO_DIE);
    conn_close_all(&hold->server);
    return works;
}

void hold_answer(struct hold *hold, enum hold_state state)
{
    hold->state = state;
    supervisor_signal_ranks = children_signal_ranks;
    loop_timer_cancel(&hold->next_look);
    for (size_t i = hold->server.count; i-- > 0;)
        answer(hold, hold->server.conns[i]);
}

void hold_close(struct hold *hold)
{
    hold_answer(hold, HOLD_CLOSED);
    conn_server_close(&hold->server);
}

bool hold_has_ranks(const struct hold *hold)
{
    return hold && hold->state == HOLD_HOLDS;
}

bool hold_any_imports(const struct hold *hold)
{
    if (!hold_has_ranks(hold))
        return false;
    FOR_EACH (rank, *hold->ranks)
        if (rank->process.running && !is_held(hold, rank->local))
            return true;
    return false;
}

void hold_await_ranks(const struct hold *hold, double seconds)
{
    double deadline = loop_now() + seconds;
    while (hold_any_imports(hold) && supervisor_keep_waiting(deadline))
        continue;
}

bool hold_dismiss(struct hold *hold)
{
    if (!hold_has_ranks(hold))
        return false;
    hold->dismiss(hold->context);
    return true;
}

struct label hold_describe_time(const struct hold *hold, double began)
{
    double took = loop_now() - began;
    double waited = hold_has_ranks(hold) ? fmin(took, loop_now() - hold->last_held_at) : took;
    if (hold_any_imports(hold))
        waited = 0;
    return make_label("the check took %s, of which the job waited %s", show_duration(took).text,
                      show_duration(waited).text);
}
