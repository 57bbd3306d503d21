#include "health/ranks/reports.h"

#include "base/cause.h"
#include "health/ranks/blame.h"
#include "health/ranks/places.h"
#include "health/ranks/timeouts.h"

#define AUTO_REPORTS __attribute__((cleanup(reports_free)))
#define LONGEST_MESSAGE 16384
#define LINES_PER_ROLE 4
#define SAME_ORDER "\nnext: make every rank call the same collectives in the same order"
#define SAME_CALLS                                                                                 \
    "\nnext: make every rank run the same collectives, and the same number of batches"

#define REPORT(member) FIELD(node_report, member)
/* clang-format off */
const struct field node_report_fields[] = {
    REPORT(ranks), REPORT(host), REPORT(abort_reason), REPORT(store_death), REPORT(xids),
    REPORT(link_errors), REPORT(final), REPORT(signal), REPORT(still), REPORT(limit),
    REPORT(question), REPORT(p2p_is_no_cause), REPORT(store_absent), REPORT(late_call),
    REPORT(last_error_place), REPORT(may_differ), {0}};
/* clang-format on */

/* All nodes' reports, decoded. */
struct reports {
    struct node_report *nodes; /* there is always a first */
    size_t node_count;
    struct rank_list ranks;
    struct evidence all;
};

static struct reports reports_read(const json_t *node_reports)
{
    struct reports reports = {0};
    struct rank *ranks = xcalloc(1, sizeof *ranks);
    size_t count = 0;
    do {
        const json_t *report = json_array_get(node_reports, reports.node_count);
        struct node_report *node = APPEND(reports.nodes, reports.node_count);
        fields_read(node, node_report_fields, report);
        for (size_t i = 0; i < json_array_size(node->ranks); i++)
            *APPEND(ranks, count) = rank_from_json(json_array_get(node->ranks, i));
    } while (reports.node_count < json_array_size(node_reports));
    reports.ranks = (struct rank_list){ranks, ranks + count};
    timeouts_review(reports.ranks);
    return reports;
}

static void reports_free(struct reports *reports)
{
    FOR_RANKS (rank, reports->ranks)
        rank_free(rank);
    free(reports->ranks.first);
    free(reports->nodes);
}

static struct rank *find_rank(const struct reports *reports, json_int_t number)
{
    if (number < 0) /* so that give_error_back takes linear time */
        return NULL;
    FOR_RANKS (rank, reports->ranks)
        if (rank->number == number)
            return rank;
    return NULL;
}

static int number_of(const struct rank *rank)
{
    return rank ? rank->number : -1;
}

/* Ranks that are late for init_process_group or new_group. Every rank must make these calls in the
 * same order, so the hook numbers them. Without the hook, the store may know. */

static json_t *group_of(const struct rank *rank)
{
    return json_object_get(rank->hook.forming, "group");
}

static bool is_member(const json_t *group, int rank)
{
    const json_t *runs = json_object_get(group, "ranks");
    for (size_t i = 0; i < json_array_size(runs); i++) {
        int first = 0, last = 0, step = 0;
        json_unpack(json_array_get(runs, i), "[iii]", &first, &last, &step);
        bool in_range = first >= 0 && rank >= first && rank <= last;
        if (in_range && step > 0 && (rank - first) % step == 0)
            return true;
    }
    return !json_is_array(runs);
}

