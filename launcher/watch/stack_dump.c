#include "launcher/watch/stack_dump.h"

#include "base/file.h"
#include "base/shared_server.h"
#include "health/ranks/hung_rank.h"

#define SECONDS_TO_ANSWER 2
#define MOST_PROCESSES 32

static const char *state_in_words(char state)
{
    if (state == 'T' || state == 't')
        return "paused";
    if (state == 'D')
        return "waiting for a device or a disk";
    return state == 'R' ? "running" : "waiting";
}

static void describe_processes(struct text *text, const struct rank_watch *watch)
{
    size_t shown = 0;
    AUTO_PROCS struct procs all = job_descendants();
    for (size_t rank = 0; rank < watch->count; rank++) {
        const struct rank_state *state = &watch->states[rank];
        struct pids root = {&watch->ranks->items[rank].child.pid,
                            state->running && !state->beating};
        AUTO_PROCS struct procs family = procs_family(&all, &root);
        for (size_t i = 0; i < family.count; i++) {
            if (shown++ >= MOST_PROCESSES)
                continue;
            text_printf(text, "\n");
            if (!watch->plan->config->exec)
                text_printf(text, "rank %d, ", state->rank);
            proc_describe(text, family.items[i].pid, false);
            text_printf(text, ": %s", state_in_words(family.items[i].state));
        }
    }
    if (shown > MOST_PROCESSES)
        text_printf(text, "\nand %zu more processes", shown - MOST_PROCESSES);
    if (shown)
        text_printf(text, "\nfor a Python process with no stack here, try py-spy dump --pid PID");
}

static char *describe(const struct stacks *stacks, const struct rank_watch *watch)
{
    AUTO_FREE struct rank_state *then = xcalloc(watch->count, sizeof *then);
    for (size_t i = 0; i < watch->count; i++) {
        json_t *stack = json_array_get(stacks->seen, i);
        then[i] = watch->states[i];
        then[i].answered = json_is_array(stack);
        then[i].stack = then[i].answered ? stack : NULL;
        then[i].suspended = watch_process_state(watch, &watch->states[i]) == 'T';
    }
    struct text text = {0};
    if (watch->plan->config->exec && !watch->states[0].beating)
        text_printf(&text, "\nno stack: these processes were started by %s, not by gpulaunch",
                    path_name(watch->plan->config->command.items[0]));
    else
        hung_rank_describe_stacks(&text, then, watch->count);
    describe_processes(&text, watch);
    int elsewhere = watch->plan->membership.world_size - watch->plan->membership.local_ranks;
    if (elsewhere > 0)
        text_printf(&text,
                    "\nthe job has %d more rank%s on other nodes: run gpulaunch stacks there too",
                    elsewhere, plural((size_t)elsewhere));
    text_drop_front(&text, strlen("\n"));
    return text_take(&text);
}

char *stacks_gather(struct stacks *stacks, struct rank_watch *watch)
{
    if (!stacks->seen || json_array_size(stacks->seen) != watch->count) {
        stacks_forget(stacks);
        *stacks = (struct stacks){json_array(), clock_now() + SECONDS_TO_ANSWER};
        for (size_t i = 0; i < watch->count; i++)
            json_array_append_new(stacks->seen, json_null());
        /* Asking again would discard the answers that a failure report is waiting for. */
        if (watch->pending.kind == LIVENESS_NOTHING && !watch->death_seen)
            hook_ask_stacks(&watch->hook);
    }
    bool complete = true;
    for (size_t i = 0; i < watch->count; i++) {
        const struct rank_state *rank = &watch->states[i];
        /* Kept, since the next heartbeat of a rank that makes progress has no stack. */
        if (rank->answered && rank->stack)
            json_array_set(stacks->seen, i, rank->stack);
        complete &=
            !rank->running || !rank->beating || json_is_array(json_array_get(stacks->seen, i));
    }
    if (!complete && clock_now() < stacks->due)
        return NULL;
    char *text = describe(stacks, watch);
    stacks_forget(stacks);
    return text;
}

void stacks_forget(struct stacks *stacks)
{
    json_decref(stacks->seen);
    stacks->seen = NULL;
}
