#include "health/ranks/places.h"

#include "base/secret.h"

#define MOST_PLACES 6
#define MOST_FRAMES 4
#define MOST_FORMS 4 /* of one collective */

void places_add_lines(struct text *text, const char *raw, int lines, int width)
{
    /* Secrets are hidden before the lines are cut, which could leave a part of one. */
    AUTO_FREE char *safe = secret_hide(raw);
    const char *words = safe;
    for (int shown = 0; *words && shown < lines; shown++) {
        int length = (int)strcspn(words, "\n");
        if (shown)
            text_printf(text, "\n  ");
        text_printf(text, "%.*s%s", MIN(length, width), words, length > width ? "..." : "");
        words += length;
        words += strspn(words, "\n");
    }
}

void places_add_exception(struct text *text, const json_t *exception, int lines, int width)
{
    const char *words = field_text(exception, "text");
    text_printf(text, "%.80s%s", field_text(exception, "type"), *words ? ": " : "");
    places_add_lines(text, words, lines, width);
}

/* Adds the rank's stack, and that of the thread or the worker that it waits for. */
static void add_stacks(struct text *text, const struct rank *rank)
{
    const struct rank_hook *hook = &rank->hook;
    const struct rank_sample *sample = &rank->sample;
    bool is_current = hook->stack && !sample->silent && (hook->beating || !rank->alive);
    const json_t *frames = is_current ? hook->stack : sample->outside_stack;
    if (rank_failed_in_call(rank))
        frames = json_object_get(hook->exception, "frames");
    stack_describe(text, frames, MOST_FRAMES);
    if (!frames && has_text(sample->process))
        text_printf(text, "\n  %.300s", sample->process);
    bool waits = rank_is_leaving(rank) || stack_in_data_loader(hook->stack);
    if (hook->awaits && waits && !sample->silent) {
        text_printf(text, "\n  %.200s%s", hook->awaits, hook->awaited_stack ? " is at:" : "");
        stack_describe(text, hook->awaited_stack, MOST_FRAMES);
    }
    if (hook->handling) {
        text_printf(text, "\n  it came there from an except or finally block, after ");
        places_add_exception(text, hook->handling, 2, 200);
        stack_describe(text, json_object_get(hook->handling, "frames"), MOST_FRAMES);
    }
}

/* NULL if there is nothing to say but that it waits in the collective. */
static const char *state_in_words(const struct rank *rank, const char *collective)
{
    const struct rank_hook *hook = &rank->hook;
    if (!rank->alive)
        return rank_signal(rank) == SIGABRT ? "aborted" : "already ended";
    if (rank->sample.suspended)
        return "paused by a signal";
    if (rank->sample.silent)
        return "no answer: frozen, or holding the GIL in native code";
    if (rank_is_leaving(rank))
        return "its script has ended, but it has not exited";
    if (hook->beating && stack_in_debugger(hook->stack))
        return "stopped in a debugger";
    if (rank->load.reads_keyboard)
        return "waiting for the keyboard";
    if (!hook->beating && rank->sample.outside_stack)
        return "not in a process group";
    if (!hook->beating)
        return "no stack: it has not imported torch, or runs without the hook";
    if (!hook->stack)
        return "no stack";
    if (stack_in_data_loader(hook->stack))
        return "waiting for a DataLoader worker";
    if (collective)
        return NULL;
    if (!json_object_size(hook->counters))
        return "not in a process group";
    if (field_bool(rank->recorded, "pending"))
        return "waiting for its GPU";
    if (rank_spins(rank))
        return "waiting for its GPU, or busy in one native call";
    if (rank->queued.behind)
        return "has not launched the others' collective";
    return "not in a collective";
}

static struct label show_steps(const struct rank *rank)
{
    /* One that is silent, or was killed, may have made more since its last heartbeat. */
    bool is_old = counters_are_old(rank) || (!rank->alive && rank_signal(rank) == SIGKILL);
    return make_label("%s%jd step%s", is_old ? "at least " : "", (intmax_t)rank->hook.work.steps,
                      plural((size_t)rank->hook.work.steps));
}

void places_add_place(struct text *text, const struct rank *rank)
{
    const json_t *exception = rank->hook.exception;
    const char *collective = rank->queued.behind && !rank->in_call ? NULL : rank->call;
    if (rank->queued.ahead)
        collective = text_or(rank->call, "a collective that it launched earlier");
    bool is_confirmed = rank->nccl_error || exception || !rank->alive;
    bool timed_out = rank->aborted_by == SECONDARY_TIMEOUT && is_confirmed;
    const char *state = state_in_words(rank, collective);
    if (timed_out && collective) {
        text_printf(text, "timed out waiting in %.80s", collective);
    } else if (timed_out) {
        text_printf(text, "timed out waiting for its GPU");
    } else if (collective && exception_secondary_error(exception)) {
        text_printf(text, "failed while it waited in %.80s", collective);
    } else if (rank->alive && rank_raised(rank)) {
        text_printf(text, "has not exited, though it raised ");
        places_add_exception(text, rank_exception(rank), 1, 100);
    } else if (state) {
        text_printf(text, "%s", state);
    } else {
        text_printf(text, "waiting in %.80s", collective);
    }
    if (rank->hook.work.steps > 0)
        text_printf(text, ", after %s", show_steps(rank).text);
    bool has_error = rank->hook.crash || exception || rank->aborted_by;
    if (rank->alive || has_error)
        add_stacks(text, rank);
}

