#include "launcher/watch/rank_watch.h"

#include "base/clock.h"
#include "base/proc.h"
#include "health/ranks/hung_rank.h"
#include "health/ranks/root_cause.h"
#include "launcher/console/messages.h"

#include <stdlib.h>
#include <string.h>

#define SECONDS_FOR_STACKS 2

void watch_open(struct watch_state *watch, struct plan *plan, struct ranks *ranks,
                const struct scratch *scratch)
{
    size_t count = (size_t)plan->membership.local_ranks;
    *watch = (struct watch_state){
        .plan = plan,
        .ranks = ranks,
        .count = count,
        .witnesses = xcalloc(count, sizeof *watch->witnesses),
        .scratch = scratch,
        .touches = xcalloc(count, sizeof *watch->touches),
        .heartbeat.limits = plan->config->limits,
        .oom = oom_read(),
        .began = loop_now(),
        .next_look = loop_now() + heartbeat_interval(&plan->config->limits),
    };
    for (size_t i = 0; i < count; i++) {
        witness_init(&watch->witnesses[i], plan->membership.first_rank + (int)i);
        watch->witnesses[i].in_kernel_since = watch->witnesses[i].suspended_since = loop_now();
    }
    hook_open(&watch->hook, plan->hook_folder != NULL, watch->witnesses, count);
    plan->hook_folder = watch->hook.watch ? plan->hook_folder : NULL;
    plan->hook_address = watch->hook.address.text;
}

/* The exception did not end the rank: it finished well, or it is a wrapper that went on. */
static bool was_tolerated(const struct witness *witness, pid_t rank)
{
    if (!witness->running && witness->status == 0)
        return true;
    if (witness->reporter == rank || witness->hung_up_at == 0)
        return false;
    return witness->running ? clock_now() > witness->hung_up_at + 1
                            : status_exit_code(witness->status) != 1;
}

void watch_sync(struct watch_state *watch)
{
    for (int i = 0; i < watch->ranks->count; i++) {
        const struct rank *rank = &watch->ranks->items[i];
        struct witness *witness = &watch->witnesses[i];
        witness->running = rank->child.running;
        witness->stopped = rank->stopped;
        witness->status = rank->child.status;
        witness->ended_at = rank->child.ended_at;
        if (witness->exception && !witness->stopped && was_tolerated(witness, rank->child.pid))
            witness_forget_end(witness);
    }
}

static void look_at_file(struct watch_state *watch, size_t i)
{
    unsigned touches = scratch_touches(watch->scratch, i);
    if (touches != watch->touches[i] || (touches && scratch_is_stalled(watch->scratch)))
        witness_touch(&watch->witnesses[i], loop_now());
    watch->touches[i] = touches;
}

static pid_t reporting_pid(const struct watch_state *watch, const struct witness *witness)
{
    return witness->beating ? witness->reporter
                            : watch->ranks->items[witness - watch->witnesses].child.pid;
}

static void look_at_process(const struct watch_state *watch, struct witness *witness)
{
    struct proc proc = {0};
    proc_read(reporting_pid(watch, witness), &proc);
    witness->suspended = proc.state == 'T';
    witness->traced = proc.state == 't';
    witness->in_kernel = proc.state == 'D';
}

static char *describe_silence(const struct watch_state *watch, const struct pulse_verdict *verdict)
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
    rank_describe(&text, &watch->ranks->items[verdict->who - watch->witnesses]);
    text_printf(&text, " has been silent for %s: %s", show_duration(verdict->seconds).text, why);
    return text_take(&text);
}

static void pronounce(struct watch_state *watch, const struct pulse_verdict *verdict)
{
    AUTO_FREE char *head = describe_silence(watch, verdict);
    AUTO_TEXT struct text stacks = {0};
    straggler_describe_stacks(&stacks, watch->witnesses, watch->count);
    watch->sentence = (struct sentence){"heartbeat", verdict->who,
                                        xformat("%s ended the job: %s%s",
                                                verdict->kind == PULSE_STUCK
                                                    ? "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
                                                    : "--heartbeat-timeout",
                                                head, text_get(&stacks)),
                                        EXIT_TIMEOUT};
}

