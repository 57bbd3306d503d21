#include "health/ranks/failure_report.h"

#include "base/signals.h"
#include "health/ranks/python_stack.h"
#include "health/ranks/root_cause.h"
#include "launcher/watch/node_report.h"

#include <string.h>
#include <sys/wait.h>

#define LONGEST_MESSAGE 16384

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

static const char *describe_failure(struct text *text, const struct evidence *evidence,
                                    const struct witness *guilty)
{
    const json_t *exception = witness_exception(guilty);
    const char *unrun = json_get_text(evidence_record(evidence, guilty), "exec_failure");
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
    AUTO_FREE char *how = how_it_ended(guilty);
    text_printf(text, "%s%s", *unrun ? "" : "it ", *unrun ? unrun : how);
    if (guilty->usage_error && status_exit_code(guilty->status) == EXIT_USAGE) {
        text_printf(text, "\nits arguments were refused: %.300s", guilty->usage_error);
    } else if (guilty->output && *guilty->output) {
        text_printf(text, "\nits last output:\n  ");
        add_first_lines(text, last_lines(guilty->output, 5), 5, 200);
    }
    return WIFSIGNALED(guilty->status) ? "signal" : "exit";
}

/* The one that failed first without being told to stop, or NULL. */
static const struct witness *first_to_die(const struct evidence *evidence)
{
    const struct witness *first = NULL;
    for (size_t i = 0; i < evidence->count; i++) {
        const struct witness *rank = &evidence->witnesses[i];
        if (rank->status && !rank->stopped && (!first || rank->ended_at < first->ended_at))
            first = rank;
    }
    return first;
}

struct ruling {
    const char *kind;
    int exit_code;
    const struct witness *who;
    const json_t *exception;
    const char *host;
    struct text text;
};

static void accuse(struct ruling *found, const struct evidence *evidence, struct blame blame)
{
    struct text *text = &found->text;
    /* For a guilty rank with no failure of its own, the advice and the exit code are its victim's.
     */
    const struct witness *speaker =
        blame.guilt == GUILT_FAILED ? blame.who : first_to_die(evidence);
    const json_t *record = evidence_record(evidence, blame.who);
    found->who = blame.who;
    found->kind = "exit";
    found->exit_code = own_exit_code(speaker);
    text_printf(text, "%s on %s ", json_get_text(record, "name"), json_get_text(record, "host"));
    if (blame.guilt == GUILT_FAILED) {
        found->kind = describe_failure(text, evidence, blame.who);
        found->exception = witness_exception(blame.who);
    } else if (blame.guilt == GUILT_LEFT) {
        text_printf(text,
                    "%s while the others still needed it\nnext: make every rank run the same "
                    "collectives, and the same number of batches",
                    blame.who->stopped ? "left the process group" : "exited with code 0");
    } else {
        found->kind = "hang";
        found->exit_code = EXIT_TIMEOUT;
        text_printf(text, "is the one that the others timed out waiting for%s",
                    blame.who->suspended ? "; it was stopped by a signal" : "");
        stack_describe(text, blame.who->stack, 6);
    }
    if (blame.guilt != GUILT_LEFT)
        text_printf(text, "%s", json_get_text(evidence_record(evidence, speaker), "advice"));
}