static json_t *describe_late(const struct reports *reports, const struct numbers *waiting,
                             struct rank_list late, const char *name, int call)
{
    AUTO_NUMBERS struct numbers missing = {0};
    bool one_host = reports->node_count > 1;
    const struct rank *ahead = NULL;
    FOR_RANKS (rank, late) {
        numbers_add(&missing, rank->number);
        one_host &= same_text(rank->host, late.first->host);
        if (rank_forming_call(rank) > call)
            ahead = rank;
    }
    AUTO_TEXT struct text text = {0};
    text_add_list(&text, "rank", waiting);
    text_printf(&text, " %s waiting in %.40s for ", waiting->count == 1 ? "is" : "are", name);
    text_add_list(&text, "rank", &missing);
    if (one_host)
        text_printf(&text, " on %s", late.first->host);
    late.first->is_child = false; /* or the other ranks would seem not to have reported */
    struct evidence evidence = evidence_of(late, MOMENT_NOW);
    places_describe(&text, &evidence, NULL);
    if (ahead)
        text_printf(&text,
                    "\nnext: rank %d has created more groups than rank %d; call new_group on every "
                    "rank in the same order, also on those that are not in the group",
                    ahead->number, *waiting->items);
    return json_pack("{so si}", "report", encode_text(text.data), "call", call);
}

static json_t *report_late_ranks(const struct reports *reports)
{
    const struct evidence *all = &reports->all;
    int after = MAX(0, reports->nodes->late_call);
    json_t *group = NULL;
    int call = 1;
    FOR_RANKS (rank, *all) {
        int own = rank_forming_call(rank);
        struct group_arguments given = rank->hook.group;
        /* If the script numbers the ranks itself, we do not know which of ours its groups have. */
        if (own && (given.rank != rank->number || given.world_size != (int)all->count))
            return json_object();
        if (own > after && (!group || own < call)) {
            group = group_of(rank);
            call = own;
        }
    }
    AUTO_NUMBERS struct numbers absent = {0};
    fields_read(&absent, number_fields, reports->nodes->store_absent);
    bool store_knows = call == 1 && after == 0 && absent.count;
    if (!group && !store_knows)
        return json_object();

    AUTO_NUMBERS struct numbers waiting = {0};
    AUTO_FREE struct rank *copies = xcalloc(all->count, sizeof *copies);
    struct rank_list late = {copies, copies};
    FOR_RANKS (rank, *all) {
        bool waits = store_knows && !numbers_has(&absent, rank->number);
        bool is_late = store_knows;
        if (group && rank->hook.works) {
            waits = rank_forming_call(rank) == call;
            /* One that waits for the same group under a higher number will never meet the rest. */
            is_late = field_int(rank->hook.forming, "call") < call ||
                      (rank_forming_call(rank) && json_equal(group_of(rank), group));
        }
        if (!is_member(group, rank->number))
            continue;
        if (waits)
            numbers_add(&waiting, rank->number);
        else if (is_late)
            *late.end++ = *rank;
    }
    if (!waiting.count || late.first == late.end)
        return json_pack("{si}", "call", call);
    return describe_late(reports, &waiting, late,
                         text_or(field_text(group, "name"), "init_process_group"), call);
}

/* The report on a hang. */

static const char *const hang_summaries[] = {
    [HANG_UNKNOWN] = "[several-ranks] the other ranks are waiting for {who}",
    [HANG_AWAITED] = "[several-ranks] the other ranks are waiting for {who}",
    [HANG_DIFFERENT] = "{who} waits in another collective than the other ranks; "
                       "[!who] the ranks wait in different collectives",
    [HANG_SAME] = "[unfinished] all ranks launched the same collective, and it did not finish; "
                  "[!unfinished] all ranks launched the same collective; "
                  "[!unfinished] it did not finish, unless they are only computing",
    [HANG_ALONE] = "{who} waits in a collective, but the other ranks have finished",
    [HANG_AT_EXIT] = "{who} does not exit; [!who] the ranks do not exit"};

/* For a collective that all ranks launched, if the flight recorders show no mismatch. */
static const struct advice_rule same_collective_rules[] = {
    {"first-collective may-use-p2p", "",
     "it is their first, so GPU-to-GPU transfers may be broken (ACS, IOMMU); try "
     "NCCL_P2P_DISABLE=1"},
    {"all-recorded", "PyTorch's flight recorder shows no difference between the ranks' calls",
     "[on-gpus] run gpulaunch check; [several-nodes] check the network"},
    {"on-gpus !unfinished", "",
     "a GPU or one of its kernels may hang, so run gpulaunch check; if the job ends at a "
     "timeout, its report compares the ranks' calls"},
    {"", "",
     "check that all ranks pass the same shapes and dtypes; [on-gpus] if they do, run "
     "gpulaunch check; [!on-gpus several-nodes] if they do, check the network"}};

