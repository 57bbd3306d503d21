#include "launcher/probe_run.h"

#include "base/clock.h"
#include "health/scripts.h"
#include "launcher/console.h"
#include "launcher/helper.h"
#include "launcher/supervisor.h"

#define ORDERLY_END 10 /* seconds for ncclCommDestroy, and then for SIGKILL to work */

struct run {
    const struct probe_plan *plan;
    size_t count;
    struct helper *helpers;
    struct probe_progress *ranks;
    int first_failed;
    bool posted; /* this node's offers wait for the others' */
};

static int start(struct run *run, struct error *err)
{
    const struct probe_plan *plan = run->plan;
    /* It names the root of the job's own communicator, maybe on another node. */
    AUTO_STRV struct strv env = strv_copy(plan->env);
    env_unset(&env, "NCCL_COMM_ID");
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
        /* A crash outranks an error seen in the same instant, which may be its echo. */
        if (probe_failed(rank) &&
            (reported < 0 || !rank->last_word || run->ranks[reported].last_word))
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

static void supervise(struct run *run)
{
    double deadline = loop_now() + run->plan->timeout;
    for (;; supervisor_wait(deadline)) {
        collect(run);
        relay_offers(run);
        size_t answered = 0;
        size_t ended = 0;
        for (size_t i = 0; i < run->count; i++) {
            answered += run->ranks[i].last_word != NULL;
            ended += run->ranks[i].ended != NULL;
        }
        if (answered == run->count)
            deadline = earlier(deadline, loop_now() + ORDERLY_END);
        if (run->first_failed >= 0 || ended == run->count || loop_now() >= deadline ||
            (run->plan->span && run->plan->span->is_called_off(run->plan->span)) ||
            supervisor_stop_requests()->first)
            return;
    }
}

struct probe_verdict probe_run(const struct probe_plan *plan)
{
    struct error err;
    if (supervisor_check_stop(&err) < 0)
        return (struct probe_verdict){.status = PROBE_INTERRUPTED, .failure = xstrdup(err.text)};
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, &plan->gpus);
    say_progress("all-reduce on %s, for up to %s", which.data, show_duration(plan->timeout).text);
    size_t count = plan->gpus.count;
    AUTO_FREE struct helper *helpers = xcalloc(count, sizeof *helpers);
    AUTO_FREE struct probe_progress *ranks = xcalloc(count, sizeof *ranks);
    struct run run = {plan, count, helpers, ranks, -1, false};
    struct probe_verdict verdict = {.status = PROBE_ERROR};
    if (start(&run, &err) < 0) {
        verdict.failure = xstrdup(err.text);
    } else {
        supervise(&run);
        for (size_t i = 0; i < count; i++)
            ranks[i].output = xstrdup(text_get(&helpers[i].output));
        verdict = probe_judge(plan, ranks, run.first_failed);
    }
    if (supervisor_stop_requests()->first)
        verdict.status = PROBE_INTERRUPTED;
    for (size_t i = 0; i < count; i++) {
        helper_close(&helpers[i]);
        probe_progress_free(&ranks[i]);
    }
    supervisor_sweep(ORDERLY_END);
    return verdict;
}
