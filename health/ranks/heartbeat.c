#include "health/ranks/heartbeat.h"

#include "base/clock.h"
#include "health/ranks/python_stack.h"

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