/* Adds the kind of hang, the ranks' places, and what the flight recorders show or else advice. That
 * is `fallback` unless all ranks launched the same collective. Returns the rank to name, or NULL.
 */
static const struct rank *describe_hang(struct text *text, const struct reports *reports,
                                        struct hang hang, const char *fallback)
{
    const struct evidence *all = &reports->all;
    bool all_recorded = true;
    FOR_RANKS (rank, *all)
        all_recorded &= json_object_size(json_object_get(rank->recorded, "collectives")) > 0;
    json_int_t launched = rank_queued(all->first);
    AUTO_STRV struct strv facts = {0};
    if (hang.who && reports->node_count > 1)
        env_set(&facts, "who", "%s on %s", hang.who->name, hang.who->host);
    else if (hang.who)
        env_set(&facts, "who", "%s", hang.who->name);
    fact_set_if(&facts, "all-recorded", all_recorded);
    fact_set_if(&facts, "unfinished", hang.unfinished);
    fact_set_if(&facts, "on-gpus", launched >= 0);
    fact_set_if(&facts, "first-collective", launched == 0 || launched == 1);
    fact_set_if(&facts, "several-ranks", all->count > 1);
    fact_set_if(&facts, "several-nodes", reports->node_count > 1);
    fact_set_if(&facts, "may-use-p2p",
                all->count > reports->node_count && !reports->nodes->p2p_is_no_cause);
    AUTO_FREE char *summary = advice_fill(hang_summaries[hang.kind], &facts);
    if (*summary)
        text_printf(text, "; %s", summary);
    if (places_add_uneven_steps(text, all, hang.kind == HANG_DIFFERENT))
        fallback = SAME_CALLS;
    places_describe(text, all, hang.who);
    AUTO_ADVICE struct advice advice = advice_choose(same_collective_rules, &facts);
    AUTO_TEXT struct text lines = {0};
    if (hang.kind == HANG_SAME && (hang.all_blocked || hang.unfinished))
        advice_add_lines(&lines, &advice);
    const struct rank *odd = places_add_advice(text, all, text_or(lines.data, fallback));
    return hang.who ? hang.who : odd;
}

static void add_link_errors(struct text *text, const struct reports *reports)
{
    FOR_ARRAY (node, reports->nodes, reports->node_count)
        if (text->length < LONGEST_MESSAGE)
            text_printf(text, "%s", node->link_errors);
}

json_t *hang_report(const json_t *node_reports)
{
    AUTO_REPORTS struct reports reports = reports_read(node_reports);
    reports.all = evidence_of(reports.ranks, MOMENT_NOW);
    int question = reports.nodes->question;
    if (question == ASK_LATE)
        return report_late_ranks(&reports);
    double still = 1e9;
    FOR_ARRAY (node, reports.nodes, reports.node_count)
        still = fmin(still, node->still);
    struct hang hang = hang_find(&reports.all);
    if (still < reports.nodes->limit || (question == ASK_DEADLOCK && !hang.deadlock))
        return json_pack("{sf}", "still", still);
    if (question == ASK_ERROR)
        return json_pack("{sf so}", "still", still, "rank",
                         encode_known(number_of(hang_find_failed(&reports.all))));
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "%s for %s",
                question == ASK_IDLE ? "every rank has been idle at one place"
                                     : "no rank has made progress",
                show_duration(still).text);
    if (question != ASK_HUNG) { /* else the failure report does this, with the flight recorders */
        describe_hang(&text, &reports, hang, "");
        add_link_errors(&text, &reports);
    }
    bool is_stuck = hang.deadlock || hang.unfinished || hang.kind == HANG_AT_EXIT;
    bool awaits_user = hang.who && hang.who->load.reads_keyboard;
    return json_pack("{sf so so sb}", "still", still, "report", encode_text(text.data), "rank",
                     encode_known(number_of(hang.who)), "deadlock",
                     is_stuck || awaits_user || question == ASK_IDLE);
}

