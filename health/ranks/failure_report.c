#include "health/ranks/failure_report.h"

#include "base/cause.h"
#include "base/signals.h"
#include "base/spawn.h"
#include "health/ranks/hung_rank.h"
#include "health/ranks/python_stack.h"
#include "health/ranks/root_cause.h"

#define LONGEST_MESSAGE 16384
#define AUTO_ALL_RANKS __attribute__((cleanup(all_ranks_free)))

#define REPORT(member) FIELD(node_report, member)
const struct field node_report_fields[] = {
    REPORT(ranks), REPORT(host),   REPORT(abort_reason), REPORT(store_death), REPORT(xids),
    REPORT(final), REPORT(signal), REPORT(still),        REPORT(limit),       {0}};

struct all_ranks {
    struct node_report *nodes; /* there is always a first */
    size_t node_count;
    struct rank_state *states;
    size_t count;
    json_t *fewest; /* from rank_state_fewest_launched */
    const struct rank_state *at_fault;
};

/* It points into `node_reports`. */
static struct all_ranks all_ranks_read(const json_t *node_reports)
{
    struct all_ranks all = {.states = xcalloc(1, sizeof *all.states)};
    do {
        const json_t *report = json_array_get(node_reports, all.node_count);
        struct node_report *node = APPEND(all.nodes, all.node_count);
        fields_read(node, node_report_fields, report);
        for (size_t i = 0; i < json_array_size(node->ranks); i++)
            *APPEND(all.states, all.count) = rank_state_from_json(json_array_get(node->ranks, i));
    } while (all.node_count < json_array_size(node_reports));
    all.fewest = rank_state_fewest_launched(all.states, all.count);
    return all;
}

static void all_ranks_free(struct all_ranks *all)
{
    json_decref(all->fewest);
    free(all->states);
    free(all->nodes);
}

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

static enum cause_kind describe_failure(struct text *text, const struct rank_state *rank)
{
    const json_t *exception = rank_state_exception(rank);
    text_printf(text, "failed first: ");
    if (exception) {
        text_printf(text, "it raised ");
        add_exception(text, exception, 4, 300);
        stack_describe(text, json_object_get(exception, "frames"), 6);
        return CAUSE_EXCEPTION;
    }
    if (rank->stopped) {
        text_printf(text, "it was exiting with code %d", rank->exit_code);
        return CAUSE_EXIT;
    }
    AUTO_FREE char *how = how_it_ended(rank);
    text_printf(text, "%s%s", *rank->exec_failure ? "" : "it ",
                *rank->exec_failure ? rank->exec_failure : how);
    if (rank->usage_error && status_exit_code(rank->status) == EXIT_USAGE) {
        text_printf(text, "\nits arguments were rejected: %.300s", rank->usage_error);
    } else if (rank->output) {
        text_printf(text, "\nits last output:\n  ");
        add_first_lines(text, last_lines(rank->output, 5), 5, 200);
    }
    return WIFSIGNALED(rank->status) ? CAUSE_SIGNAL : CAUSE_EXIT;
}

/* `failed` gives the advice and the exit code. It is another rank if the root cause has no error of
 * its own. */
static void describe_root_cause(struct cause *cause, struct root_cause root,
                                const struct rank_state *failed)
{
    AUTO_TEXT struct text text = {0};
    enum cause_kind kind = CAUSE_EXIT;
    text_printf(&text, "%s on %s ", root.who->name, root.who->host);
    if (root.kind == RANK_FAILED) {
        kind = describe_failure(&text, root.who);
    } else if (root.kind == RANK_LEFT) {
        text_printf(&text,
                    "%s while the others still needed it\nnext: make every rank run the same "
                    "collectives, and the same number of batches",
                    root.who->stopped ? "left the process group" : "exited with code 0");
    } else {
        kind = CAUSE_HANG;
        text_printf(&text, "was stuck, and the other ranks timed out waiting for it%s",
                    root.who->suspended ? "; it was paused by a signal" : "");
        stack_describe(&text, root.who->stack, 6);
    }
    cause_set(cause, kind, kind == CAUSE_HANG ? EXIT_TIMEOUT : own_exit_code(failed), "%s%s",
              text.data, root.kind == RANK_LEFT ? "" : failed->advice);
    if (kind == CAUSE_EXCEPTION)
        cause->exception = json_deep_copy(rank_state_exception(root.who));
}

