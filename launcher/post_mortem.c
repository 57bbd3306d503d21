#include "launcher/post_mortem.h"

#include "base/host.h"
#include "base/signals.h"
#include "health/blame.h"
#include "health/stack.h"
#include "launcher/advice.h"
#include "launcher/program.h"

#include <string.h>
#include <sys/wait.h>

static const struct rank *rank_of(const struct watch_state *watch, const struct witness *witness)
{
    return &watch->ranks->items[witness - watch->witnesses];
}

static char *how_it_ended(const struct witness *rank)
{
    return rank->running ? xstrdup("could not be killed") : status_describe(rank->status);
}

static void add_first_lines(struct text *text, const char *words, int lines, int width)
{
    for (int shown = 0; *words && shown < lines; shown++) {
        int length = (int)strcspn(words, "\n");
        text_printf(text, "%s%.*s%s", shown ? "\n  " : "", length < width ? length : width, words,
                    length > width ? "..." : "");
        words += length;
        words += strspn(words, "\n");
    }
}

static void add_exception(struct text *text, const json_t *exception, int lines, int width)
{
    const char *words = json_get_text(exception, "text");
    text_printf(text, "%.80s%s", json_get_text(exception, "type"), *words ? ": " : "");
    add_first_lines(text, words, lines, width);
}

/* The code with which the rank ended, or would have if we had not stopped it. */
static int own_exit_code(const struct witness *rank)
{
    bool by_us =
        rank->running || (rank->stopped && (WIFSIGNALED(rank->status) || rank->status == 0));
    if (by_us)
        return rank->exit_code > 0 ? rank->exit_code : 1;
    return status_exit_code(rank->status);
}

static const char *describe_failure(struct text *text, const struct watch_state *watch,
                                    const struct witness *guilty)
{
    const json_t *exception = witness_exception(guilty);
    int exec_errno = rank_of(watch, guilty)->child.exec_errno;
    text_printf(text, "failed first: ");
    if (exception) {
        text_printf(text, "it raised ");
        add_exception(text, exception, 4, 300);
        stack_describe(text, json_object_get(exception, "frames"), 6);
        return "exception";
    }
    if (guilty->stopped) {
        text_printf(text, "it was exiting with code %d", guilty->exit_code);
        return "exit";
    }
    AUTO_FREE char *how =
        exec_errno ? program_explain(watch->plan->program, exec_errno) : how_it_ended(guilty);
    text_printf(text, "%s%s", exec_errno ? "" : "it ", how);
    if (guilty->usage_error && status_exit_code(guilty->status) == EXIT_USAGE) {
        text_printf(text, "\nits arguments were refused: %.300s", guilty->usage_error);
    } else if (guilty->output && *guilty->output) {
        text_printf(text, "\nits last output:\n  ");
        add_first_lines(text, last_lines(guilty->output, 5), 5, 200);
    }
    return WIFSIGNALED(guilty->status) ? "signal" : "exit";
}

/* For a guilty rank with no failure of its own, the advice and the exit code are its victim's. */
static const struct witness *first_victim(const struct watch_state *watch)
{
    return &watch->witnesses[ranks_first_failed(watch->ranks)->local];
}

static void accuse(struct outcome *outcome, const struct watch_state *watch, struct blame blame)
{
    struct text text = {0};
    const struct witness *speaker = blame.guilt == GUILT_FAILED ? blame.who : first_victim(watch);
    const char *kind = "exit";
    int exit_code = own_exit_code(speaker);
    rank_describe(&text, rank_of(watch, blame.who));
    text_printf(&text, " on %s ", host_name());
    if (blame.guilt == GUILT_FAILED) {
        kind = describe_failure(&text, watch, blame.who);
    } else if (blame.guilt == GUILT_LEFT) {
        text_printf(&text,
                    "%s while the others still needed it\nnext: make every rank run the same "
                    "collectives, and the same number of batches",
                    blame.who->stopped ? "left the process group" : "exited with code 0");
    } else {
        kind = "hang";
        exit_code = EXIT_TIMEOUT;
        text_printf(&text, "is the one that the others timed out waiting for%s",
                    blame.who->suspended ? "; it was stopped by a signal" : "");
        stack_describe(&text, blame.who->stack, 6);
    }
    if (blame.guilt != GUILT_LEFT)
        advice_add(&text, watch, speaker);
    outcome_set_cause(outcome, exit_code, kind, text_take(&text));
    if (blame.guilt == GUILT_FAILED)
        outcome->cause.exception = json_deep_copy(witness_exception(blame.who));
}

static const char *role_of(const struct watch_state *watch, const struct witness *rank,
                           const struct witness *guilty)
{
    if (rank == guilty)
        return "cause";
    if (blame_echo(rank, watch->witnesses, watch->count))
        return "victim";
    if (rank->stopped && !witness_raised(rank))
        return "stopped";
    return rank->status || rank->exception ? "failed" : "finished";
}

