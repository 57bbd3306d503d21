#include "health/heartbeat.h"

#include "base/clock.h"
#include "base/strv.h"
#include "health/stack.h"

#include <string.h>

static bool has_active_peer(const struct witness *ranks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (ranks[i].running && !ranks[i].suspended)
            return true;
    return false;
}

static bool is_debugged(const struct witness *rank)
{
    return rank->running && (rank->traced || rank->debugging || stack_in_debugger(rank->stack));
}

static struct pulse_verdict judge_silence(const struct heartbeat *heartbeat, struct witness *rank,
                                          bool peers_active, double now)
{
    double limit = heartbeat->limits.silence;
    if (!rank->suspended || !peers_active || heartbeat->excused_until >= now)
        rank->suspended_since = now;
    if (!rank->in_kernel || !rank->running)
        rank->in_kernel_since = now;
    if (heartbeat->limits.stuck > 0 && now - rank->in_kernel_since >= heartbeat->limits.stuck)
        return (struct pulse_verdict){PULSE_STUCK, rank, now - rank->in_kernel_since};
    if (limit == 0 || !rank->running || !(rank->beating || rank->touched))
        return (struct pulse_verdict){.kind = PULSE_NOTHING};
    double silent = now - later(rank->heard_at, heartbeat->excused_until);
    if (limit > 0 ? silent >= limit : now - rank->suspended_since >= SUSPENSION_LIMIT)
        return (struct pulse_verdict){PULSE_DEAD, rank, silent};
    if (rank->warned_silent == (silent >= SILENCE_WARNING))
        return (struct pulse_verdict){.kind = PULSE_NOTHING};
    rank->warned_silent = !rank->warned_silent;
    return (struct pulse_verdict){rank->warned_silent ? PULSE_SILENT : PULSE_BACK, rank, silent};
}

bool heartbeat_is_armed(const struct witness *ranks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const struct witness *rank = &ranks[i];
        if (rank->running &&
            (rank->touched || (rank->beating && (rank->collectives >= 0 || rank->joining))))
            return true;
    }
    return false;
}

double heartbeat_last_move(const struct heartbeat *heartbeat, const struct witness *ranks,
                           size_t count)
{
    double moved_at = heartbeat->excused_until;
    for (size_t i = 0; i < count; i++)
        moved_at = later(moved_at, ranks[i].moved_at);
    return moved_at;
}

static struct pulse_verdict judge_progress(struct heartbeat *heartbeat, const struct witness *ranks,
                                           size_t count, double now)
{
    const struct heartbeat_limits *limits = &heartbeat->limits;
    double moved_at =
        later(heartbeat->moved_elsewhere, heartbeat_last_move(heartbeat, ranks, count));
    double stalled = heartbeat_is_armed(ranks, count) ? now - moved_at : 0;
    if (limits->hang > 0 && stalled >= limits->hang)
        return (struct pulse_verdict){PULSE_HUNG, NULL, stalled};
    if (limits->hang_warn == 0 || heartbeat->warned_stalled == (stalled >= limits->hang_warn))
        return (struct pulse_verdict){.kind = PULSE_NOTHING};
    heartbeat->warned_stalled = !heartbeat->warned_stalled;
    if (heartbeat->warned_stalled)
        return (struct pulse_verdict){PULSE_STALLED, NULL, stalled};
    return (struct pulse_verdict){
        moved_at > heartbeat->excused_until ? PULSE_RESUMED : PULSE_NOTHING, NULL, 0};
}

struct pulse_verdict heartbeat_judge(struct heartbeat *heartbeat, struct witness *ranks,
                                     size_t count, double now)
{
    /* One rank in a debugger holds up all the others. */
    for (size_t i = 0; i < count; i++)
        if (is_debugged(&ranks[i]))
            heartbeat->excused_until = now;
    bool peers_active = has_active_peer(ranks, count);
    for (size_t i = 0; i < count; i++) {
        struct pulse_verdict verdict = judge_silence(heartbeat, &ranks[i], peers_active, now);
        if (verdict.kind != PULSE_NOTHING)
            return verdict;
    }
    return judge_progress(heartbeat, ranks, count, now);
}

double heartbeat_interval(const struct heartbeat_limits *limits)
{
    const double all[] = {limits->silence, limits->hang_warn, limits->hang, limits->stuck};
    double interval = 1;
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (all[i] > 0)
            interval = earlier(interval, all[i] / 10);
    return later(interval, 0.01);
}

