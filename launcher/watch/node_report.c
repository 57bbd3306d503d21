#include "launcher/watch/node_report.h"

#include "base/host.h"
#include "health/ranks/python_stack.h"
#include "health/ranks/root_cause.h"
#include "launcher/config/options.h"
#include "launcher/process/file_task.h"
#include "launcher/ranks/interpreter.h"
#include "rendezvous/port.h"
#include "rendezvous/wire.h"

static void advise_on_capture(struct text *text, const struct rank_watch *watch,
                              const struct rank_state *rank)
{
    if (rank->output)
        return;
    if (watch->plan->config->output.hidden[rank - watch->states])
        text_printf(
            text,
            "\nnext: --local-ranks-filter discarded what it printed; add --tee 3 to keep that");
    else
        text_printf(text, "\nnext: see the rank's output above; add --tee 3 to include it here");
}

/* The rank's error, as the hook reported it. */
static struct text reported_error(const struct rank_state *rank)
{
    struct text message = {0};
    const json_t *exception = rank_state_exception(rank);
    if (exception)
        text_printf(&message, "%s: %s\n%s", field_text(exception, "type"),
                    field_text(exception, "text"),
                    field_text(json_object_get(exception, "origin"), "text"));
    else if (rank->usage_error)
        text_printf(&message, "%s", rank->usage_error);
    return message;
}

static const struct known_error *find_known_error(const struct rank_state *rank)
{
    AUTO_TEXT struct text message = reported_error(rank);
    const json_t *exception = rank_state_exception(rank);
    const struct known_error *known_error = known_error_find(text_get(&message));
    if (known_error && known_error->secondary && exception && !exception_secondary_error(exception))
        return NULL;
    /* For NCCL errors the reason is often only in the log. Other exceptions include it. */
    bool incomplete = !message.length || strcasestr(message.data, "nccl");
    const struct known_error *printed =
        rank->output && incomplete ? known_error_find(last_lines(rank->output, 60)) : NULL;
    return printed && (!known_error || (known_error->secondary && !printed->secondary))
               ? printed
               : known_error;
}

static void advise_on_signal(struct text *text, const struct rank_watch *watch,
                             const struct rank_state *rank)
{
    json_auto_t *fewest = rank_state_fewest_launched(watch->states, watch->count);
    switch (WTERMSIG(rank->status)) {
    case SIGKILL:
        text_printf(text, "\ncause: ");
        oom_explain(text, watch->oom);
        text_printf(text,
                    "\nnext: if it was RAM, ask for more, or use fewer ranks and loader workers");
        break;
    case SIGBUS:
        text_printf(text, "\ncause: usually a full /dev/shm, or a mapped file that shrank; ");
        shm_describe(text);
        text_printf(text,
                    "\nnext: if that is small, start the container with --shm-size=1g or more");
        break;
    case SIGABRT:
        if (rank_secondary_error(rank, fewest))
            text_printf(
                text,
                "\ncause: rank %d aborted while it waited in a collective, as NCCL's watchdog does "
                "at its timeout\nnext: if the step is expected to be this slow, raise "
                "--nccl-timeout",
                rank->rank);
        else
            advise_on_capture(text, watch, rank);
        break;
    case SIGSEGV:
    case SIGILL:
    case SIGFPE:
        text_printf(text, "\nnext: native code crashed; PYTHONFAULTHANDLER=1 prints the Python "
                          "line that called it");
        break;
    default:
        break;
    }
}

static bool reads_local_rank_argument(const struct rank_state *rank)
{
    AUTO_TEXT struct text frames = {0};
    stack_describe(&frames, json_object_get(rank_state_exception(rank), "frames"), 3);
    return strstr(text_get(&frames), ".local_rank") != NULL;
}

/* As in `gpulaunch train.py --detach`. Gives whether that is the case. */
static bool advise_on_our_options(struct text *text, const struct config *config,
                                  const struct rank_state *rank)
{
    const char *message =
        rank->usage_error ? rank->usage_error : last_lines(rank->output ? rank->output : "", 5);
    bool refused =
        strstr(message, "unrecognized arguments") || strcasestr(message, "no such option");
    /* If the error text is not known, exit code 2 usually means bad arguments. */
    bool may_have = !*message && !rank->exception && status_exit_code(rank->status) == EXIT_USAGE;
    AUTO_TEXT struct text ours = {0};
    for (size_t i = 1; i < config->command.count && (refused || may_have); i++) {
        int id = option_find(config->command.items[i]);
        AUTO_FREE char *name =
            xstrndup(config->command.items[i], strcspn(config->command.items[i], "="));
        if (id >= 0 && option_applies(&option_specs[id], config->command_id) &&
            (may_have || strstr(message, name)))
            text_item(&ours, ", ", "%s", name);
    }
    if (ours.length)
        text_printf(text, "\nnext: %sgpulaunch's own options go before the script; move %s there",
                    refused ? "" : "if it refused its arguments: ", ours.data);
    return ours.length > 0;
}