/* The report on a failure. */

/* What is said about the cause, while it is being written. */
struct story {
    struct text text;
    enum cause_kind kind;
    const json_t *exception;
    size_t summary_at; /* where the words that summarise it begin; 0 if the first line serves */
};

static const char *advise_at_timeout(struct root_cause root)
{
    if (root.hang.kind == HANG_DIFFERENT)
        return SAME_ORDER;
    if (root.who->hook.works)
        return "\nnext: if that is expected to take so long, raise --nccl-timeout";
    return "\nnext: if that is expected to take so long, give init_process_group a longer timeout";
}

static void add_how_it_ended(struct text *text, const struct rank *rank)
{
    AUTO_FREE char *how = status_describe(rank->process.status);
    if (rank->status_unknown)
        text_printf(text, "ended without an error message, as it does when it is killed");
    else if (rank->process.running)
        text_printf(text, "could not be killed");
    else
        text_printf(text, "%s", how);
}

/* The code with which the rank ended, or would have if it had not been stopped. */
static int own_exit_code(const struct rank *rank)
{
    bool by_us = rank->stopped && (rank_signal(rank) || !rank->process.status);
    bool by_watchdog = rank->hook.exception && rank->aborted_by && rank_signal(rank);
    if (rank->process.running || by_us || by_watchdog)
        return MAX(rank->hook.exit_code, 1);
    return status_exit_code(rank->process.status);
}

static void add_error(struct story *story, const json_t *exception)
{
    struct text *text = &story->text;
    text_printf(text, "raised ");
    story->kind = CAUSE_EXCEPTION;
    story->exception = exception;
    story->summary_at = text->length;
    places_add_exception(text, exception, 4, 300);
    if (*field_text(exception, "where"))
        text_printf(text, "\n  (%.100s)", field_text(exception, "where"));
    if (field_int(exception, "spawned") >= 0)
        text_printf(text, "\n  (in process %lld of mp.spawn)", field_int(exception, "spawned"));
    stack_describe(text, json_object_get(exception, "frames"), 6);
    const json_t *origin = json_object_get(exception, "origin");
    if (!origin)
        return;
    text_printf(text, "\nthat error followed ");
    places_add_exception(text, origin, 2, 300);
    stack_describe(text, json_object_get(origin, "frames"), 3);
}

static bool all_raised_the_same(const struct evidence *all)
{
    static const char *const keys[] = {"type", "text", "frames"};
    FOR_RANKS (rank, *all) {
        if (!rank->hook.exception || rank_secondary_error(rank))
            return false;
        FOR_ARRAY (key, keys, COUNT_OF(keys))
            if (!json_equal(json_object_get(rank_exception(rank), *key),
                            json_object_get(rank_exception(all->first), *key)))
                return false;
    }
    return all->count > 1;
}

static void add_never_printed(struct text *text, const struct rank *rank)
{
    const char *call = stack_in_barrier(rank->hook.stack) ? "a barrier" : "destroy_process_group";
    text_printf(text, "\nit then waited in %s, in %s, so the error was never printed", call,
                rank->hook.propagating ? "a finally block or an __exit__"
                                       : "an except or finally block");
}

