#include "launcher/watch/failure_advice.h"

#include "health/ranks/python_stack.h"
#include "health/ranks/root_cause.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>

static bool is_secondary(const struct rank_watch *watch, const struct rank_state *rank)
{
    json_auto_t *fewest = rank_state_fewest_launched(watch->states, watch->count);
    return rank_secondary_error(rank, fewest);
}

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
        text_printf(text, "\nnext: any reason that it printed is above; with --tee 3 gpulaunch "
                          "reads that, and explains what it knows");
}

static const struct known_error *find_known_error(const struct rank_state *rank)
{
    AUTO_TEXT struct text words = {0};
    const json_t *exception = rank_state_exception(rank);
    if (exception)
        text_printf(&words, "%s: %s\n%s", field_text(exception, "type"),
                    field_text(exception, "text"),
                    field_text(json_object_get(exception, "origin"), "text"));
    else if (rank->usage_error)
        text_printf(&words, "%s", rank->usage_error);
    const struct known_error *known_error = known_error_find(text_get(&words));
    if (known_error && known_error->secondary && exception && !exception_secondary_error(exception))
        return NULL;
    /* NCCL's exceptions often leave the reason in its log. Any other exception speaks for itself.
     */
    bool incomplete = !words.length || strcasestr(words.data, "nccl");
    const struct known_error *printed =
        rank->output && incomplete ? known_error_find(last_lines(rank->output, 60)) : NULL;
    return printed && (!known_error || (known_error->secondary && !printed->secondary))
               ? printed
               : known_error;
}

static void advise_on_signal(struct text *text, const struct rank_watch *watch,
                             const struct rank_state *rank)
{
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
                    "\nnext: if that is little, start the container with --shm-size=1g or more");
        break;
    case SIGABRT:
        if (is_secondary(watch, rank))
            text_printf(
                text,
                "\ncause: rank %d aborted while it waited in a collective, as NCCL's watchdog does "
                "at its timeout\nnext: if the slow step is meant, raise --nccl-timeout",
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

void advice_add(struct text *text, const struct rank_watch *watch, const struct rank_state *rank)
{
    bool by_signal =
        !rank->running && !rank->stopped && WIFSIGNALED(rank->status) && !rank->exception;
    const struct known_error *known_error =
        by_signal && WTERMSIG(rank->status) != SIGABRT ? NULL : find_known_error(rank);
    if (known_error) {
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
