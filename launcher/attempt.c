#include "launcher/attempt.h"

#include "base/signals.h"
#include "launcher/children.h"
#include "launcher/console.h"
#include "launcher/error_file.h"
#include "launcher/file_timer.h"
#include "launcher/gpu_monitor.h"
#include "launcher/lifecycle.h"
#include "launcher/logs.h"
#include "launcher/network.h"
#include "launcher/outlet.h"
#include "launcher/post_mortem.h"
#include "launcher/store.h"
#include "launcher/supervisor.h"

#include <stdio.h>
#include <string.h>

struct attempt {
    struct job *job;
    struct plan plan;
    char *folder;
    struct port port;
    struct store store;
    struct ranks ranks;
    struct capture *capture;
    struct file_timer timer;
    struct watch_state watch;
    struct gpu_monitor monitor;
    struct lifecycle life;
    bool failed;
    bool failed_before_signal;
};

static int make_plan(struct attempt *attempt, struct job *job, struct error *err)
{
    const struct config *config = job->config;
    *attempt = (struct attempt){
        .job = job, .life = {.grace = config->shutdown_timeout, .linger = config->linger}};
    if (network_reserve_port(&attempt->port, job->port, job->python != NULL, err) < 0)
        return -1;
    job->port = attempt->port.number;
    attempt->plan = (struct plan){
        .config = config,
        .allocation = &job->allocation,
        .program = job->program,
        .job_id = job->id.text,
        .run_id = job->run_id,
        .membership = membership_alone(job->allocation.ranks, network_master_addr(config),
                                       attempt->port.number),
        .attempt = job->outcome.attempts,
        .scratch = job->scratch,
        .workaround = &job->workaround,
    };
    attempt->folder =
        logs_make_attempt_folder(job->run_folder, attempt->plan.attempt, job->allocation.ranks);
    attempt->plan.attempt_dir = attempt->folder;
    return 0;
}

static int start(struct attempt *attempt, struct error *err)
{
    const struct job *job = attempt->job;
    const struct membership *member = &attempt->plan.membership;
    AUTO_RANK_SPEC struct rank_spec first = plan_rank(&attempt->plan, 0);
    AUTO_FREE char *command = strv_command(&first.argv);
    say("starting %d rank%s at %s:%d: %.300s%s", member->local_ranks,
        plural((size_t)member->local_ranks), member->master_addr, member->master_port, command,
        strlen(command) > 300 ? "..." : "");
    outlet_flush(0.02); /* so that our lines come before the ranks' */
    if (job->python &&
        store_start(&attempt->store, job->python, job->env.items, &attempt->port, err) < 0)
        return -1;
    watch_open(&attempt->watch, &attempt->plan, &attempt->ranks, job->scratch);
    gpu_monitor_start(&attempt->monitor, &job->allocation, job->env.items);
    file_timer_open(&attempt->timer, job->config->env, job->scratch);
    attempt->plan.timer_file = attempt->timer.path;
    attempt->capture = capture_new(&attempt->plan);
    return ranks_start(&attempt->ranks, &attempt->plan, attempt->capture, err);
}

static struct observation observe(const struct attempt *attempt)
{
    const struct stop_requests *stop = supervisor_stop_requests();
    struct observation seen = {
        .now = loop_now(),
        .ranks = ranks_running(&attempt->ranks),
        .failed = attempt->failed,
        .signal = stop->latest,
        .ctrl_cs = stop->ctrl_cs,
        .anything = children_remain(),
    };
    if (!seen.ranks) {
        struct census census = children_census();
        seen.heirs = census.heirs;
        seen.strays = census.strays;
    }
    return seen;
}

static void describe_remaining(struct text *text, const struct ranks *ranks)
{
    enum { SHOWN = 8 };
    int count = 0;
    for (int i = 0; i < ranks->count; i++) {
        if (ranks->items[i].child.running && count++ < SHOWN) {
            text_item(text, ", ", "%s", "");
            rank_describe(text, &ranks->items[i]);
        }
    }
    if (count > SHOWN)
        text_printf(text, " and %d more ranks", count - SHOWN);
    children_describe_strays(text);
}

static void narrate(const struct attempt *attempt, unsigned actions)
{
    if (!(actions & (ACTION_SAY_LINGERING | ACTION_SAY_LINGER_OVER | ACTION_SAY_WAITING |
                     ACTION_SAY_KILLING)))
        return;
    const struct lifecycle *life = &attempt->life;
    AUTO_TEXT struct text who = {0};
    describe_remaining(&who, &attempt->ranks);
    struct label left = show_duration(life->deadline - loop_now());
    if (!who.length)
        return;
    if (actions & ACTION_SAY_LINGERING)
        say("the ranks are done; waiting up to %s (--linger) for %s", left.text, who.data);
    if (actions & ACTION_SAY_LINGER_OVER)
        say_warning("stopping what the ranks left running, after --linger %s: %s",
                    show_duration(life->linger).text, who.data);
    if (actions & ACTION_SAY_WAITING)
        say_always("waiting up to %s for %s to exit after %s; press Ctrl-C %s to kill now",
                   left.text, who.data, signal_name(life->signal).text,
                   life->ctrl_cs ? "again" : "twice");
    if (actions & ACTION_SAY_KILLING)
        say_always("killing %s", who.data);
}

