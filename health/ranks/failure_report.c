#include "health/ranks/failure_report.h"

#include "base/signals.h"
#include "health/ranks/python_stack.h"
#include "health/ranks/root_cause.h"
#include "launcher/watch/node_report.h"

#include <string.h>
#include <sys/wait.h>

#define LONGEST_MESSAGE 16384

static char *how_it_ended(const struct rank_state *rank)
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
    const char *words = field_text(exception, "text");
    text_printf(text, "%.80s%s", field_text(exception, "type"), *words ? ": " : "");
    add_first_lines(text, words, lines, width);
}

/* The code with which the rank ended, or would have if we had not stopped it. */
static int own_exit_code(const struct rank_state *rank)
{
    bool by_us =
        rank->running || (rank->stopped && (WIFSIGNALED(rank->status) || rank->status == 0));
    if (by_us)
        return rank->exit_code > 0 ? rank->exit_code : 1;
    return status_exit_code(rank->status);
}

static const char *describe_failure(struct text *text, const struct evidence *evidence,
                                    const struct rank_state *at_fault)
{
    const json_t *exception = rank_state_exception(at_fault);
    const char *unrun = field_text(evidence_record(evidence, at_fault), "exec_failure");
    text_printf(text, "failed first: ");
    if (exception) {
        text_printf(text, "it raised ");
        add_exception(text, exception, 4, 300);
        stack_describe(text, json_object_get(exception, "frames"), 6);
        return "exception";
    }
    if (at_fault->stopped) {
        text_printf(text, "it was exiting with code %d", at_fault->exit_code);
        return "exit";
    }
    AUTO_FREE char *how = how_it_ended(at_fault);
    text_printf(text, "%s%s", *unrun ? "" : "it ", *unrun ? unrun : how);
    if (at_fault->usage_error && status_exit_code(at_fault->status) == EXIT_USAGE) {
        text_printf(text, "\nits arguments were refused: %.300s", at_fault->usage_error);
    } else if (at_fault->output && *at_fault->output) {
        text_printf(text, "\nits last output:\n  ");
        add_first_lines(text, last_lines(at_fault->output, 5), 5, 200);
    }
    return WIFSIGNALED(at_fault->status) ? "signal" : "exit";
}

/* The one that failed first without being told to stop, or NULL. */
static const struct rank_state *first_to_die(const struct evidence *evidence)
{
    const struct rank_state *first = NULL;
    for (size_t i = 0; i < evidence->count; i++) {
        const struct rank_state *rank = &evidence->states[i];
        if (rank->status && !rank->stopped && (!first || rank->ended_at < first->ended_at))
            first = rank;
    }
    return first;
}

struct ruling {
    const char *kind;
    int exit_code;
    const struct rank_state *who;
    const json_t *exception;
    const char *host;
    struct text text;
};

static void accuse(struct ruling *found, const struct evidence *evidence,
                   struct root_cause root_cause)
{
    struct text *text = &found->text;
    /* For a guilty rank with no failure of its own, the advice and the exit code are its victim's.
     */
    const struct rank_state *speaker =
        root_cause.root_cause_kind == RANK_FAILED ? root_cause.who : first_to_die(evidence);
    const json_t *record = evidence_record(evidence, root_cause.who);
    found->who = root_cause.who;
    found->kind = "exit";
    found->exit_code = own_exit_code(speaker);
    text_printf(text, "%s on %s ", field_text(record, "name"), field_text(record, "host"));
    if (root_cause.root_cause_kind == RANK_FAILED) {
        found->kind = describe_failure(text, evidence, root_cause.who);
        found->exception = rank_state_exception(root_cause.who);
    } else if (root_cause.root_cause_kind == RANK_LEFT) {
        text_printf(text,
                    "%s while the others still needed it\nnext: make every rank run the same "
                    "collectives, and the same number of batches",
                    root_cause.who->stopped ? "left the process group" : "exited with code 0");
    } else {
        found->kind = "hang";
        found->exit_code = EXIT_TIMEOUT;
        text_printf(text, "is the one that the others timed out waiting for%s",
                    root_cause.who->suspended ? "; it was stopped by a signal" : "");
        stack_describe(text, root_cause.who->stack, 6);
    }
    if (root_cause.root_cause_kind != RANK_LEFT)
        text_printf(text, "%s", field_text(evidence_record(evidence, speaker), "advice"));
}

static const char *role_of(const struct evidence *evidence, const struct rank_state *rank,
                           const struct rank_state *at_fault)
{
    if (rank == at_fault)
        return "cause";
    if (rank_secondary_error(rank, evidence->fewest))
        return "victim";
    if (rank->stopped && !rank_state_raised(rank))
        return "stopped";
    return rank->status || rank->exception ? "failed" : "finished";
}

static char *describe_other(const struct rank_state *rank, const char *role)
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
                    exception_secondary_error(rank_state_exception(rank)) == SECONDARY_TIMEOUT
                        ? "timed out in a collective"
                        : "lost the connection to a peer");
    } else if (rank_state_raised(rank)) {
        text_printf(&text, "raised ");
        add_exception(&text, rank_state_exception(rank), 1, 100);
    } else {
        AUTO_FREE char *how = how_it_ended(rank);
        text_printf(&text, "%s", how);
    }
    return text_take(&text);
}