enum role { ROLE_CAUSE, ROLE_VICTIM, ROLE_FAILED, ROLE_STOPPED, ROLE_FINISHED };

static const struct {
    const char *name; /* in --report */
    const char *words;
} roles[] = {
    [ROLE_CAUSE] = {"cause", ""},
    [ROLE_VICTIM] = {"victim", "failed because of it, "},
    [ROLE_FAILED] = {"failed", "failed later, "},
    [ROLE_STOPPED] = {"stopped", "stopped by gpulaunch, "},
    [ROLE_FINISHED] = {"finished", ""},
};

static enum role role_of(const struct all_ranks *all, const struct rank_state *rank)
{
    if (rank == all->at_fault)
        return ROLE_CAUSE;
    if (rank_secondary_error(rank, all->fewest))
        return ROLE_VICTIM;
    if (rank->stopped && !rank_state_raised(rank))
        return ROLE_STOPPED;
    return rank->status || rank->exception ? ROLE_FAILED : ROLE_FINISHED;
}

static char *describe_other(const struct rank_state *rank, enum role role)
{
    if (role == ROLE_STOPPED && !rank->running && WIFSIGNALED(rank->status))
        return xformat("stopped by gpulaunch (%s)", signal_name(WTERMSIG(rank->status)).text);
    struct text text = {0};
    text_printf(&text, "%s", roles[role].words);
    if (role == ROLE_VICTIM && rank->exception) {
        /* Its own text holds a source path and a port, which differ by rank and do not help. */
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

/* One line for each way in which the ranks with this role ended. */
static void describe_others(struct text *text, const struct all_ranks *all, enum role role)
{
    enum { LINES_PER_ROLE = 4 };
    AUTO_FREE int *numbers = xcalloc(all->count, sizeof *numbers);
    AUTO_STRV struct strv ends = {0};
    AUTO_STRV struct strv printed = {0};
    for (size_t i = 0; i < all->count; i++) {
        AUTO_FREE char *end =
            role_of(all, &all->states[i]) == role ? describe_other(&all->states[i], role) : NULL;
        strv_add(&ends, end ? end : "");
    }
    for (size_t i = 0; i < ends.count && printed.count < LINES_PER_ROLE; i++) {
        if (!*ends.items[i] || strv_has(&printed, ends.items[i]))
            continue;
        strv_add(&printed, ends.items[i]);
        size_t count = 0;
        for (size_t j = i; j < ends.count; j++)
            if (strcmp(ends.items[i], ends.items[j]) == 0)
                numbers[count++] = all->states[j].rank;
        text_printf(text, "\nrank%s ", plural(count));
        text_add_numbers(text, numbers, count);
        text_printf(text, ": %s", ends.items[i]);
    }
}

/* Of several nodes' reasons, the first that names a rank wins. */
static void take_abort_reason(struct cause *cause, struct all_ranks *all,
                              const struct node_report *node)
{
    if (!node->abort_reason || all->at_fault ||
        (cause->kind && field_int(node->abort_reason, "rank") < 0))
        return;
    cause_from_json(cause, node->abort_reason);
    free(cause->host);
    cause->host = xstrdup(node->host);
    for (size_t i = 0; i < all->count; i++)
        if (all->states[i].rank == cause->rank)
            all->at_fault = &all->states[i];
}

/* Whether the rank's failure shows nothing but a lost connection. */
static bool may_have_needed_store(const struct all_ranks *all, const struct rank_state *rank)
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
    /* Without the hook and its output, an error of Python or of C++ looks the same as these. */
    bool unexplained = !*words && (status_exit_code(rank->status) == 1 ||
                                   status_exit_code(rank->status) == EXIT_SIGNAL_BASE + SIGABRT);
    return (unexplained && rank->exit_code < 0) || rank_secondary_error(rank, all->fewest);
}

static void find_cause(struct cause *cause, struct all_ranks *all)
{
    const struct node_report *first_node = &all->nodes[0];
    if (first_node->signal > 0 && first_node->signal < NSIG) {
        cause_set(cause, CAUSE_INTERRUPTED, EXIT_SIGNAL_BASE + first_node->signal, "stopped by %s",
                  signal_name(first_node->signal).text);
        return;
    }
    for (size_t node = 0; node < all->node_count; node++)
        take_abort_reason(cause, all, &all->nodes[node]);
    const struct rank_state *first = rank_state_first_failed(all->states, all->count);
    struct root_cause root =
        !cause->kind && first ? root_cause_find(all->states, all->count) : (struct root_cause){0};
    if (!root.who)
        return;
    const struct rank_state *failed = root.kind == RANK_FAILED ? root.who : first;
    if (*first_node->store_death && may_have_needed_store(all, failed)) {
        cause_set(cause, CAUSE_STORE, EXIT_SETUP,
                  "PyTorch's store on %s %s, and ranks that need it fail\nnext: find what killed "
                  "it, such as pkill python or a lack of RAM",
                  first_node->host, first_node->store_death);
        cause->host = xstrdup(first_node->host);
    } else {
        describe_root_cause(cause, root, failed);
        all->at_fault = root.who;
    }
}

json_t *failure_report(const json_t *node_reports)
{
    static const enum role order[] = {ROLE_VICTIM, ROLE_FAILED, ROLE_STOPPED, ROLE_FINISHED};
    AUTO_ALL_RANKS struct all_ranks all = all_ranks_read(node_reports);
    AUTO_CAUSE struct cause cause = {0};
    find_cause(&cause, &all);
    struct text message = {0};
    text_printf(&message, "%s", cause.kind ? cause.message : "");
    json_t *each = json_array();
    bool final = false;
    for (size_t node = 0, at = 0; node < all.node_count; node++) {
        json_t *own = json_array();
        while (json_array_size(own) < json_array_size(all.nodes[node].ranks))
            json_array_append_new(own, json_string(roles[role_of(&all, &all.states[at++])].name));
        json_array_append_new(each, own);
        final |= all.nodes[node].final;
        text_printf(&message, "%s", message.length < LONGEST_MESSAGE ? all.nodes[node].xids : "");
    }
    for (size_t i = 0; cause.kind && i < COUNT_OF(order); i++)
        describe_others(&message, &all, order[i]);
    free(cause.message);
    cause.message = text_take(&message);
    cause.rank = all.at_fault ? all.at_fault->rank : -1;
    if (all.at_fault) {
        free(cause.host);
        cause.host = xstrdup(all.at_fault->host);
        cause.gpu = all.at_fault->gpu;
    }
    json_t *answer = cause_to_json(&cause);
    fields_add(answer, json_pack("{so sb}", "each", each, "final", final));
    return answer;
}

json_t *hang_report(const json_t *node_reports)
{
    AUTO_ALL_RANKS struct all_ranks all = all_ranks_read(node_reports);
    double still = 1e9;
    for (size_t node = 0; node < all.node_count; node++)
        still = fmin(still, all.nodes[node].still);
    if (still < all.nodes[0].limit)
        return json_pack("{sf}", "still", still);
    const struct rank_state *who = hung_rank_find(all.states, all.count);
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "no rank has made progress for %s", show_duration(still).text);
    if (who && all.count > 1)
        text_printf(&text, "; the other ranks are waiting for %s%s%s", who->name,
                    all.node_count > 1 ? " on " : "", all.node_count > 1 ? who->host : "");
    hung_rank_describe_stacks(&text, all.states, all.count);
    if (!who && all.count && json_object_size(all.states[0].nccl))
        text_printf(&text, "\nif all wait in their first collective, GPU-to-GPU transfers may be "
                           "broken (ACS, IOMMU): try NCCL_P2P_DISABLE=1");
    return json_pack("{sf so so}", "still", still, "report", encode_text(text.data), "rank",
                     encode_known(who ? who->rank : -1));
}
