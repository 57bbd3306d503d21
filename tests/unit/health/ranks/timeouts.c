#include "health/ranks/timeouts.h"
#include "health/ranks/reports.h"
#include "tests/unit/unit.h"

#define TIMEOUT 600
#define WRONG_DATA "{\"exception\": {\"type\": \"OutOfMemoryError\", \"text\": \"wrong data\"}}"

enum doing { WAITS, SLEEPS, COMPUTES };

static struct rank ranks[2];

static void say(int rank, int now, json_t *message)
{
    json_object_set_new(message, "time", json_real(1e-9));
    rank_note(&ranks[rank], message, 100 + rank, now);
    timeouts_follow(&ranks[rank], message, now);
    json_decref(message);
}

/* `error` is NULL for a torch that does not tell. */
static void beats(int rank, int from, int until, int launched, enum doing doing, const char *error)
{
    for (int now = from; now <= until; now++) {
        ranks[rank].load.busy = ranks[rank].load.computes = doing != SLEEPS;
        ranks[rank].load.sleeps = doing == SLEEPS;
        ranks[rank].load.idle = doing == SLEEPS ? now - from : 0;
        say(rank, now,
            json_pack("{s{si s{si}} s[{}] sb s{si ss?}}", "beat", "collectives", launched, "nccl",
                      "0", launched, "stack", "runs_python", doing == COMPUTES, "watchdog",
                      "timeout", TIMEOUT, "error", error));
    }
}

static void start(void)
{
    for (int i = 0; i < 2; i++) {
        rank_init(&ranks[i], i);
        say(i, 1, json_pack("{s{si}}", "group", "world_size", 2));
    }
}

/* Rank 0 ends with this status, and we stop rank 1. */
static json_t *report_on(int now, int status)
{
    json_t *states = json_array();
    for (int i = 0; i < 2; i++) {
        ranks[i].process.running = false;
        ranks[i].stopped = i == 1;
        ranks[i].process.status = i ? SIGTERM : status;
        ranks[i].process.ended_at = now + i;
        ranks[i].hook.failed_at = ranks[i].hook.exception ? now : 0;
        json_array_append_new(states, rank_to_json(ranks[i], 0, 0));
        rank_free(&ranks[i]);
    }
    json_auto_t *nodes = json_pack("[{so}]", "ranks", states);
    return failure_report(nodes);
}

static void assert_cause(int now, int status, const char *kind, int rank)
{
    json_auto_t *report = report_on(now, status);
    ck_assert_str_eq(field_text(report, "kind"), kind);
    ck_assert_int_eq(field_int(report, "rank"), rank);
}

static const struct {
    const char *before, *after;
} torches[] = {{"SUCCESS", "TIMEOUT"}, {NULL, NULL}};

TABLE_TEST(an_error_from_wrong_data_is_a_result_of_the_timeout, torches)
{
    start();
    beats(0, 1, TIMEOUT, 8, WAITS, torches[_i].before);
    beats(1, 1, TIMEOUT + 2, 7, SLEEPS, torches[_i].before);
    beats(0, TIMEOUT + 1, TIMEOUT + 2, 9, COMPUTES, torches[_i].after);
    say(0, TIMEOUT + 2, json_loads(WRONG_DATA, 0, NULL));
    assert_cause(TIMEOUT + 2, 1 << 8, "hang", 1);
}

TEST(an_abort_at_the_timeout_names_no_rank_though_the_hook_had_no_time_to_tell)
{
    start();
    beats(0, 1, TIMEOUT, 8, WAITS, "SUCCESS");
    beats(1, 1, TIMEOUT, 8, WAITS, "SUCCESS");
    assert_cause(TIMEOUT + 1, SIGABRT, "hang", -1);
}