static void act(struct attempt *attempt, unsigned actions)
{
    narrate(attempt, actions);
    if (actions & ACTION_STOP_RANKS) {
        watch_freeze(&attempt->watch);
        ranks_stop(&attempt->ranks, attempt->life.signal);
    }
    if (actions & ACTION_STOP_STRAYS)
        children_stop_strays(attempt->life.signal);
    if (actions & ACTION_KILL_GPU_HOLDERS)
        children_kill_gpu_holders();
    if (actions & ACTION_KILL)
        children_kill();
    if (actions & ACTION_ABANDON)
        children_abandon();
}

static void look_after_ranks(struct attempt *attempt)
{
    job_step(attempt->job, &attempt->watch);
    file_timer_step(&attempt->timer, &attempt->watch);
    /* With no rank left there is nobody to hear, and an undecided failure is still one. */
    attempt->failed = watch_step(&attempt->watch) ||
                      (!ranks_running(&attempt->ranks) && ranks_first_failed(&attempt->ranks));
    attempt->failed_before_signal |=
        attempt->watch.death_seen && !supervisor_stop_requests()->first;
    store_watch(&attempt->store);
    if (attempt->store.gone && port_has_caller(&attempt->port))
        watch_store_gone(&attempt->watch);
    gpu_monitor_step(&attempt->monitor, &attempt->watch);
    
}

static void supervise(struct attempt *attempt)
{
    for (;;) {
        if (attempt->life.phase == PHASE_RUNNING)
            look_after_ranks(attempt);
        struct observation seen = observe(attempt);
        act(attempt, lifecycle_step(&attempt->life, &seen));
        if (attempt->life.phase == PHASE_DONE)
            return;
        supervisor_wait(lifecycle_wake(&attempt->life, loop_now()));
    }
}

static bool is_hopeless(const struct attempt *attempt)
{
    for (int i = 0; i < attempt->ranks.count; i++)
        if (attempt->ranks.items[i].child.exec_errno)
            return true;
    const struct sentence *sentence = &attempt->watch.sentence;
    return children_any_abandoned() ||
           (sentence->who && sentence->who->in_kernel && attempt->job->config->limits.stuck > 0);
}

static void conclude(struct attempt *attempt)
{
    struct job *job = attempt->job;
    watch_freeze(&attempt->watch);
    watch_sync(&attempt->watch);
    capture_finish(attempt->capture);
    for (int i = 0; attempt->failed && i < attempt->ranks.count; i++)
        attempt->watch.witnesses[i].output = capture_tail(attempt->capture, i);
    error_file_read(&attempt->watch);
    gpu_monitor_step(&attempt->monitor, &attempt->watch);
    slips_review_ranks(&job->slips, &attempt->watch, attempt->life.ending == ENDING_SUCCESS);
    /* A signal that cuts the inquest short does not undo the failure before it. */
    bool interrupted = attempt->life.ending == ENDING_SIGNAL && !attempt->failed_before_signal;
    post_mortem(&job->outcome, &attempt->watch, &attempt->monitor.xids,
                interrupted ? supervisor_stop_requests()->first : 0);
    error_file_pass_up(&job->outcome, &attempt->plan);
    job->hopeless = is_hopeless(attempt);
}

static void release(struct attempt *attempt)
{
    gpu_monitor_close(&attempt->monitor);
    file_timer_close(&attempt->timer);
    capture_free(attempt->capture);
    watch_close(&attempt->watch);
    ranks_free(&attempt->ranks);
    store_close(&attempt->store);
    port_release(&attempt->port);
    free_at(&attempt->folder);
    children_reset();
}

int attempt_run(struct job *job, struct error *err)
{
    struct attempt attempt;
    int result = make_plan(&attempt, job, err) < 0 ? -1 : start(&attempt, err);
    if (result == 0) {
        job->outcome.attempts++;
        supervise(&attempt);
        conclude(&attempt);
    } else if (attempt.capture) {
        supervisor_sweep(5);
        capture_finish(attempt.capture);
    }
    release(&attempt);
    return result;
}

int attempt_print_plan(struct job *job, struct error *err)
{
    struct attempt attempt;
    int result = make_plan(&attempt, job, err);
    outlet_flush(1);
    for (int i = 0; result == 0 && i < job->allocation.ranks; i++) {
        AUTO_RANK_SPEC struct rank_spec spec = plan_rank(&attempt.plan, i);
        AUTO_TEXT struct text line = {0};
        for (size_t j = 0; j < spec.variables.count; j++) {
            const char *entry = spec.variables.items[j];
            const char *value = strchr(entry, '=') + 1;
            text_item(&line, " ", "%.*s", (int)(value - entry), entry);
            text_add_quoted(&line, value);
        }
        AUTO_FREE char *command = strv_command(&spec.argv);
        printf("%s %s\n", text_get(&line), command);
    }
    release(&attempt);
    return result;
}