static void describe_failure(struct story *story, const struct rank *rank)
{
    struct text *text = &story->text;
    const struct rank_hook *hook = &rank->hook;
    if (!rank->exec_failure)
        text_printf(text, "it ");
    story->kind = CAUSE_EXIT;
    story->summary_at = text->length;
    if (hook->exception) {
        add_error(story, rank_exception(rank));
        if (hook->propagating)
            add_never_printed(text, rank);
        else if (rank->overdue)
            text_printf(text, "\nit did not exit within --shutdown-timeout%s%.100s",
                        hook->awaits ? ", since it waited for " : "", or_empty(hook->awaits));
        return;
    }
    if (rank->stopped) {
        text_printf(text, "was exiting with code %d", hook->exit_code);
        return;
    }
    if (rank_signal(rank))
        story->kind = CAUSE_SIGNAL;
    if (rank->exec_failure)
        text_printf(text, "%s", rank->exec_failure);
    else
        add_how_it_ended(text, rank);
    stack_describe(text, json_object_get(hook->crash, "stack"), 6);
    if (hook->usage_error && status_exit_code(rank->process.status) == EXIT_USAGE) {
        text_printf(text, "\nits arguments were rejected: %.300s", hook->usage_error);
    } else if (rank->output) {
        text_printf(text, "\nits last output:\n  ");
        places_add_lines(text, last_lines(rank->output, 5), 5, 200);
    }
}

/* Returns the rank at fault, or NULL. The last two kinds blame no rank for its own failure, though
 * the flight recorders may single one out. */
static const struct rank *tell(struct story *story, const struct reports *reports,
                               struct root_cause root)
{
    const struct evidence *all = &reports->all;
    const struct rank *who = root.who;
    const char *advice = who->advice;
    bool calls_differ = root.hang.kind == HANG_DIFFERENT;
    struct text *text = &story->text;
    text_printf(text, "%s on %s ", who->name, who->host);
    switch (root.kind) {
    case RANK_FAILED:
        if (all_raised_the_same(all)) {
            text_free(text);
            text_printf(text, "all %zu ranks ", all->count);
            add_error(story, rank_exception(who));
        } else {
            text_printf(text, "failed first: ");
            describe_failure(story, who);
        }
        break;
    case RANK_LEFT:
        text_printf(text, "%s while the others still needed it",
                    who->stopped ? "left the process group" : "exited with code 0");
        places_add_uneven_steps(text, all, false);
        advice = SAME_CALLS;
        story->kind = CAUSE_EXIT;
        break;
    case RANK_WENT_ON: {
        const json_t *frames = json_object_get(who->hook.exception, "frames");
        text_printf(text, "called a collective after the other ranks had finished");
        stack_describe(text, frames ? frames : who->hook.stack, 6);
        places_add_uneven_steps(text, all, false);
        advice = SAME_CALLS "; if they do, see whether the others caught an error";
        if (!root.hang.kind)
            story->kind = CAUSE_EXIT;
        break;
    }
    case RANK_AWAITED:
        if (who->hook.handling) {
            text_printf(text, "failed first: it ");
            add_error(story, who->hook.handling);
            add_never_printed(text, who);
            break;
        }
        text_printf(text, "%s\nrank %d: ",
                    calls_differ
                        ? "waited in another collective than the other ranks, until a timeout"
                        : "was stuck, and the other ranks timed out waiting for it",
                    who->number);
        places_add_place(text, who);
        places_add_uneven_steps(text, all, calls_differ);
        places_add_advice(text, all, who->sample.suspended ? "" : advise_at_timeout(root));
        return who;
    case RANK_TIMED_OUT:
        story->exception = rank_exception(who);
        text_printf(text, story->exception ? "timed out waiting for other ranks"
                                           : "was aborted by NCCL's watchdog at its timeout");
        if (calls_differ || who->aborted_by)
            advice = advise_at_timeout(root);
        return describe_hang(text, reports, root.hang, advice);
    case RANK_UNEXPLAINED:
        text_printf(text, "had the first error, which may not be its own fault: ");
        describe_failure(story, who);
        story->summary_at = 0;
        if (who->aborted_by && !who->output)
            advice = "\ncause: NCCL had reported an error, as it does for a lost connection\n"
                     "next: look above for NCCL's own message";
        return places_add_advice(text, all, advice);
    }
    text_printf(text, "%s", advice);
    return who;
}

#define STORE_SIGNS "DistStoreError|DistNetworkError|TCPStore|Broken pipe|Connection reset by peer"