TEST(the_rank_that_came_too_late_is_named_though_it_then_timed_out_itself)
{
    start();
    beats(0, 1, TIMEOUT, 8, WAITS, "SUCCESS");
    beats(0, TIMEOUT + 1, TIMEOUT + 20, 8, WAITS, "TIMEOUT");
    beats(1, 1, TIMEOUT + 20, 7, COMPUTES, "SUCCESS");
    beats(0, TIMEOUT + 21, TIMEOUT + 60, 50, COMPUTES, "TIMEOUT");
    beats(1, TIMEOUT + 21, TIMEOUT + 50, 51, WAITS, "SUCCESS");
    beats(1, TIMEOUT + 51, TIMEOUT + 60, 51, WAITS, "TIMEOUT");
    ranks[1].recorded = json_pack("{sb}", "pending", true);
    assert_cause(TIMEOUT + 60, SIGABRT, "hang", 1);
}

static void start_with_rank_1_asleep_past_the_timeout(void)
{
    start();
    beats(0, 1, TIMEOUT, 8, WAITS, "SUCCESS");
    beats(0, TIMEOUT + 1, TIMEOUT + 30, 8, WAITS, "TIMEOUT");
    beats(1, 1, TIMEOUT + 20, 7, SLEEPS, "SUCCESS");
}

TEST(a_late_launch_in_the_same_turn_of_the_loop_as_the_last_look_is_still_late)
{
    start_with_rank_1_asleep_past_the_timeout();
    beats(1, TIMEOUT + 20, TIMEOUT + 30, 8, WAITS, "SUCCESS");
    ranks[1].recorded = json_pack("{sb}", "pending", true);
    assert_cause(TIMEOUT + 30, SIGABRT, "hang", 1);
}

TEST(a_rank_that_wakes_before_the_hook_tells_of_its_late_launch_is_named)
{
    start_with_rank_1_asleep_past_the_timeout();
    ranks[1].load = (struct idleness){.busy = true, .computes = true};
    timeouts_follow(&ranks[1], NULL, TIMEOUT + 21); /* a sample between two heartbeats */
    beats(1, TIMEOUT + 22, TIMEOUT + 30, 8, WAITS, "SUCCESS");
    assert_cause(TIMEOUT + 30, SIGABRT, "hang", 1);
}

TEST(a_rank_that_wakes_and_makes_a_native_call_before_its_late_launch_is_named)
{
    start_with_rank_1_asleep_past_the_timeout();
    beats(1, TIMEOUT + 21, TIMEOUT + 21, 7, WAITS, "SUCCESS");
    beats(1, TIMEOUT + 22, TIMEOUT + 30, 8, WAITS, "SUCCESS");
    assert_cause(TIMEOUT + 30, SIGABRT, "hang", 1);
}

TEST(a_host_that_ran_ahead_has_timed_out_if_its_peer_was_behind_for_so_long)
{
    start();
    beats(0, 100, TIMEOUT, 90, WAITS, NULL);
    beats(1, 1, TIMEOUT, 7, SLEEPS, NULL);
    assert_cause(TIMEOUT + 1, SIGABRT, "hang", 1);
}

TABLE_TEST(an_abort_before_the_timeout_is_the_ranks_own, torches)
{
    start();
    beats(0, 1, 100, 8, WAITS, torches[_i].before);
    beats(1, 1, 100, 7, SLEEPS, torches[_i].before);
    assert_cause(100, SIGABRT, "signal", 0);
}

TEST(a_long_native_call_is_no_timeout_if_torch_says_so)
{
    start();
    for (int now = 1; now < TIMEOUT + 2; now++) {
        beats(0, now, now, 8, WAITS, "SUCCESS");
        ck_assert(!ranks[0].aborted_by);
    }
    say(0, TIMEOUT + 2, json_loads(WRONG_DATA, 0, NULL));
    assert_cause(TIMEOUT + 2, 1 << 8, "exception", 0);
}

TABLE_TEST(a_wait_late_in_a_long_evaluation_is_no_timeout, torches)
{
    start();
    beats(0, 1, TIMEOUT - 5, 8, COMPUTES, torches[_i].before);
    beats(0, TIMEOUT - 4, TIMEOUT, 8, WAITS, torches[_i].before);
    ck_assert(!ranks[0].aborted_by);
    say(0, TIMEOUT, json_loads(WRONG_DATA, 0, NULL));
    assert_cause(TIMEOUT, 1 << 8, "exception", 0);
}