static char *describe_other(const struct witness *rank, const char *role)
{
    struct text text = {0};
    if (strcmp(role, "finished") != 0)
        text_printf(&text, "%s",
                    strcmp(role, "victim") == 0
                        ? "failed because of it, "
                        : (strcmp(role, "failed") == 0 ? "failed later, " : "told to stop, "));
    if (strcmp(role, "victim") == 0 && rank->exception) {
        /* Its own text holds a source path and a port, which differ for each and say nothing. */
        text_printf(&text, "%s",
                    exception_echo(witness_exception(rank)) == ECHO_TIMEOUT
                        ? "timed out in a collective"
                        : "lost the connection to a peer");
    } else if (witness_raised(rank)) {
        text_printf(&text, "raised ");
        add_exception(&text, witness_exception(rank), 1, 100);
    } else {
        AUTO_FREE char *how = how_it_ended(rank);
        text_printf(&text, "%s", how);
    }
    return text_take(&text);
}

/* One line for each way in which the other ranks ended, the victims first. */
static void describe_others(struct text *text, const struct watch_state *watch,
                            const struct witness *guilty)
{
    static const char *const order[] = {"victim", "failed", "stopped", "finished"};
    enum { LINES_PER_ROLE = 4 };
    AUTO_FREE int *numbers = xcalloc(watch->count, sizeof *numbers);
    for (size_t role = 0; role < COUNT_OF(order); role++) {
        AUTO_STRV struct strv ends = {0};
        AUTO_STRV struct strv told = {0};
        for (const struct witness *rank = watch->witnesses; rank < watch->witnesses + watch->count;
             rank++) {
            AUTO_FREE char *end = strcmp(role_of(watch, rank, guilty), order[role]) == 0
                                      ? describe_other(rank, order[role])
                                      : NULL;
            strv_add(&ends, end ? end : "");
        }
        for (size_t i = 0; i < ends.count && told.count < LINES_PER_ROLE; i++) {
            if (!*ends.items[i] || strv_has(&told, ends.items[i]))
                continue;
            strv_add(&told, ends.items[i]);
            size_t count = 0;
            for (size_t j = i; j < ends.count; j++)
                if (strcmp(ends.items[i], ends.items[j]) == 0)
                    numbers[count++] = watch->witnesses[j].rank;
            text_printf(text, "\nrank%s ", plural(count));
            text_add_numbers(text, numbers, count);
            text_printf(text, ": %s", ends.items[i]);
        }
    }
}

static json_t *rank_record(const struct rank *rank, const char *role)
{
    const struct child *child = &rank->child;
    bool signalled = !child->running && WIFSIGNALED(child->status);
    return json_pack("{si si so si so so so sb ss}", "rank", rank->number, "local_rank",
                     rank->local, "host", json_text(host_name()), "pid", child->pid, "gpu",
                     json_known(rank->gpu ? rank->gpu->index : -1), "exit_code",
                     json_known(child->running ? -1 : status_exit_code(child->status)), "signal",
                     json_text(signalled ? signal_name(WTERMSIG(child->status)).text : NULL),
                     "stopped", rank->stopped, "role", role);
}

static const struct witness *find_cause(struct outcome *outcome, const struct watch_state *watch,
                                        int signal)
{
    if (signal) {
        outcome_set_cause(outcome, EXIT_SIGNAL_BASE + signal, "interrupted",
                          xformat("stopped by %s", signal_name(signal).text));
        return NULL;
    }
    if (watch->sentence.kind) {
        outcome_set_cause(outcome, watch->sentence.exit_code, watch->sentence.kind,
                          xstrdup(watch->sentence.message));
        return watch->sentence.who;
    }
    if (!ranks_first_failed(watch->ranks)) {
        outcome_set_cause(outcome, 0, NULL, NULL);
        return NULL;
    }
    struct blame blame = blame_find(watch->witnesses, watch->count);
    accuse(outcome, watch, blame);
    return blame.who;
}

void post_mortem(struct outcome *outcome, const struct watch_state *watch, const struct strv *xids,
                 int signal)
{
    const struct witness *guilty = find_cause(outcome, watch, signal);
    const struct rank *rank = guilty ? rank_of(watch, guilty) : NULL;
    outcome->cause.rank = rank ? rank->number : -1;
    outcome->cause.gpu = rank && rank->gpu ? rank->gpu->index : -1;
    if (outcome->cause.kind) {
        struct text text = {0};
        text_printf(&text, "%s", outcome->cause.message);
        for (size_t i = 0; i < xids->count; i++)
            text_printf(&text, "\n%s", xids->items[i]);
        describe_others(&text, watch, guilty);
        free_at(&outcome->cause.message);
        outcome->cause.message = text_take(&text);
    }
    json_decref(outcome->ranks);
    outcome->ranks = json_array();
    for (size_t i = 0; i < watch->count; i++)
        json_array_append_new(
            outcome->ranks,
            rank_record(&watch->ranks->items[i], role_of(watch, &watch->witnesses[i], guilty)));
}