void places_describe(struct text *text, const struct evidence *all, const struct rank *named)
{
    json_auto_t *places = json_object();
    FOR_RANKS (rank, *all) {
        AUTO_TEXT struct text place = {0};
        places_add_place(&place, rank);
        groups_add(places, place.data, all, rank);
    }
    groups_describe(text, "\n", places, all, MOST_PLACES, named);
    if (json_object_size(places) > MOST_PLACES)
        text_printf(text, "\nthe ranks are at %zu different places in all",
                    json_object_size(places));
    int world_size = all->count ? all->first->hook.group.world_size : 0;
    if (world_size > (int)all->count && all->first->is_child)
        text_printf(text,
                    "\nonly %zu of the %d ranks have reported; the others have not reached "
                    "init_process_group, or run on other nodes",
                    all->count, world_size);
}

bool places_add_uneven_steps(struct text *text, const struct evidence *all, bool calls_differ)
{
    const struct rank *first = NULL; /* to stop training, with no error */
    FOR_RANKS (rank, *all) {
        const struct rank_hook *hook = &rank->hook;
        bool has_stopped =
            rank_has_left(rank) || rank_is_leaving(rank) || (calls_differ && rank->in_call);
        bool has_error = rank_has_failed(rank) || hook->exception || hook->handling;
        if (has_stopped && !has_error && (!first || hook->work.steps < first->hook.work.steps))
            first = rank;
    }
    if (!first || first->hook.work.steps <= 0 || all->separate_jobs)
        return false;
    FOR_RANKS (rank, *all) {
        /* On gloo a rank waits in its next backward pass. On NCCL it has made that step too. */
        int64_t more = MAX(0, rank->hook.work.steps) - first->hook.work.steps;
        bool in_next_pass = more == 0 && rank->call && !rank->in_call;
        bool waits = rank->at_end.ahead || (calls_differ && rank_may_wait_for_gpu(rank));
        if (!in_next_pass && !(more > 0 && waits))
            continue;
        /* A barrier may also be inside the loop. */
        bool may_be_inside = first->in_call && !rank_has_left(first);
        struct label went = make_label("went to %s", or_empty(first->call));
        text_printf(text, "\nrank %d %s after %s, and rank %d wants another", first->number,
                    may_be_inside ? went.text : "left the loop", show_steps(first).text,
                    rank->number);
        return true;
    }
    return false;
}

/* In other kinds of collective, the ranks may pass different sizes. */
static bool needs_same_tensors(const json_t *call)
{
    return is_one_of(field_text(call, "kind"), "all_reduce broadcast reduce _all_gather_base "
                                               "all_gather_single _reduce_scatter_base "
                                               "reduce_scatter_single");
}

static bool differ_in(const json_t *a, const json_t *b, const char *key)
{
    const json_t *value = json_object_get(a, key);
    return value && !json_equal(value, json_object_get(b, key));
}

/* NULL if the two calls agree. */
static const char *difference(const json_t *a, const json_t *b)
{
    if (differ_in(a, b, "kind"))
        return "called different collectives";
    if (!needs_same_tensors(a))
        return NULL;
    if (differ_in(a, b, "dtype"))
        return "passed different dtypes";
    if (differ_in(a, b, "elements"))
        return "passed different sizes";
    return NULL;
}

const struct rank *places_add_advice(struct text *text, const struct evidence *all,
                                     const char *otherwise)
{
    json_auto_t *seen = json_object();
    const char *found = NULL; /* the key of the earliest collective whose calls differ */
    const char *how = NULL;
    json_int_t earliest = LLONG_MAX;
    FOR_RANKS (rank, *all) {
        const char *key;
        json_t *call;
        json_object_foreach (json_object_get(rank->recorded, "collectives"), key, call) {
            const json_t *other = json_object_get(seen, key);
            if (!other) {
                json_object_set(seen, key, call);
            } else if (difference(call, other) && field_int(call, "number") < earliest) {
                found = key;
                earliest = field_int(other, "number");
                how = difference(call, other);
            }
        }
    }
    if (!found) {
        text_printf(text, "%s", otherwise);
        return NULL;
    }
    json_auto_t *groups = json_object();
    FOR_RANKS (rank, *all) {
        const json_t *call = json_object_get(json_object_get(rank->recorded, "collectives"), found);
        AUTO_TEXT struct text form = {0};
        text_printf(&form, "%.40s", field_text(call, "kind"));
        if (needs_same_tensors(call) && *field_text(call, "sizes"))
            text_printf(&form, " of %.100s %.20s", field_text(call, "sizes"),
                        field_text(call, "dtype"));
        if (call)
            groups_add(groups, form.data, all, rank);
    }
    text_printf(text, "\ncause: the ranks %s, as PyTorch's flight recorder shows", how);
    groups_describe(text, "\n  ", groups, all, MOST_FORMS, NULL);
    text_printf(text, "\nnext: make every rank call the same collectives in the same order, with "
                      "the same shapes and dtypes");
    return groups_odd_one(groups, all);
}