static const char *role_of(const struct evidence *evidence, const struct witness *rank,
                           const struct witness *guilty)
{
    if (rank == guilty)
        return "cause";
    if (blame_echo(rank, evidence->fewest))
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
static void describe_others(struct text *text, const struct evidence *evidence,
                            const struct witness *guilty)
{
    static const char *const order[] = {"victim", "failed", "stopped", "finished"};
    enum { LINES_PER_ROLE = 4 };
    AUTO_FREE int *numbers = xcalloc(evidence->count, sizeof *numbers);
    for (size_t role = 0; role < COUNT_OF(order); role++) {
        AUTO_STRV struct strv ends = {0};
        AUTO_STRV struct strv told = {0};
        for (const struct witness *rank = evidence->witnesses;
             rank < evidence->witnesses + evidence->count; rank++) {
            AUTO_FREE char *end = strcmp(role_of(evidence, rank, guilty), order[role]) == 0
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
                    numbers[count++] = evidence->witnesses[j].rank;
            text_printf(text, "\nrank%s ", plural(count));
            text_add_numbers(text, numbers, count);
            text_printf(text, ": %s", ends.items[i]);
        }
    }
}

/* Of several nodes' sentences, one that names a rank. */
static void adopt_sentence(struct ruling *found, const struct evidence *evidence,
                           const json_t *testimony)
{
    const json_t *sentence = json_object_get(testimony, "sentence");
    if (!sentence || found->who || (found->kind && json_get_int(sentence, "rank") < 0))
        return;
    found->kind = json_get_text(sentence, "kind");
    found->exit_code = (int)json_get_int(sentence, "exit_code");
    found->host = json_get_text(testimony, "host");
    text_free(&found->text);
    text_printf(&found->text, "%s", json_get_text(sentence, "message"));
    for (size_t i = 0; i < evidence->count; i++)
        if (evidence->witnesses[i].rank == json_get_int(sentence, "rank"))
            found->who = &evidence->witnesses[i];
}

/* Whether the rank's failure shows nothing but a lost connection. */
static bool may_have_needed_store(const struct evidence *evidence, const struct witness *rank)
{
    static const char *const signs[] = {"DistStoreError", "DistNetworkError", "TCPStore",
                                        "Broken pipe", "Connection reset by peer"};
    const json_t *exception = witness_exception(rank);
    AUTO_FREE char *words = exception ? xformat("%s %s", json_get_text(exception, "type"),
                                                json_get_text(exception, "text"))
                                      : xstrdup(last_lines(rank->output ? rank->output : "", 60));
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (strstr(words, signs[i]) && !starts_with(words, "BrokenPipeError"))
            return true;
    /* Without the hook and its output, an error of Python or of C++ cannot be told from these. */
    bool unexplained = !*words && (status_exit_code(rank->status) == 1 ||
                                   status_exit_code(rank->status) == EXIT_SIGNAL_BASE + SIGABRT);
    return (unexplained && rank->exit_code < 0) || blame_echo(rank, evidence->fewest);
}

static bool blame_store(struct ruling *found, const struct evidence *evidence, struct blame blame,
                        const json_t *first_node)
{
    const struct witness *failed = blame.guilt == GUILT_FAILED ? blame.who : first_to_die(evidence);
    if (!*json_get_text(first_node, "store") || !may_have_needed_store(evidence, failed))
        return false;
    *found = (struct ruling){
        .kind = "store", .exit_code = EXIT_UNFIT, .host = json_get_text(first_node, "host")};
    text_printf(&found->text,
                "PyTorch's store on %s %s, and ranks that need it fail\nnext: find what "
                "killed it, such as pkill python or a lack of RAM",
                found->host, json_get_text(first_node, "store"));
    return true;
}

static void find_cause(struct ruling *found, const struct evidence *evidence,
                       const json_t *testimonies)
{
    int signal = (int)json_get_int(json_array_get(testimonies, 0), "signal");
    if (signal > 0) {
        *found = (struct ruling){.kind = "interrupted", .exit_code = EXIT_SIGNAL_BASE + signal};
        text_printf(&found->text, "stopped by %s", signal_name(signal).text);
        return;
    }
    for (size_t node = 0; node < json_array_size(testimonies); node++)
        adopt_sentence(found, evidence, json_array_get(testimonies, node));
    struct blame blame = {0};
    if (!found->kind && first_to_die(evidence))
        blame = blame_find(evidence->witnesses, evidence->count);
    if (blame.who && !blame_store(found, evidence, blame, json_array_get(testimonies, 0)))
        accuse(found, evidence, blame);
}

json_t *post_mortem(const json_t *testimonies)
{
    AUTO_EVIDENCE struct evidence evidence = evidence_gather(testimonies);
    struct ruling found = {0};
    find_cause(&found, &evidence, testimonies);
    json_t *each = json_array();
    bool final = false;
    for (size_t node = 0, at = 0; node < json_array_size(testimonies); node++) {
        const json_t *testimony = json_array_get(testimonies, node);
        json_t *roles = json_array();
        while (json_array_size(roles) < json_array_size(json_object_get(testimony, "ranks")))
            json_array_append_new(
                roles, json_string(role_of(&evidence, &evidence.witnesses[at++], found.who)));
        json_array_append_new(each, roles);
        final |= json_get_bool(testimony, "final");
        if (found.text.length < LONGEST_MESSAGE)
            text_printf(&found.text, "%s", json_get_text(testimony, "xids"));
    }
    if (found.kind)
        describe_others(&found.text, &evidence, found.who);
    AUTO_FREE char *message = text_take(&found.text);
    if (!found.kind)
        return json_pack("{si so}", "exit_code", 0, "each", each);
    const json_t *record = evidence_record(&evidence, found.who);
    return json_pack("{si so so so so so sO? so? sb}", "exit_code", found.exit_code, "each", each,
                     "kind", json_text(found.kind), "message", json_text(message), "rank",
                     json_known(found.who ? found.who->rank : -1), "host",
                     json_text(record ? json_get_text(record, "host") : found.host), "gpu",
                     json_object_get(record, "gpu"), "exception", json_deep_copy(found.exception),
                     "final", final);
}