/* torch says "port: 29500" from 2.4 on, and "[::]:29500" or "0.0.0.0:29500" before. */
static int port_in_error(const struct rank_state *rank)
{
    static const char *const marks[] = {"port: ", "[::]:", "0.0.0.0:"};
    AUTO_TEXT struct text message = reported_error(rank);
    text_printf(&message, "%s", rank->output ? rank->output : "");
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        for (const char *at = message.data; (at = strstr(at, marks[i])); at++) {
            long port = strtol(at + strlen(marks[i]), NULL, 10);
            if (port > 0 && port <= 65535)
                return (int)port;
        }
    }
    return 29500; /* torchrun's default */
}

/* Under exec the command chooses the port. */
static void advise_on_port(struct text *text, const struct rank_state *rank)
{
    int number = port_in_error(rank);
    AUTO_TEXT struct text holder = {0};
    if (port_describe_user(&holder, number))
        text_printf(text, "\ncause: port %d is in use by %s", number, holder.data);
    else
        text_printf(text, "\ncause: another job was using the port that the command chose");
    struct port other = PORT_NONE;
    text_printf(text, "\nnext: give the command a port of its own");
    if (port_reserve(&other, 0, false, &(struct error){0}) == 0)
        text_printf(
            text,
            "; %d is free now: torchrun --master-port %d, or PORT=%d for OpenMMLab's dist_train.sh",
            other.number, other.number, other.number);
    port_release(&other);
}

/* Adds advice from the rank's error text or its signal, if there is any. */
static void advice_add(struct text *text, const struct rank_watch *watch,
                       const struct rank_state *rank)
{
    bool by_signal =
        !rank->running && !rank->stopped && WIFSIGNALED(rank->status) && !rank->exception;
    const struct known_error *known_error =
        by_signal && WTERMSIG(rank->status) != SIGABRT ? NULL : find_known_error(rank);
    if (!known_error && !by_signal && advise_on_our_options(text, watch->plan->config, rank))
        return;
    if (known_error && watch->plan->config->exec && strcmp(known_error->id, "port-in-use") == 0) {
        advise_on_port(text, rank);
    } else if (known_error) {
        text_printf(text, "\ncause: %s", known_error->cause);
        if (strcmp(known_error->id, "shm") == 0) {
            text_printf(text, "; ");
            shm_describe(text);
        } else if (strcmp(known_error->id, "killed") == 0) {
            text_printf(text, "; ");
            oom_explain(text, watch->oom);
        }
        text_printf(text, "\nnext: %s", known_error->next_step);
    } else if (by_signal) {
        advise_on_signal(text, watch, rank);
    } else if (!rank->reporter && !rank->exception &&
               (watch->plan->config->program == PROGRAM_NATIVE || !watch->plan->config->hook) &&
               !watch->ranks->items[rank - watch->states].child.exec_errno) {
        advise_on_capture(text, watch, rank);
    } else if (reads_local_rank_argument(rank) && !watch->plan->config->local_rank_option) {
        text_printf(text, "\nnext: if the script expects a --local-rank argument, add "
                          "--pass-local-rank, or --pass-local-rank=underscore for --local_rank");
    }
}

static json_t *describe_rank(const struct rank_watch *watch, size_t i, double shift, bool brief)
{
    const struct rank *rank = &watch->ranks->items[i];
    struct rank_state state = watch->states[i];
    AUTO_TEXT struct text name = {0};
    AUTO_TEXT struct text advice = {0};
    AUTO_FREE char *exec_failure = NULL;
    rank_describe(&name, rank);
    /* Only this node can read its memory counters and files. */
    if (!brief && ((state.status && !state.stopped) || state.exception || state.exit_code > 0))
        advice_add(&advice, watch, &watch->states[i]);
    if (rank->child.exec_errno) {
        AUTO_FREE char *content = file_task_read(watch->plan->program);
        exec_failure =
            program_explain(watch->plan->program, rank->child.exec_errno, content != NULL);
    }
    if (brief) {
        state.stack = state.exception = state.nccl = NULL;
        state.output = NULL;
    }
    state.name = name.data;
    state.host = host_name();
    state.gpu = rank->gpu ? rank->gpu->index : -1;
    state.advice = advice.data;
    state.exec_failure = exec_failure;
    return rank_state_to_json(state, clock_now() + shift - loop_now(), shift);
}

json_t *node_report_make(const struct rank_watch *watch, struct node_report report, double shift)
{
    json_auto_t *ranks = json_array();
    json_auto_t *reason = watch->abort_reason.kind ? cause_to_json(&watch->abort_reason) : NULL;
    size_t size = 0;
    for (size_t i = 0; i < (size_t)watch->ranks->count; i++) {
        json_auto_t *whole = describe_rank(watch, i, shift, false);
        if (watch->plan->membership.nodes > 1)
            size += json_dumpb(whole, NULL, 0, JSON_COMPACT);
        json_array_append_new(ranks, size > WIRE_MESSAGE_MAX / 4
                                         ? describe_rank(watch, i, shift, true)
                                         : json_incref(whole));
    }
    report.ranks = ranks;
    report.host = host_name();
    report.abort_reason = reason;
    report.store_death = watch->store_death;
    return fields_write(&report, node_report_fields);
}
