#include "launcher/watch/rank_watch.h"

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
        .next_check = loop_now() + heartbeat_interval(&plan->config->limits),
    };
    for (size_t i = 0; i < count; i++) {
        rank_state_init(&watch->states[i], plan->membership.first_rank + (int)i);
        watch->states[i].in_kernel_since = watch->states[i].suspended_since = loop_now();
    }
    hook_open(&watch->hook, plan->hook_folder != NULL, watch->states, count);
    plan->hook_folder = watch->hook.watch ? plan->hook_folder : NULL;
    plan->hook_address = watch->hook.address.text;
}

/* The exception did not end the rank: it exited with 0, or it is a wrapper that continued. */
static bool survived_exception(const struct rank_state *state, pid_t rank)
{
    if (!state->running && state->status == 0)
        return true;
    if (state->reporter == rank || state->disconnected_at == 0)
        return false;
    return state->running ? clock_now() > state->disconnected_at + 1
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
        if (state->exception && !state->stopped && survived_exception(state, rank->child.pid))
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

char watch_process_state(const struct rank_watch *watch, const struct rank_state *state)
{
    pid_t rank = watch->ranks->items[state - watch->states].child.pid;
    struct proc proc = {0};
    proc_read(state->beating ? state->reporter : rank, &proc);
    return proc.state;
}

static char *describe_silence(const struct rank_watch *watch, const struct liveness_change *change)
{
    char state = watch_process_state(watch, change->who);
    const char *why = "it may be holding the GIL in native code, or be frozen";
    if (state == 'T')
        why = "it was paused by a signal, and kill -CONT continues it";
    else if (state == 'D')
        why = "it is stuck in the kernel, waiting for a device or a file system";
    else if (!change->who->beating)
        why = "it has stopped touching its heartbeat file";
    struct text text = {0};
    rank_describe(&text, &watch->ranks->items[change->who - watch->states]);
    text_printf(&text, " has sent no heartbeat for %s: %s", show_duration(change->seconds).text,
                why);
    return text_take(&text);
}

static void check_heartbeats(struct rank_watch *watch)
{
    for (;;) {
        struct liveness_change change =
            heartbeat_check(&watch->heartbeat, watch->states, watch->count, loop_now());
        if (change.kind == LIVENESS_NOTHING)
            return;
        if (change.kind == LIVENESS_SILENT) {
            AUTO_FREE char *text = describe_silence(watch, &change);
            say_warning("%s", text);
        } else if (change.kind == LIVENESS_BACK) {
            say_always("rank %d sends heartbeats again", change.who->rank);
        } else if (change.kind == LIVENESS_RESUMED) {
            say_always("progress has resumed");
        } else if (change.kind == LIVENESS_STALLED || change.kind == LIVENESS_HUNG) {
            watch->suspected = change.kind;
            return;
        } else {
            watch->pending = change;
            watch_ask_stacks(watch);
            return;
        }
    }
}

void watch_refresh(struct rank_watch *watch)
{
    hook_drain(&watch->hook);
    for (size_t i = 0; i < watch->count; i++) {
        struct rank_state *state = &watch->states[i];
        if (!state->running)
            continue;
        unsigned touches = tmpdir_touches(watch->tmpdir, i);
        if (touches != watch->touches[i] || (touches && tmpdir_is_stalled(watch->tmpdir)))
            rank_state_touch(state, loop_now());
        watch->touches[i] = touches;
        char letter = watch_process_state(watch, state);
        state->suspended = letter == 'T';
        state->traced = letter == 't';
        state->in_kernel = letter == 'D';
    }
}

void watch_ask_stacks(struct rank_watch *watch)
{
    watch_refresh(watch);
    watch->stacks_due = loop_now() + SECONDS_FOR_STACKS;
    hook_ask_stacks(&watch->hook);
}

double watch_seconds_without_progress(const struct rank_watch *watch)
{
    return loop_is_paused()
               ? 0
               : loop_now() - heartbeat_last_move(&watch->heartbeat, watch->states, watch->count);
}

bool watch_has_stacks(const struct rank_watch *watch)
{
    for (const struct rank_state *rank = watch->states; rank < watch->states + watch->count; rank++)
        if (rank->running && rank->beating && !rank->answered && !rank->suspended)
            return loop_now() >= watch->stacks_due;
    return true;
}

static void abort_if_still_silent(struct rank_watch *watch)
{
    struct liveness_change change = watch->pending;
    watch->pending.kind = LIVENESS_NOTHING;
    watch_refresh(watch);
    /* The rank may have recovered while the stacks were taken. */
    struct heartbeat copy = watch->heartbeat;
    if (heartbeat_check(&copy, watch->states, watch->count, loop_now()).kind != change.kind)
        return;
    AUTO_FREE char *head = describe_silence(watch, &change);
    AUTO_TEXT struct text stacks = {0};
    hung_rank_describe_stacks(&stacks, watch->states, watch->count);
    watch_abort(watch, CAUSE_HEARTBEAT, change.who->rank, "%s ended the job: %s%s",
                change.kind == LIVENESS_STUCK ? "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
                                              : "--heartbeat-timeout",
                head, text_get(&stacks));
}

bool watch_collect_errors(struct rank_watch *watch,
                          double (*delay)(const struct rank_state *, size_t))
{
    if (!watch->collecting_errors) {
        watch->collecting_errors = true;
        watch->collecting_since = loop_now();
        watch_ask_stacks(watch);
    }
    hook_drain(&watch->hook);
    return loop_now() >= watch->collecting_since + delay(watch->states, watch->count);
}

bool watch_step(struct rank_watch *watch)
{
    watch->death_seen = watch_any_failed(watch);
    if (watch->death_seen)
        return watch_collect_errors(watch, root_cause_delay);
    if (!watch->pending.kind && loop_now() >= watch->next_check) {
        watch->next_check = loop_now() + heartbeat_interval(&watch->heartbeat.limits);
        watch_refresh(watch);
        check_heartbeats(watch);
    }
    if (watch->pending.kind && watch_has_stacks(watch))
        abort_if_still_silent(watch);
    return watch->abort_reason.kind != CAUSE_NONE;
}

void watch_store_gone(struct rank_watch *watch)
{
    /* Only a rank that is joining counts: a waiting connection could be a port scanner's. */
    for (size_t i = 0; i < watch->count; i++)
        if (watch->states[i].joining && loop_now() > watch->states[i].moved_at + SECONDS_FOR_STACKS)
            watch_abort(watch, watch->store_death ? CAUSE_STORE : CAUSE_CHECK, -1,
                        "rank %d waits for PyTorch's store, which has ended; see the warning above",
                        watch->states[i].rank);
}

void watch_freeze(struct rank_watch *watch)
{
    hook_drain(&watch->hook);
    watch->hook.frozen = true;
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
