#include "launcher/watch/rank_watch.h"

#include "base/clock.h"
#include "health/ranks/hung_rank.h"
#include "health/ranks/root_cause.h"

#define SECONDS_FOR_STACKS 2

void watch_open(struct rank_watch *watch, struct plan *plan, struct ranks *ranks,
                const struct tmpdir *tmpdir)
{
    size_t count = (size_t)plan->membership.local_ranks;
    *watch = (struct rank_watch){
        .plan = plan,
        .ranks = ranks,
        .count = count,
        .states = xcalloc(count, sizeof *watch->states),
        .tmpdir = tmpdir,
        .touches = xcalloc(count, sizeof *watch->touches),
        .heartbeat.limits = plan->config->limits,
        .oom = oom_read(),
        .began = loop_now(),
        .next_look = loop_now() + heartbeat_interval(&plan->config->limits),
    };
    for (size_t i = 0; i < count; i++) {
        rank_state_init(&watch->states[i], plan->membership.first_rank + (int)i);
        watch->states[i].in_kernel_since = watch->states[i].suspended_since = loop_now();
    }
    hook_open(&watch->hook, plan->hook_folder != NULL, watch->states, count);
    plan->hook_folder = watch->hook.watch ? plan->hook_folder : NULL;
    plan->hook_address = watch->hook.address.text;
}

/* The exception did not end the rank: it finished well, or it is a wrapper that went on. */
static bool was_tolerated(const struct rank_state *state, pid_t rank)
{
    if (!state->running && state->status == 0)
        return true;
    if (state->reporter == rank || state->hung_up_at == 0)
        return false;
    return state->running ? clock_now() > state->hung_up_at + 1
                          : status_exit_code(state->status) != 1;
}

void watch_sync(struct rank_watch *watch)
{
    for (int i = 0; i < watch->ranks->count; i++) {
        const struct rank *rank = &watch->ranks->items[i];
        struct rank_state *state = &watch->states[i];
        state->running = rank->child.running;
        state->stopped = rank->stopped;
        state->status = rank->child.status;
        state->ended_at = rank->child.ended_at;
        if (state->exception && !state->stopped && was_tolerated(state, rank->child.pid))
            rank_state_forget_end(state);
    }
}

bool watch_any_failed(struct rank_watch *watch)
{
    watch_sync(watch);
    return rank_state_first_failed(watch->states, watch->count) != NULL;
}

void watch_abort(struct rank_watch *watch, enum cause_kind kind, int rank, const char *format, ...)
{
    FORMAT_ARGUMENTS(message, format);
    if (watch->abort_reason.kind)
        return;
    int exit_code = kind == CAUSE_STORE || kind == CAUSE_CHECK ? EXIT_SETUP : EXIT_TIMEOUT;
    cause_set(&watch->abort_reason, kind, exit_code, "%s", message);
    watch->abort_reason.rank = rank;
}

static void look_at_file(struct rank_watch *watch, size_t i)
{
    unsigned touches = tmpdir_touches(watch->tmpdir, i);
    if (touches != watch->touches[i] || (touches && tmpdir_is_stalled(watch->tmpdir)))
        rank_state_touch(&watch->states[i], loop_now());
    watch->touches[i] = touches;
}

static pid_t reporting_pid(const struct rank_watch *watch, const struct rank_state *state)
{
    return state->beating ? state->reporter : watch->ranks->items[state - watch->states].child.pid;
}

static void look_at_process(const struct rank_watch *watch, struct rank_state *state)
{
    struct proc proc = {0};
    proc_read(reporting_pid(watch, state), &proc);
    state->suspended = proc.state == 'T';
    state->traced = proc.state == 't';
    state->in_kernel = proc.state == 'D';
}

static char *describe_silence(const struct rank_watch *watch, const struct liveness_change *verdict)
{
    struct proc proc = {0};
    proc_read(reporting_pid(watch, verdict->who), &proc);
    const char *why = "it may be holding the GIL in native code, or be frozen";
    if (proc.state == 'T')
        why = "it was stopped by a signal, and kill -CONT continues it";
    else if (proc.state == 'D')
        why = "it is stuck in the kernel, waiting for a device or a file system";
    else if (!verdict->who->beating)
        why = "it has stopped touching its heartbeat file";
    struct text text = {0};
    rank_describe(&text, &watch->ranks->items[verdict->who - watch->states]);
    text_printf(&text, " has been silent for %s: %s", show_duration(verdict->seconds).text, why);
    return text_take(&text);
}

static void pronounce(struct rank_watch *watch, const struct liveness_change *verdict)
{
    AUTO_FREE char *head = describe_silence(watch, verdict);
    AUTO_TEXT struct text stacks = {0};
    hung_rank_describe_stacks(&stacks, watch->states, watch->count);
    watch_abort(watch, CAUSE_HEARTBEAT, verdict->who->rank, "%s ended the job: %s%s",
                verdict->kind == LIVENESS_STUCK ? "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
                                                : "--heartbeat-timeout",
                head, text_get(&stacks));
}

