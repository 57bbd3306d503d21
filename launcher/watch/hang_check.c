#include "launcher/watch/hang_check.h"

#include "launcher/watch/node_report.h"

/* The thresholds, in seconds. */
#define SECONDS_FOR_NODES 10   /* without an answer by then, this node decides alone */
#define SECONDS_FOR_A_GROUP 10 /* to form, before we say who is late */
#define SECONDS_FOR_CLEAN_UP 2 /* of a rank with an exception, before we look at its peers */

static const struct field request_fields[] = {
    FIELD(hang_check, question), FIELD(hang_check, limit), {0}};

/* The last call in which a rank has waited for so long to form a group; 0 if there is none. */
static int call_waited_in(const struct hang_check *check, const struct rank_watch *watch,
                          double seconds)
{
    int call = check->absent_since > 0 && loop_now() >= check->absent_since + seconds;
    FOR_RANKS (rank, ranks_training(watch->ranks))
        if (loop_now() >= rank->hook.forming_since + seconds)
            call = MAX(call, rank_forming_call(rank));
    return call;
}

/* Returns whether there is one. */
static bool choose_question(struct hang_check *check, struct rank_watch *watch)
{
    if (!json_array_size(watch->store->absent))
        check->absent_since = 0;
    else if (check->absent_since == 0)
        check->absent_since = loop_now();
    check->limit = watch->heartbeat.limits.hang_warn;
    double patience = fmin(SECONDS_FOR_A_GROUP, check->limit);
    if (watch->suspected == LIVENESS_HUNG) {
        check->question = ASK_HUNG;
        check->limit = watch->heartbeat.limits.hang;
    } else if (watch->suspected == LIVENESS_OVERDUE) {
        check->question = ASK_DEADLOCK;
        check->limit = SECONDS_IDLE;
    } else if (watch->suspected) {
        check->question = watch->suspected == LIVENESS_IDLE ? ASK_IDLE : ASK_STALLED;
    } else if (patience > 0 && call_waited_in(check, watch, patience) > check->late_call) {
        check->question = ASK_LATE;
    } else {
        check->question = ASK_ERROR;
        check->limit = SECONDS_FOR_CLEAN_UP;
        if (!watch_has_hidden_error(watch))
            return false;
        /* We ask again and again, since a peer may save or evaluate before it comes to wait. */
        double still = loop_now() - watch_progress(watch).moved_at;
        return still >= SECONDS_FOR_CLEAN_UP &&
               loop_now() >= check->error_asked_at + fmin(still / 4, SECONDS_FOR_A_GROUP);
    }
    return true;
}

static bool nodes_are_silent(const struct hang_check *check)
{
    return loop_now() > check->began + SECONDS_FOR_NODES;
}

static json_t *make_report(const struct hang_check *check, struct rank_watch *watch)
{
    watch_refresh(watch);
    struct last_progress last = watch_progress(watch);
    double since = check->question == ASK_IDLE ? last.active_at : last.moved_at;
    return node_report_make(watch, ranks_training(watch->ranks),
                            (struct node_report){.still = loop_now() - since,
                                                 .limit = check->limit,
                                                 .question = check->question,
                                                 .late_call = check->late_call},
                            cluster_clock_shift());
}

/* Returns as hang_check_step does. */
static char *take_answer(struct hang_check *check, struct rank_watch *watch, const json_t *answer)
{
    struct heartbeat *heartbeat = &watch->heartbeat;
    const char *report = field_text(answer, "report");
    int rank = (int)field_int(answer, "rank");
    if (check->question == ASK_LATE) {
        int call = (int)field_int(answer, "call");
        if (call <= 0)
            call = call_waited_in(check, watch, 0);
        check->late_call = MAX(check->late_call, call);
        if (*report) /* no warning: a healthy rank may load its data first */
            say("%s", report);
        return NULL;
    }
    if (check->question == ASK_ERROR) {
        watch_fail_rank(watch, rank);
        check->error_asked_at = loop_now();
        return NULL;
    }
    bool was_due = watch->suspected == LIVENESS_STALLED || watch->suspected == LIVENESS_IDLE;
    watch->suspected = LIVENESS_NOTHING;
    heartbeat->asked_at = check->began;
    if (!*report) {
        heartbeat->moved_elsewhere = loop_now() - field_number(answer, "still");
        if (was_due)
            heartbeat->warned_stalled = false;
        return NULL;
    }
    if (check->question == ASK_HUNG) {
        watch_abort(watch, CAUSE_HANG, rank, "--hang-timeout ended the job: %s", report);
        watch->abort_reason.by_hang_timeout = true;
        return NULL;
    }
    bool is_idle = check->question == ASK_IDLE;
    const char *doubt =
        field_bool(answer, "deadlock") ? "" : ": it may only be saving a checkpoint";
    say_warning("%s\nthe job was not stopped%s%s", report, doubt,
                heartbeat->limits.hang > 0 || is_idle ? "" : "; --hang-timeout would end it");
    heartbeat->warned_stalled = is_idle || watch_progress(watch).is_armed;
    heartbeat->warned_early = check->question == ASK_DEADLOCK;
    return xstrdup(report);
}

char *hang_check_step(struct hang_check *check, struct rank_watch *watch)
{
    if (check->phase < HANG_CHECK_GATHERING) {
        struct label key = cluster_key("hang-request", check->number);
        bool wanted = choose_question(check, watch);
        if (wanted && check->phase == HANG_CHECK_IDLE) {
            cluster_post(key.text, fields_write(check, request_fields), 1);
            check->phase = HANG_CHECK_ASKED;
            check->began = loop_now();
        }
        json_auto_t *request = cluster_take(key.text);
        if (request)
            fields_read(check, request_fields, request);
        else if (!wanted || !nodes_are_silent(check))
            return NULL;
        check->phase = HANG_CHECK_GATHERING;
        check->began = loop_now();
        watch_ask_stacks(watch);
    }
    if (!watch_has_stacks(watch))
        return NULL;

    struct label key = cluster_key("hang", check->number);
    if (check->phase == HANG_CHECK_GATHERING)
        cluster_post(key.text, make_report(check, watch), 0);
    check->phase = HANG_CHECK_REPORTED;
    json_auto_t *answer = cluster_take(key.text);
    if (!answer && nodes_are_silent(check)) {
        json_auto_t *alone = json_pack("[o]", make_report(check, watch));
        answer = hang_report(alone);
    }
    if (!answer)
        return NULL;
    check->number++;
    check->phase = HANG_CHECK_IDLE;
    return take_answer(check, watch, answer);
}
