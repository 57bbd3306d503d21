#include "health/ranks/rank_state.h"

#include "health/ranks/python_stack.h"

void rank_state_init(struct rank_state *state, int rank)
{
    *state = (struct rank_state){.rank = rank, .running = true, .collectives = -1, .exit_code = -1};
}

static void replace(json_t **kept, json_t *value)
{
    json_decref(*kept);
    *kept = json_incref(value);
}

static void replace_text(const char **kept, const json_t *message, const char *key)
{
    if (json_object_get(message, key)) {
        free_at(kept);
        *kept = xstrndup(field_text(message, key), 1000);
    }
}

static void note_beat(struct rank_state *state, const json_t *message, double now)
{
    const json_t *beat = json_object_get(message, "beat");
    json_int_t collectives = field_int(beat, "collectives");
    if (collectives != state->collectives)
        state->moved_at = now;
    state->beating = json_is_object(beat) && !state->exiting;
    state->collectives = collectives;
    state->joining &= state->beating;
    replace(&state->nccl, json_object_get(beat, "nccl"));
    replace(&state->stack, json_object_get(message, "stack"));
    state->answered |= state->stack != NULL;
}

void rank_state_forget_end(struct rank_state *state)
{
    replace(&state->exception, NULL);
    free_at(&state->usage_error);
    state->failed_at = state->left_at = 0;
    state->exiting = false;
    state->exit_code = -1;
}

static void note_end(struct rank_state *state, const json_t *message)
{
    double stamp = field_number(message, "time");
    double when = stamp > 0 ? fmin(stamp, clock_now()) : clock_now();
    json_t *exception = json_object_get(message, "exception");
    if (json_is_object(exception)) {
        if (!json_equal(json_object_get(exception, "text"),
                        json_object_get(state->exception, "text")))
            state->failed_at = when;
        replace(&state->exception, exception);
        state->provisional = field_bool(message, "provisional");
    }
    replace_text(&state->usage_error, message, "usage_error");
    state->exiting |= field_bool(message, "exiting");
    if (state->left_at == 0 && (state->exiting || field_bool(message, "left")))
        state->left_at = when;
    if (field_int(message, "exit_code") >= 0)
        state->exit_code = (int)(field_int(message, "exit_code") & 255);
    state->beating &= !state->exiting;
    state->joining &= state->left_at == 0 && !field_bool(message, "joined");
}

void rank_state_note(struct rank_state *state, const json_t *message, pid_t sender, double now)
{
    /* A shell wrapper may run several Pythons; ignore the others while one sends heartbeats. */
    if (sender != state->reporter && state->beating)
        return;
    if (sender != state->reporter || field_bool(message, "group"))
        rank_state_forget_end(state);
    state->reporter = sender;
    state->heard_at = now;
    state->disconnected_at = 0;
    if (field_bool(message, "group")) {
        state->formed_group = state->joining = true;
        state->moved_at = now;
    }
    if (json_object_get(message, "beat"))
        note_beat(state, message, now);
    note_end(state, message);
    if (json_object_get(message, "debugging"))
        state->debugging = field_bool(message, "debugging");
    state->uses_gpu |= field_bool(message, "cuda");
    replace_text(&state->visible, message, "visible");
    state->longer_timeout =
        fmax(state->longer_timeout, fmin(field_number(message, "longer_timeout"), 1e9));
}

void rank_state_disconnect(struct rank_state *state)
{
    state->beating = state->touched = state->debugging = false;
    state->disconnected_at = clock_now();
}

void rank_state_touch(struct rank_state *state, double now)
{
    state->touched = true;
    state->heard_at = state->moved_at = now;
}

void rank_state_free(struct rank_state *state)
{
    rank_state_forget_end(state);
    json_decref(state->stack);
    json_decref(state->nccl);
    free_at(&state->visible);
}

enum secondary_error exception_secondary_error(const json_t *exception)
{
    /* A download that times out may use the same words, but not torch's types. */
    const char *type = field_text(exception, "type");
    bool torchs = strcmp(type, "RuntimeError") == 0 || starts_with(type, "Dist");
    return torchs ? known_error_secondary(field_text(exception, "text")) : SECONDARY_NONE;
}

bool rank_state_raised(const struct rank_state *state)
{
    return state->exception && (!state->provisional || (!state->stopped && state->status));
}

const json_t *rank_state_exception(const struct rank_state *state)
{
    const json_t *origin = json_object_get(state->exception, "origin");
    return origin && exception_secondary_error(state->exception) ? origin : state->exception;
}

json_t *rank_state_fewest_launched(const struct rank_state *all, size_t count)
{
    json_t *fewest = json_object();
    for (size_t i = 0; i < count; i++) {
        const char *group;
        json_t *launched;
        json_object_foreach (all[i].nccl, group, launched) {
            json_int_t own = field_int(all[i].nccl, group);
            json_int_t known = field_int(fewest, group);
            if (own >= 0 && (known < 0 || own < known))
                json_object_set(fewest, group, launched);
        }
    }
    return fewest;
}

const char *rank_state_waits_in(const struct rank_state *state, const json_t *fewest)
{
    const char *collective = stack_collective(state->stack);
    if (collective || !state->stack)
        return collective;
    /* NCCL's collectives return at once, and the host blocks at some later line. Only there do
     * counters show who is ahead: gloo also counts send and recv. */
    const char *group;
    const json_t *launched;
    json_object_foreach (state->nccl, group, launched)
        if (field_int(fewest, group) >= 0 &&
            field_int(fewest, group) < json_integer_value(launched))
            return "a collective that it launched earlier";
    return NULL;
}

const struct rank_state *rank_state_first_failed(const struct rank_state *all, size_t count)
{
    const struct rank_state *first = NULL;
    for (size_t i = 0; i < count; i++)
        if (all[i].status && !all[i].stopped && (!first || all[i].ended_at < first->ended_at))
            first = &all[i];
    return first;
}

#define STATE(member) FIELD(rank_state, member)
static const struct field fields[] = {STATE(rank),        STATE(status),       STATE(exit_code),
                                      STATE(running),     STATE(stopped),      STATE(suspended),
                                      STATE(beating),     STATE(touched),      STATE(answered),
                                      STATE(provisional), STATE(exiting),      STATE(ended_at),
                                      STATE(failed_at),   STATE(left_at),      STATE(heard_at),
                                      STATE(moved_at),    STATE(nccl),         STATE(stack),
                                      STATE(exception),   STATE(usage_error),  STATE(output),
                                      STATE(name),        STATE(host),         STATE(gpu),
                                      STATE(advice),      STATE(exec_failure), {0}};

json_t *rank_state_to_json(struct rank_state state, double job_shift, double shift)
{
    state.ended_at += state.ended_at > 0 ? shift : 0;
    state.failed_at += state.failed_at > 0 ? shift : 0;
    state.left_at += state.left_at > 0 ? shift : 0;
    state.heard_at += state.heard_at > 0 ? job_shift : 0;
    state.moved_at += state.moved_at > 0 ? job_shift : 0;
    state.output = state.status && !state.stopped ? state.output : NULL;
    return fields_write(&state, fields);
}

struct rank_state rank_state_from_json(const json_t *record)
{
    struct rank_state state = {.collectives = -1};
    fields_read(&state, fields, record);
    if (state.rank < 0 || state.rank == INT_MAX) /* reports add 1 to it */
        state.rank = 0;
    state.usage_error = *state.usage_error ? state.usage_error : NULL;
    state.output = *state.output ? state.output : NULL;
    return state;
}
