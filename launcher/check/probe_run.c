#include "launcher/check/probe_run.h"

#include "health/embedded.h"
#include "launcher/console/messages.h"
#include "launcher/process/helper.h"
#include "launcher/process/supervisor.h"

#define EXIT_SECONDS 10 /* seconds for ncclCommDestroy, and then for SIGKILL to work */

struct run {
    const struct probe_plan *plan;
    size_t count;
    struct helper *helpers;
    struct probe_progress *ranks;
    int first_failed;
    enum probe_stage stage; /* that all ranks have reached */
    double stage_began;
    double seconds[STAGE_COUNT];
    bool verify_timed_out;
    bool posted; /* this node's offers wait for the others' */
};

static int start(struct run *run, struct error *err)
{
    const struct probe_plan *plan = run->plan;
    AUTO_STRV struct strv env = probe_environment(plan);
    struct helper_spec spec = {
        .name = "probe", .python = plan->python, .source = torch_probe_py, .env = env.items};
    for (size_t i = 0; i < run->count; i++) {
        if (helper_start(&run->helpers[i], &spec, err) < 0)
            return -1;
        channel_send(run->helpers[i].channel.fd, probe_request(plan, i));
    }
    return 0;
}

static void collect(struct run *run)
{
    int reported = -1;
    for (size_t i = run->count; i-- > 0;) {
        struct probe_progress *rank = &run->ranks[i];
        for (json_t *message; (message = helper_next(&run->helpers[i])); json_decref(message))
            probe_note(rank, message);
        if (!run->helpers[i].child.running && !rank->ended)
            rank->ended = helper_describe_end(&run->helpers[i]);
        /* Prefer a crash to an error seen at the same time, which the crash may have caused. */
        if (probe_failed(rank) &&
            (reported < 0 || !rank->last_message || run->ranks[reported].last_message))
            reported = (int)i;
    }
    if (run->first_failed < 0)
        run->first_failed = reported;
}

static void relay_offers(struct run *run)
{
    struct probe_span *span = run->plan->span;
    json_auto_t *offers = json_array();
    for (size_t i = 0; i < run->count; i++)
        if (json_array_append(offers, run->ranks[i].offer) < 0)
            return;
    if (span && !run->posted)
        span->post(span, probe_digest(offers));
    json_auto_t *all = span ? span->take(span) : probe_digest(offers);
    run->posted = !all;
    for (size_t i = 0; all && i < run->count; i++) {
        channel_send(run->helpers[i].channel.fd, json_pack("{sO}", "offers", all));
        json_decref(run->ranks[i].offer);
        run->ranks[i].offer = NULL;
    }
}

static void time_stage(struct run *run)
{
    enum probe_stage least = STAGE_COUNT;
    for (size_t i = 0; i < run->count; i++)
        least = run->ranks[i].stage < least ? run->ranks[i].stage : least;
    run->seconds[run->stage] = loop_now() - run->stage_began;
    if (least != run->stage)
        run->stage_began = loop_now();
    run->stage = least;
}

static void supervise(struct run *run)
{
    double deadline = loop_now() + run->plan->timeout;
    for (double verify_end;; supervisor_wait(fmin(deadline, verify_end))) {
        collect(run);
        time_stage(run);
        bool limited = run->plan->verify_timeout > 0 && run->stage == STAGE_VERIFY;
        verify_end = limited ? run->stage_began + run->plan->verify_timeout : INFINITY;
        run->verify_timed_out = loop_now() >= verify_end;
        relay_offers(run);
        size_t answered = 0;
        size_t ended = 0;
        for (size_t i = 0; i < run->count; i++) {
            answered += run->ranks[i].last_message != NULL;
            ended += run->ranks[i].ended != NULL;
        }
        if (answered == run->count)
            deadline = fmin(deadline, loop_now() + EXIT_SECONDS);
        if (run->first_failed >= 0 || ended == run->count ||
            loop_now() >= fmin(deadline, verify_end) ||
            (run->plan->span && run->plan->span->is_cancelled(run->plan->span)) ||
            supervisor_stop_requests()->first)
            return;
    }
}

struct probe_result probe_run(const struct probe_plan *plan)
{
    struct error err;
    if (supervisor_check_stop(&err) < 0)
        return (struct probe_result){.status = PROBE_INTERRUPTED, .failure = xstrdup(err.text)};
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, &plan->gpus);
    say_progress("all-reduce on %s, for up to %s", which.data, show_duration(plan->timeout).text);
    size_t count = plan->gpus.count;
    AUTO_FREE struct helper *helpers = xcalloc(count, sizeof *helpers);
    AUTO_FREE struct probe_progress *ranks = xcalloc(count, sizeof *ranks);
    struct run run = {.plan = plan,
                      .count = count,
                      .helpers = helpers,
                      .ranks = ranks,
                      .first_failed = -1,
                      .stage_began = loop_now()};
    struct probe_result result = {.status = PROBE_ERROR};
    if (start(&run, &err) < 0) {
        result.failure = xstrdup(err.text);
    } else {
        supervise(&run);
        for (size_t i = 0; i < count; i++)
            ranks[i].output = xstrdup(text_get(&helpers[i].output));
        result = probe_conclude(plan, ranks, run.first_failed, run.verify_timed_out);
        for (size_t i = 0; i < count; i++)
            result.killed |= helper_was_killed(&helpers[i]);
        result.stage = run.stage;
        memcpy(result.seconds, run.seconds, sizeof result.seconds);
        AUTO_TEXT struct text times = {0};
        probe_describe_times(&times, &result);
        say_verbose("the probe's stages took: %s", times.data);
    }
    if (supervisor_stop_requests()->first)
        result.status = PROBE_INTERRUPTED;
    for (size_t i = 0; i < count; i++) {
        helper_close(&helpers[i]);
        probe_progress_free(&ranks[i]);
    }
    supervisor_kill_children(SCOPE_TASK, EXIT_SECONDS);
    return result;
}