static void judge(struct rank_watch *watch)
{
    for (;;) {
        struct liveness_change verdict =
            heartbeat_check(&watch->heartbeat, watch->states, watch->count, loop_now());
        if (verdict.kind == LIVENESS_NOTHING)
            return;
        if (verdict.kind == LIVENESS_SILENT) {
            AUTO_FREE char *text = describe_silence(watch, &verdict);
            say_warning("%s", text);
        } else if (verdict.kind == LIVENESS_BACK) {
            say_always("rank %d is no longer silent", verdict.who->rank);
        } else if (verdict.kind == LIVENESS_RESUMED) {
            say_always("progress has resumed");
        } else if (verdict.kind == LIVENESS_STALLED || verdict.kind == LIVENESS_HUNG) {
            watch->suspicion = verdict.kind;
            return;
        } else {
            watch->pending = verdict;
            watch_ask_stacks(watch);
            return;
        }
    }
}

void watch_look(struct rank_watch *watch)
{
    hook_drain(&watch->hook);
    for (size_t i = 0; i < watch->count; i++) {
        if (watch->states[i].running) {
            look_at_file(watch, i);
            look_at_process(watch, &watch->states[i]);
        }
    }
}

void watch_ask_stacks(struct rank_watch *watch)
{
    watch_look(watch);
    watch->stacks_due = loop_now() + SECONDS_FOR_STACKS;
    hook_ask_stacks(&watch->hook);
}

double watch_stillness(const struct rank_watch *watch)
{
    return loop_is_paused()
               ? 0
               : loop_now() - heartbeat_last_move(&watch->heartbeat, watch->states, watch->count);
}

bool watch_stacks_are_in(const struct rank_watch *watch)
{
    for (const struct rank_state *rank = watch->states; rank < watch->states + watch->count; rank++)
        if (rank->running && rank->beating && !rank->answered && !rank->suspended)
            return loop_now() >= watch->stacks_due;
    return true;
}

static void conclude(struct rank_watch *watch)
{
    struct liveness_change verdict = watch->pending;
    watch->pending.kind = LIVENESS_NOTHING;
    watch_look(watch);
    /* The rank may have come back to life while the stacks were taken. */
    struct heartbeat copy = watch->heartbeat;
    if (heartbeat_check(&copy, watch->states, watch->count, loop_now()).kind == verdict.kind)
        pronounce(watch, &verdict);
}

/* A rank has died. Where it seems to be a victim, the others get a moment to tell their side. */
static bool errors_are_collected(struct rank_watch *watch,
                                 double (*patience)(const struct rank_state *, size_t))
{
    if (!watch->collecting_errors) {
        watch->collecting_errors = true;
        watch->collecting_since = loop_now();
        watch_ask_stacks(watch);
    }
    hook_drain(&watch->hook);
    return loop_now() >= watch->collecting_since + patience(watch->states, watch->count);
}

bool watch_collect_errors(struct rank_watch *watch)
{
    return errors_are_collected(watch, root_cause_delay_after_secondary);
}

bool watch_step(struct rank_watch *watch)
{
    watch->death_seen = watch_any_failed(watch);
    if (watch->death_seen)
        return errors_are_collected(watch, root_cause_delay);
    if (!watch->pending.kind && loop_now() >= watch->next_look) {
        watch->next_look = loop_now() + heartbeat_interval(&watch->heartbeat.limits);
        watch_look(watch);
        judge(watch);
    }
    if (watch->pending.kind && watch_stacks_are_in(watch))
        conclude(watch);
    return watch->abort_reason.kind != CAUSE_NONE;
}

void watch_store_gone(struct rank_watch *watch)
{
    /* A connection in the backlog alone could be a port scanner's. */
    for (size_t i = 0; i < watch->count; i++)
        if (watch->states[i].joining && loop_now() > watch->states[i].moved_at + SECONDS_FOR_STACKS)
            watch_abort(watch, watch->store_death ? CAUSE_STORE : CAUSE_CHECK, -1,
                        "rank %d waits for PyTorch's store, which has ended; see the warning above",
                        watch->states[i].rank);
}

void watch_freeze(struct rank_watch *watch)
{
    hook_drain(&watch->hook);
    watch->hook.deaf = true;
}

void watch_close(struct rank_watch *watch)
{
    hook_close(&watch->hook);
    for (size_t i = 0; i < watch->count; i++)
        rank_state_free(&watch->states[i]);
    free(watch->states);
    free(watch->touches);
    cause_free(&watch->abort_reason);
}