/* Whether the rank's failure shows nothing but a lost connection. */
static bool may_have_needed_store(const struct rank *rank)
{
    const json_t *exception = rank_exception(rank);
    AUTO_FREE char *words =
        exception ? xformat("%s: %s", field_text(exception, "type"), field_text(exception, "text"))
                  : xstrdup(last_lines(or_empty(rank->output), 60));
    if (contains_any(words, STORE_SIGNS) && !starts_with(words, "BrokenPipeError"))
        return true;
    /* Without the hook and its output, an error of Python or of C++ looks the same as these. */
    int code = status_exit_code(rank->process.status);
    bool says_nothing = !*words && rank->hook.exit_code < 0;
    bool is_plain_error = code == 1 || code == EXIT_SIGNAL_BASE + SIGABRT;
    return (says_nothing && is_plain_error) || rank_secondary_error(rank);
}

/* Returns the rank at fault, or NULL. */
static const struct rank *find_cause(struct cause *cause, const struct reports *reports)
{
    const struct node_report *node = reports->nodes;
    if (node->signal > 0 && node->signal < NSIG) {
        cause_set(cause, CAUSE_INTERRUPTED, EXIT_SIGNAL_BASE + node->signal, "stopped by %s",
                  signal_name(node->signal).text);
        return NULL;
    }
    /* Of several nodes' reasons, the first that names a rank wins. */
    FOR_ARRAY (each, reports->nodes, reports->node_count) {
        bool is_better = cause->rank < 0 && field_int(each->abort_reason, "rank") >= 0;
        if (each->abort_reason && (!cause->kind || is_better)) {
            cause_from_json(cause, each->abort_reason);
            set_text(&cause->host, each->host);
        }
    }
    if (cause->by_hang_timeout) {
        AUTO_TEXT struct text message = {0};
        text_printf(&message, "%s", cause->message);
        const struct rank *named = describe_hang(&message, reports, hang_find(&reports->all), "");
        set_text(&cause->message, message.data);
        return named;
    }
    if (cause->kind)
        return find_rank(reports, cause->rank);
    const struct rank *failed = rank_first_failed(reports->ranks);
    struct root_cause root = root_cause_find(&reports->all);
    if (!failed || !root.who)
        return NULL;
    if (root.kind == RANK_FAILED)
        failed = root.who;
    if (*node->store_death && may_have_needed_store(failed)) {
        cause_set(cause, CAUSE_STORE, EXIT_SETUP,
                  "PyTorch's store on %s %s, and ranks that need it fail\nnext: find what killed "
                  "it, such as pkill python or a lack of RAM",
                  node->host, node->store_death);
        cause->host = xstrdup(node->host);
        return NULL;
    }
    struct story story = {.kind = CAUSE_HANG};
    const struct rank *at_fault = tell(&story, reports, root);
    /* Another rank gives the exit code if the root cause has no error of its own. */
    int exit_code = own_exit_code(root.kind == RANK_UNEXPLAINED ? root.who : failed);
    if (story.kind == CAUSE_HANG)
        exit_code = EXIT_TIMEOUT;
    else if (root.kind == RANK_AWAITED)
        exit_code = 1;
    cause_set(cause, story.kind, exit_code, "%s", story.text.data);
    cause->host = xstrdup(root.who->host);
    if (story.summary_at)
        cause->summary = copy_until(story.text.data + story.summary_at, "\n");
    text_free(&story.text);
    /* "path" is a variable of the script, for advice on a full disk. It may be a secret. */
    cause->exception = json_deep_copy(story.exception);
    json_object_del(cause->exception, "path");
    json_object_del(json_object_get(cause->exception, "origin"), "path");
    return at_fault;
}

/* The others are described in this order. */
enum role { ROLE_CAUSE, ROLE_VICTIM, ROLE_FAILED, ROLE_STOPPED, ROLE_FINISHED, ROLE_COUNT };