TEST(a_job_that_survives_a_timeout_is_judged_as_any_other)
{
    start();
    beats(0, 1, 1, 8, WAITS, "TIMEOUT");
    ck_assert(ranks[0].aborted_by == SECONDARY_TIMEOUT);
    beats(0, 2, 200, 9, COMPUTES, "TIMEOUT");
    say(0, 200, json_loads(WRONG_DATA, 0, NULL));
    assert_cause(200, 1 << 8, "exception", 0);
}

TEST(a_rank_that_sends_no_heartbeats_is_remembered_from_its_samples)
{
    start();
    beats(1, 1, 1, 7, SLEEPS, "SUCCESS");
    ranks[1].sample.silent = true;
    timeouts_follow(&ranks[1], NULL, TIMEOUT + 20);
    beats(0, 1, TIMEOUT, 8, WAITS, "SUCCESS");
    beats(0, TIMEOUT + 1, TIMEOUT + 30, 8, WAITS, "TIMEOUT");
    beats(1, TIMEOUT + 21, TIMEOUT + 30, 8, WAITS, "SUCCESS");
    assert_cause(TIMEOUT + 30, SIGABRT, "hang", 1);
}

TEST(shapes_are_suspected_only_if_the_flight_recorders_do_not_show_the_same_calls)
{
    for (int is_recorded = 0; is_recorded < 2; is_recorded++) {
        start();
        for (int i = 0; i < 2; i++) {
            beats(i, 1, TIMEOUT, 8, WAITS, "SUCCESS");
            if (is_recorded)
                ranks[i].recorded = json_pack("{s{s{ss}} sb}", "collectives", "8", "kind",
                                              "all_reduce", "pending", true);
        }
        json_auto_t *report = report_on(TIMEOUT + 1, SIGABRT);
        const char *message = field_text(report, "message");
        ck_assert_ptr_nonnull(strstr(message, "run gpulaunch check"));
        ck_assert_int_eq(strstr(message, "shapes") == NULL, is_recorded);
    }
}

TEST(shapes_are_not_suspected_while_no_collective_is_known_to_be_unfinished)
{
    start();
    json_t *states = json_array();
    for (int i = 0; i < 2; i++) {
        beats(i, 1, 300, 8, WAITS, "SUCCESS");
        json_array_append_new(states, rank_to_json(ranks[i], 0, 0));
        rank_free(&ranks[i]);
    }
    json_auto_t *nodes = json_pack("[{so si}]", "ranks", states, "question", ASK_STALLED);
    json_auto_t *answer = hang_report(nodes);
    ck_assert_ptr_nonnull(strstr(field_text(answer, "report"), "run gpulaunch check"));
    ck_assert_ptr_null(strstr(field_text(answer, "report"), "shapes"));
}

TEST(the_summary_of_a_failure_leaves_out_who_and_where)
{
    start();
    say(0, 2, json_loads(WRONG_DATA, 0, NULL));
    json_auto_t *raised = report_on(2, 1 << 8);
    ck_assert_str_eq(field_text(raised, "summary"), "OutOfMemoryError: wrong data");
    start();
    json_auto_t *exited = report_on(2, 3 << 8);
    ck_assert_str_eq(field_text(exited, "summary"), "exited with code 3");
}

TEST(the_rank_that_the_others_waited_for_has_its_place_and_its_step_count)
{
    start();
    beats(1, 1, 1, 7, SLEEPS, "SUCCESS");
    ranks[1].hook.work.steps = 25;
    beats(0, 1, TIMEOUT, 8, WAITS, "SUCCESS");
    beats(0, TIMEOUT + 1, TIMEOUT + 2, 8, WAITS, "TIMEOUT");
    json_auto_t *report = report_on(TIMEOUT + 2, SIGABRT);
    const char *message = field_text(report, "message");
    ck_assert_msg(
        strstr(message, "\nrank 1: has not launched the others' collective, after 25 steps"), "%s",
        message);
}