/* One line for each way in which the other ranks ended, the victims first. */
static void describe_others(struct text *text, const struct evidence *evidence,
                            const struct rank_state *at_fault)
{
    static const char *const order[] = {"victim", "failed", "stopped", "finished"};
    enum { LINES_PER_ROLE = 4 };
    AUTO_FREE int *numbers = xcalloc(evidence->count, sizeof *numbers);
    for (size_t role = 0; role < COUNT_OF(order); role++) {
        AUTO_STRV struct strv ends = {0};
        AUTO_STRV struct strv told = {0};
        for (const struct rank_state *rank = evidence->states;
             rank < evidence->states + evidence->count; rank++) {
            AUTO_FREE char *end = strcmp(role_of(evidence, rank, at_fault), order[role]) == 0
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
                    numbers[count++] = evidence->states[j].rank;
            text_printf(text, "\nrank%s ", plural(count));
            text_add_numbers(text, numbers, count);
            text_printf(text, ": %s", ends.items[i]);
        }
    }
}

/* Of several nodes' sentences, one that names a rank. */
static void adopt_sentence(struct ruling *found, const struct evidence *evidence,
                           const json_t *node_report)
{
    const json_t *abort_reason = json_object_get(node_report, "sentence");
    if (!abort_reason || found->who || (found->kind && field_int(abort_reason, "rank") < 0))
        return;
    found->kind = field_text(abort_reason, "kind");
    found->exit_code = (int)field_int(abort_reason, "exit_code");
    found->host = field_text(node_report, "host");
    text_free(&found->text);
    text_printf(&found->text, "%s", field_text(abort_reason, "message"));
    for (size_t i = 0; i < evidence->count; i++)
        if (evidence->states[i].rank == field_int(abort_reason, "rank"))
            found->who = &evidence->states[i];
}

/* Whether the rank's failure shows nothing but a lost connection. */
static bool may_have_needed_store(const struct evidence *evidence, const struct rank_state *rank)
{
    static const char *const signs[] = {"DistStoreError", "DistNetworkError", "TCPStore",
                                        "Broken pipe", "Connection reset by peer"};
    const json_t *exception = rank_state_exception(rank);
    AUTO_FREE char *words =
        exception ? xformat("%s %s", field_text(exception, "type"), field_text(exception, "text"))
                  : xstrdup(last_lines(rank->output ? rank->output : "", 60));
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (strstr(words, signs[i]) && !starts_with(words, "BrokenPipeError"))
            return true;
    /* Without the hook and its output, an error of Python or of C++ cannot be told from these. */
    bool unexplained = !*words && (status_exit_code(rank->status) == 1 ||
                                   status_exit_code(rank->status) == EXIT_SIGNAL_BASE + SIGABRT);
    return (unexplained && rank->exit_code < 0) || rank_secondary_error(rank, evidence->fewest);
}

static bool blame_store(struct ruling *found, const struct evidence *evidence,
                        struct root_cause root_cause, const json_t *first_node)
{
    const struct rank_state *failed =
        root_cause.root_cause_kind == RANK_FAILED ? root_cause.who : first_to_die(evidence);
    if (!*field_text(first_node, "store") || !may_have_needed_store(evidence, failed))
        return false;
    *found = (struct ruling){
        .kind = "store", .exit_code = EXIT_SETUP, .host = field_text(first_node, "host")};
    text_printf(&found->text,
                "PyTorch's store on %s %s, and ranks that need it fail\nnext: find what "
                "killed it, such as pkill python or a lack of RAM",
                found->host, field_text(first_node, "store"));
    return true;
}

static void find_cause(struct ruling *found, const struct evidence *evidence,
                       const json_t *node_reports)
{
    int signal = (int)field_int(json_array_get(node_reports, 0), "signal");
    if (signal > 0) {
        *found = (struct ruling){.kind = "interrupted", .exit_code = EXIT_SIGNAL_BASE + signal};
        text_printf(&found->text, "stopped by %s", signal_name(signal).text);
        return;
    }
    for (size_t node = 0; node < json_array_size(node_reports); node++)
        adopt_sentence(found, evidence, json_array_get(node_reports, node));
    struct root_cause root_cause = {0};
    if (!found->kind && first_to_die(evidence))
        root_cause = root_cause_find(evidence->states, evidence->count);
    if (root_cause.who &&
        !blame_store(found, evidence, root_cause, json_array_get(node_reports, 0)))
        accuse(found, evidence, root_cause);
}

json_t *failure_report(const json_t *node_reports)
{
    AUTO_EVIDENCE struct evidence evidence = evidence_gather(node_reports);
    struct ruling found = {0};
    find_cause(&found, &evidence, node_reports);
    json_t *each = json_array();
    bool final = false;
    for (size_t node = 0, at = 0; node < json_array_size(node_reports); node++) {
        const json_t *node_report = json_array_get(node_reports, node);
        json_t *roles = json_array();
        while (json_array_size(roles) < json_array_size(json_object_get(node_report, "ranks")))
            json_array_append_new(
                roles, json_string(role_of(&evidence, &evidence.states[at++], found.who)));
        json_array_append_new(each, roles);
        final |= field_bool(node_report, "final");
        if (found.text.length < LONGEST_MESSAGE)
            text_printf(&found.text, "%s", field_text(node_report, "xids"));
    }
    if (found.kind)
        describe_others(&found.text, &evidence, found.who);
    AUTO_FREE char *message = text_take(&found.text);
    if (!found.kind)
        return json_pack("{si so}", "exit_code", 0, "each", each);
    const json_t *record = evidence_record(&evidence, found.who);
    return json_pack("{si so so so so so sO? so? sb}", "exit_code", found.exit_code, "each", each,
                     "kind", encode_text(found.kind), "message", encode_text(message), "rank",
                     encode_known(found.who ? found.who->rank : -1), "host",
                     encode_text(record ? field_text(record, "host") : found.host), "gpu",
                     json_object_get(record, "gpu"), "exception", json_deep_copy(found.exception),
                     "final", final);
}