static void judge(struct watch_state *watch)
{
    for (;;) {
        struct pulse_verdict verdict =
            heartbeat_judge(&watch->heartbeat, watch->witnesses, watch->count, loop_now());
        if (verdict.kind == PULSE_NOTHING)
            return;
        if (verdict.kind == PULSE_SILENT) {
            AUTO_FREE char *text = describe_silence(watch, &verdict);
            say_warning("%s", text);
        } else if (verdict.kind == PULSE_BACK) {
            say_always("rank %d is no longer silent", verdict.who->rank);
        } else if (verdict.kind == PULSE_RESUMED) {
            say_always("progress has resumed");
        } else if (verdict.kind == PULSE_STALLED || verdict.kind == PULSE_HUNG) {
            watch->suspicion = verdict.kind;
            return;
        } else {
            watch->pending = verdict;
            watch_ask_stacks(watch);
            return;
        }
    }
}

void watch_look(struct watch_state *watch)
{
    hook_drain(&watch->hook);
    for (size_t i = 0; i < watch->count; i++) {
        if (watch->witnesses[i].running) {
            look_at_file(watch, i);
            look_at_process(watch, &watch->witnesses[i]);
        }
    }
}

void watch_ask_stacks(struct watch_state *watch)
{
    watch_look(watch);
    watch->stacks_due = loop_now() + SECONDS_FOR_STACKS;
    hook_ask_stacks(&watch->hook);
}

double watch_stillness(const struct watch_state *watch)
{
    return loop_is_paused() ? 0
                            : loop_now() - heartbeat_last_move(&watch->heartbeat, watch->witnesses,
                                                               watch->count);
}

bool watch_stacks_are_in(const struct watch_state *watch)
{
    for (const struct witness *rank = watch->witnesses; rank < watch->witnesses + watch->count;
         rank++)
        if (rank->running && rank->beating && !rank->answered && !rank->suspended)
            return loop_now() >= watch->stacks_due;
    return true;
}

static void conclude(struct watch_state *watch)
{
    struct pulse_verdict verdict = watch->pending;
    watch->pending.kind = PULSE_NOTHING;
    watch_look(watch);
    /* The rank may have come back to life while the stacks were taken. */
    struct heartbeat copy = watch->heartbeat;
    if (heartbeat_judge(&copy, watch->witnesses, watch->count, loop_now()).kind == verdict.kind)
        pronounce(watch, &verdict);
}

/* A rank has died. Where it seems to be a victim, the others get a moment to tell their side. */
static bool inquest_is_over(struct watch_state *watch,
                            double (*patience)(const struct witness *, size_t))
{
    if (!watch->in_inquest) {
        watch->in_inquest = true;
        watch->inquest_began = loop_now();
        watch_ask_stacks(watch);
    }
    hook_drain(&watch->hook);
    return loop_now() >= watch->inquest_began + patience(watch->witnesses, watch->count);
}

bool watch_hear_out(struct watch_state *watch)
{
    return inquest_is_over(watch, blame_patience_for_echo);
}

bool watch_step(struct watch_state *watch)
{
    watch_sync(watch);
    watch->death_seen = ranks_first_failed(watch->ranks) != NULL;
    if (watch->death_seen)
        return inquest_is_over(watch, blame_patience);
    if (!watch->pending.kind && loop_now() >= watch->next_look) {
        watch->next_look = loop_now() + heartbeat_interval(&watch->heartbeat.limits);
        watch_look(watch);
        judge(watch);
    }
    if (watch->pending.kind && watch_stacks_are_in(watch))
        conclude(watch);
    return watch->sentence.kind != NULL;
}

void watch_store_gone(struct watch_state *watch)
{
    /* A connection in the backlog alone could be a port scanner's. */
    for (size_t i = 0; i < watch->count && !watch->sentence.kind; i++)
        if (watch->witnesses[i].joining &&
            loop_now() > watch->witnesses[i].moved_at + SECONDS_FOR_STACKS)
            watch->sentence = (struct sentence){
                watch->store_death ? "store" : "check", NULL,
                xformat("rank %d waits for PyTorch's store, which has ended; see the warning above",
                        watch->witnesses[i].rank),
                EXIT_UNFIT};
}

void watch_freeze(struct watch_state *watch)
{
    hook_drain(&watch->hook);
    watch->hook.deaf = true;
}

void watch_close(struct watch_state *watch)
{
    hook_close(&watch->hook);
    for (size_t i = 0; i < watch->count; i++)
        witness_free(&watch->witnesses[i]);
    free(watch->witnesses);
    free(watch->touches);
    free(watch->sentence.message);
}