static char *whereabouts(const struct witness *rank, const struct witness *ranks, size_t count)
{
    struct text text = {0};
    const char *collective = witness_waits_in(rank, ranks, count);
    if (!rank->running)
        text_printf(&text, "already ended");
    else if (rank->suspended)
        text_printf(&text, "stopped by a signal");
    else if (witness_raised(rank))
        text_printf(&text, "raised %.80s, but has not exited",
                    json_get_text(witness_exception(rank), "type"));
    else if (!rank->beating)
        text_printf(&text, "%s",
                    rank->exiting ? "exiting"
                                  : "no stack: not in a process group, or not under the hook");
    else if (!rank->answered)
        text_printf(&text, "no answer: frozen, or holding the GIL in native code");
    else if (collective)
        text_printf(&text, "waiting in %.80s", collective);
    else
        text_printf(&text, "not in a collective");
    if (rank->running && rank->beating && rank->answered)
        stack_describe(&text, rank->stack, 4);
    return text_take(&text);
}

static struct strv all_whereabouts(const struct witness *ranks, size_t count)
{
    struct strv places = {0};
    for (size_t i = 0; i < count; i++) {
        AUTO_FREE char *place = whereabouts(&ranks[i], ranks, count);
        strv_add(&places, place);
    }
    return places;
}

/* Fills `numbers`, unless NULL, with the ranks that are where rank `i` is. */
static size_t company(const struct strv *places, size_t i, const struct witness *ranks,
                      int *numbers)
{
    size_t size = 0;
    for (size_t j = 0; j < places->count; j++) {
        if (strcmp(places->items[i], places->items[j]) != 0)
            continue;
        if (numbers)
            numbers[size] = ranks[j].rank;
        size++;
    }
    return size;
}

/* Higher is likelier. A rank that has ended may have timed out waiting. */
static int suspicion(const struct witness *rank, const struct witness *ranks, size_t count)
{
    if (!rank->running)
        return rank->status == 0;
    if (rank->exception || rank->exiting)
        return 0;
    if (rank->suspended || (rank->beating && !rank->answered))
        return 3;
    return witness_waits_in(rank, ranks, count) ? 0 : 2;
}

/* With every rank in the same state, to name one would be to guess. */
static bool all_alike(const struct witness *ranks, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (suspicion(&ranks[i], ranks, count) != suspicion(ranks, ranks, count) ||
            (ranks[i].touched && ranks[i].moved_at != ranks[0].moved_at))
            return false;
    return count > 1;
}

const struct witness *heartbeat_straggler(const struct witness *ranks, size_t count)
{
    const struct witness *likeliest = NULL;
    int most = 0;
    for (size_t i = 0; i < count; i++) {
        int level = suspicion(&ranks[i], ranks, count);
        if (level > most || (level && level == most && ranks[i].moved_at < likeliest->moved_at &&
                             ranks[i].touched)) {
            most = level;
            likeliest = &ranks[i];
        }
    }
    if (all_alike(ranks, count))
        likeliest = NULL;
    if (likeliest || count < 3)
        return likeliest;
    /* All wait, but one in another collective than the rest: it has skipped theirs. */
    AUTO_STRV struct strv places = all_whereabouts(ranks, count);
    for (size_t i = 0; i < count; i++)
        if (ranks[i].running && company(&places, i, ranks, NULL) == 1 &&
            company(&places, (i + 1) % count, ranks, NULL) == count - 1)
            return &ranks[i];
    return NULL;
}

void heartbeat_describe_stacks(struct text *text, const struct witness *ranks, size_t count)
{
    enum { MOST_GROUPS = 6 };
    AUTO_STRV struct strv places = all_whereabouts(ranks, count);
    AUTO_FREE int *numbers = xcalloc(count, sizeof *numbers);
    const struct witness *straggler = heartbeat_straggler(ranks, count);
    size_t groups = 0;
    for (size_t i = 0; i < count; i++) {
        size_t size = company(&places, i, ranks, numbers);
        if (numbers[0] != ranks[i].rank || (++groups > MOST_GROUPS && &ranks[i] != straggler))
            continue;
        text_printf(text, "\nrank%s ", plural(size));
        text_add_numbers(text, numbers, size);
        text_printf(text, ": %s", places.items[i]);
    }
    if (groups > MOST_GROUPS)
        text_printf(text, "\nthe ranks are at %zu different places in all", groups);
}