static enum role role_of(const struct rank *rank, const struct rank *at_fault)
{
    if (rank == at_fault)
        return ROLE_CAUSE;
    if (rank_secondary_error(rank))
        return ROLE_VICTIM;
    if (rank->stopped && !rank_raised(rank))
        return ROLE_STOPPED;
    if (rank->process.status || rank->hook.exception)
        return ROLE_FAILED;
    return ROLE_FINISHED;
}

static void describe_other(struct text *text, const struct rank *rank, enum role role,
                           bool has_cause)
{
    /* A secondary error's own text holds a source path and a port, which differ by rank. */
    static const char *const words[] = {[SECONDARY_CLOSED] = "lost the connection to a peer",
                                        [SECONDARY_TIMEOUT] = "timed out in a collective",
                                        [SECONDARY_MISMATCH] = "got a tensor of another size",
                                        [SECONDARY_RERAISED] = "raised its error again"};
    if (role == ROLE_STOPPED && rank->is_child) {
        text_printf(text, "stopped");
        return;
    }
    if (role == ROLE_STOPPED && rank_signal(rank)) {
        text_printf(text, "stopped by gpulaunch (%s)", signal_name(rank_signal(rank)).text);
        return;
    }
    if (role == ROLE_STOPPED)
        text_printf(text, "stopped by gpulaunch, ");
    else if (role == ROLE_FAILED)
        text_printf(text, "failed later, ");
    else if (role == ROLE_VICTIM && has_cause)
        text_printf(text, "failed because of it, ");
    enum secondary_error error = rank_secondary_error(rank);
    if (error == SECONDARY_TIMEOUT && !rank->hook.exception && rank_signal(rank)) {
        text_printf(text, "aborted at its timeout");
    } else if (error && (rank->hook.exception || rank->aborted_by)) {
        text_printf(text, "%s", words[error]);
    } else if (rank_raised(rank)) {
        text_printf(text, "raised ");
        places_add_exception(text, rank_exception(rank), 1, 100);
    } else {
        add_how_it_ended(text, rank);
    }
}

/* For each role, one line for each way in which its ranks ended. */
static void describe_others(struct text *text, const struct evidence *all,
                            const struct rank *at_fault)
{
    for (enum role role = ROLE_VICTIM; role < ROLE_COUNT; role++) {
        json_auto_t *ends = json_object();
        FOR_RANKS (rank, *all) {
            if (role_of(rank, at_fault) != role)
                continue;
            AUTO_TEXT struct text end = {0};
            describe_other(&end, rank, role, at_fault);
            groups_add(ends, end.data, all, rank);
        }
        groups_describe(text, "\n", ends, all, LINES_PER_ROLE, NULL);
    }
}

/* A rank may be stopped before it raises the error that its peers have raised again for it. */
static void give_error_back(const struct reports *reports)
{
    FOR_RANKS (from, reports->ranks) {
        struct rank *to = find_rank(reports, field_int(from->hook.exception, "rank"));
        bool was_cut_short = to && (to->process.running || to->stopped);
        if (!was_cut_short || to->hook.exception)
            continue;
        to->hook.exception = json_copy(from->hook.exception);
        json_object_del(to->hook.exception, "rank");
        to->hook.provisional = false;
        to->hook.failed_at = from->hook.failed_at;
        set_text(&to->advice, from->advice);
        return;
    }
}

/* A server, the network or a file system did not answer. */
#define OUTAGE_SIGNS                                                                               \
    "ConnectionError|ConnectionRefused|ConnectionReset|ConnectionAborted|ConnectError|"            \
    "Connection refused|Connection reset|Connection aborted|RemoteDisconnected|IncompleteRead|"    \
    "TimeoutError|ReadTimeout|ConnectTimeout|timed out|"                                           \
    "gaierror|name resolution|is unreachable|No route to host|"                                    \
    "Server Error|HTTP Error 5|Service Unavailable|ServiceUnavailable|Too Many Requests|"          \
    "SlowDown|Stale file handle|Input/output error|Transport endpoint"

