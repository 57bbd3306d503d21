#include "health/ranks/rank_state.h"

#include "base/clock.h"
#include "health/known_errors.h"
#include "health/ranks/python_stack.h"

#include <stdlib.h>
#include <string.h>

void witness_init(struct witness *witness, int rank)
{
    *witness = (struct witness){.rank = rank, .running = true, .collectives = -1, .exit_code = -1};
}

static void replace(json_t **kept, json_t *value)
{
    json_decref(*kept);
    *kept = json_incref(value);
}

static void replace_text(char **kept, const json_t *message, const char *key)
{
    if (json_object_get(message, key)) {
        free(*kept);
        *kept = xstrndup(json_get_text(message, key), 1000);
    }
}

static void note_beat(struct witness *witness, const json_t *message, double now)
{
    const json_t *beat = json_object_get(message, "beat");
    json_int_t collectives = json_get_int(beat, "collectives");
    if (collectives != witness->collectives)
        witness->moved_at = now;
    witness->beating = json_is_object(beat) && !witness->exiting;
    witness->collectives = collectives;
    witness->joining &= witness->beating;
    replace(&witness->nccl, json_object_get(beat, "nccl"));
    replace(&witness->stack, json_object_get(message, "stack"));
    witness->answered |= witness->stack != NULL;
}

void witness_forget_end(struct witness *witness)
{
    replace(&witness->exception, NULL);
    free_at(&witness->usage_error);
    witness->failed_at = witness->left_at = 0;
    witness->exiting = false;
    witness->exit_code = -1;
}

static void note_end(struct witness *witness, const json_t *message)
{
    double stamp = json_get_number(message, "time");
    double when = stamp > 0 ? earlier(stamp, clock_now()) : clock_now();
    json_t *exception = json_object_get(message, "exception");
    if (json_is_object(exception)) {
        if (!json_equal(json_object_get(exception, "text"),
                        json_object_get(witness->exception, "text")))
            witness->failed_at = when;
        replace(&witness->exception, exception);
        witness->provisional = json_get_bool(message, "provisional");
    }
    replace_text(&witness->usage_error, message, "usage_error");
    witness->exiting |= json_get_bool(message, "exiting");
    if (witness->left_at == 0 && (witness->exiting || json_get_bool(message, "left")))
        witness->left_at = when;
    if (json_get_int(message, "exit_code") >= 0)
        witness->exit_code = (int)(json_get_int(message, "exit_code") & 255);
    witness->beating &= !witness->exiting;
    witness->joining &= witness->left_at == 0 && !json_get_bool(message, "joined");
}

void witness_note(struct witness *witness, const json_t *message, pid_t sender, double now)
{
    /* A shell wrapper may run several Pythons; one beside the trainer is no news of the rank. */
    if (sender != witness->reporter && witness->beating)
        return;
    if (sender != witness->reporter || json_get_bool(message, "group"))
        witness_forget_end(witness);
    witness->reporter = sender;
    witness->heard_at = now;
    witness->hung_up_at = 0;
    if (json_get_bool(message, "group")) {
        witness->formed_group = witness->joining = true;
        witness->moved_at = now;
    }
    if (json_object_get(message, "beat"))
        note_beat(witness, message, now);
    note_end(witness, message);
    if (json_object_get(message, "debugging"))
        witness->debugging = json_get_bool(message, "debugging");
    witness->uses_gpu |= json_get_bool(message, "cuda");
    replace_text(&witness->visible, message, "visible");
    witness->longer_timeout =
        later(witness->longer_timeout, earlier(json_get_number(message, "longer_timeout"), 1e9));
}

void witness_hang_up(struct witness *witness)
{
    witness->beating = witness->touched = witness->debugging = false;
    witness->hung_up_at = clock_now();
}

void witness_touch(struct witness *witness, double now)
{
    witness->touched = true;
    witness->heard_at = witness->moved_at = now;
}

void witness_free(struct witness *witness)
{
    witness_forget_end(witness);
    json_decref(witness->stack);
    json_decref(witness->nccl);
    free(witness->visible);
}

enum echo exception_echo(const json_t *exception)
{
    /* A download that times out may use the same words, but not torch's types. */
    const char *type = json_get_text(exception, "type");
    bool torchs = strcmp(type, "RuntimeError") == 0 || starts_with(type, "Dist");
    return torchs ? signature_echo(json_get_text(exception, "text")) : ECHO_NONE;
}

bool witness_raised(const struct witness *witness)
{
    return witness->exception && (!witness->provisional || (!witness->stopped && witness->status));
}

const json_t *witness_exception(const struct witness *witness)
{
    const json_t *origin = json_object_get(witness->exception, "origin");
    return origin && exception_echo(witness->exception) ? origin : witness->exception;
}

json_t *witness_fewest_launched(const struct witness *all, size_t count)
{
    json_t *fewest = json_object();
    for (size_t i = 0; i < count; i++) {
        const char *group;
        json_t *launched;
        json_object_foreach (all[i].nccl, group, launched) {
            json_int_t own = json_get_int(all[i].nccl, group);
            json_int_t known = json_get_int(fewest, group);
            if (own >= 0 && (known < 0 || own < known))
                json_object_set(fewest, group, launched);
        }
    }
    return fewest;
}

const char *witness_waits_in(const struct witness *witness, const json_t *fewest)
{
    const char *collective = stack_collective(witness->stack);
    if (collective || !witness->stack)
        return collective;
    /* NCCL's collectives return at once, and the host blocks at some later line. Only there do
     * counters tell who is ahead: gloo also counts send and recv. */
    const char *group;
    const json_t *launched;
    json_object_foreach (witness->nccl, group, launched)
        if (json_get_int(fewest, group) >= 0 &&
            json_get_int(fewest, group) < json_integer_value(launched))
            return "a collective that it launched earlier";
    return NULL;
}