static int64_t error_place(const struct cause *cause, const struct rank *at_fault)
{
    const json_t *exception = cause->exception;
    int signal = cause->exit_code - EXIT_SIGNAL_BASE;
    bool has_crashed = signal == SIGSEGV || signal == SIGILL || signal == SIGFPE;
    bool exited = cause->kind == CAUSE_EXIT || cause->kind == CAUSE_SIGNAL;
    bool is_scripts = cause->kind == CAUSE_EXCEPTION || (exited && (signal <= 0 || has_crashed));
    if (!at_fault || !is_scripts || at_fault->status_unknown || rank_secondary_error(at_fault))
        return 0;
    const char *output = or_empty(at_fault->output);
    if (known_error_is_outside(field_text(exception, "text")) ||
        known_error_is_outside(last_lines(output, 20)))
        return 0;
    const json_t *origin = json_object_get(exception, "origin");
    AUTO_FREE char *words =
        xformat("%s\n%s\n%s\n%s", field_text(exception, "type"), field_text(exception, "text"),
                field_text(origin, "type"), field_text(origin, "text"));
    if (contains_any(exception ? words : last_lines(output, 5), OUTAGE_SIGNS))
        return PLACE_OF_OUTAGE;
    /* An error's text is left out: it often holds a time, an address or a port. */
    json_auto_t *place = json_pack(
        "[s i O? O?]", field_text(exception, "type"), exception ? 0 : cause->exit_code,
        json_object_get(exception, "frames"), json_object_get(at_fault->hook.crash, "stack"));
    AUTO_FREE char *text = encode_line(place);
    return 1 + (int64_t)text_checksum(text);
}

json_t *failure_report(const json_t *node_reports)
{
    static const char *const role_names[ROLE_COUNT] = {"cause", "victim", "failed", "stopped",
                                                       "finished"};
    AUTO_REPORTS struct reports reports = reports_read(node_reports);
    give_error_back(&reports);
    reports.all = evidence_of(reports.ranks, MOMENT_OF_STOP);
    AUTO_CAUSE struct cause cause = {0};
    const struct rank *at_fault = find_cause(&cause, &reports);
    json_int_t place = error_place(&cause, at_fault);

    AUTO_TEXT struct text message = {0};
    text_printf(&message, "%s", or_empty(cause.message));
    json_t *each = json_array();
    bool final = false, may_differ = false, had_same_place = false;
    const struct rank *rank = reports.ranks.first;
    FOR_ARRAY (node, reports.nodes, reports.node_count) {
        json_t *roles = json_array();
        while (json_array_size(roles) < json_array_size(node->ranks))
            json_array_append_new(roles, json_string(role_names[role_of(rank++, at_fault)]));
        json_array_append_new(each, roles);
        final |= node->final;
        may_differ |= node->may_differ || !node->ranks; /* a lost node has no report */
        had_same_place |= node->last_error_place == place;
        if (message.length < LONGEST_MESSAGE)
            text_printf(&message, "%s", node->xids);
    }
    /* If no rank is at fault for such an end, each has only lost a peer. */
    bool has_lost_peer = !at_fault && cause.kind >= CAUSE_EXIT && cause.kind <= CAUSE_EXCEPTION;
    if (has_lost_peer || cause.kind == CAUSE_HANG || cause.kind == CAUSE_HEARTBEAT)
        add_link_errors(&message, &reports);
    bool says_all = cause.kind == CAUSE_EXCEPTION && all_raised_the_same(&reports.all);
    if (cause.kind && !says_all)
        describe_others(&message, &reports.all, at_fault);
    set_text(&cause.message, text_get(&message));
    cause.rank = number_of(at_fault);
    if (at_fault) {
        set_text(&cause.host, at_fault->host);
        cause.gpu = at_fault->gpu_index;
    }
    bool repeated = place > 0 && had_same_place && !may_differ;
    json_t *answer = cause_to_json(&cause);
    fields_add(answer, json_pack("{so sb sI sb}", "each", each, "final", final || repeated,
                                 "error_place", place, "repeated", repeated));
    return answer;
}
