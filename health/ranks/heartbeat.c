#include "health/ranks/heartbeat.h"

#include "health/ranks/python_stack.h"

static bool has_active_peer(const struct rank_state *ranks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (ranks[i].running && !ranks[i].suspended)
            return true;
    return false;
}

static bool is_debugged(const struct rank_state *rank)
{
    return rank->running && (rank->traced || rank->debugging || stack_in_debugger(rank->stack));
}

static struct liveness_change check_silence(const struct heartbeat *heartbeat,
                                            struct rank_state *rank, bool peers_active, double now)
{
    double limit = heartbeat->limits.silence;
    if (!rank->suspended || !peers_active || heartbeat->debugged_at >= now)
        rank->suspended_since = now;
    if (!rank->in_kernel || !rank->running)
        rank->in_kernel_since = now;
    if (heartbeat->limits.stuck > 0 && now - rank->in_kernel_since >= heartbeat->limits.stuck)
        return (struct liveness_change){LIVENESS_STUCK, rank, now - rank->in_kernel_since};
    if (limit == 0 || !rank->running || !(rank->beating || rank->touched))
        return (struct liveness_change){.kind = LIVENESS_NOTHING};
    double silent = now - fmax(rank->heard_at, heartbeat->debugged_at);
    if (limit > 0 ? silent >= limit : now - rank->suspended_since >= SUSPENSION_LIMIT)
        return (struct liveness_change){LIVENESS_DEAD, rank, silent};
    if (rank->warned_silent == (silent >= SILENCE_WARNING))
        return (struct liveness_change){.kind = LIVENESS_NOTHING};
    rank->warned_silent = !rank->warned_silent;
    return (struct liveness_change){rank->warned_silent ? LIVENESS_SILENT : LIVENESS_BACK, rank,
                                    silent};
}

bool heartbeat_is_armed(const struct rank_state *ranks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const struct rank_state *rank = &ranks[i];
        if (rank->running &&
            (rank->touched || (rank->beating && (rank->collectives >= 0 || rank->joining))))
            return true;
    }
    return false;
}

double heartbeat_last_move(const struct heartbeat *heartbeat, const struct rank_state *ranks,
                           size_t count)
{
    double moved_at = heartbeat->debugged_at;
    for (size_t i = 0; i < count; i++)
        moved_at = fmax(moved_at, ranks[i].moved_at);
    return moved_at;
}

static struct liveness_change check_progress(struct heartbeat *heartbeat,
                                             const struct rank_state *ranks, size_t count,
                                             double now)
{
    const struct heartbeat_limits *limits = &heartbeat->limits;
    double moved_at =
        fmax(heartbeat->moved_elsewhere, heartbeat_last_move(heartbeat, ranks, count));
    double stalled = heartbeat_is_armed(ranks, count) ? now - moved_at : 0;
    if (limits->hang > 0 && stalled >= limits->hang)
        return (struct liveness_change){LIVENESS_HUNG, NULL, stalled};
    if (limits->hang_warn == 0 || heartbeat->warned_stalled == (stalled >= limits->hang_warn))
        return (struct liveness_change){.kind = LIVENESS_NOTHING};
    heartbeat->warned_stalled = !heartbeat->warned_stalled;
    if (heartbeat->warned_stalled)
        return (struct liveness_change){LIVENESS_STALLED, NULL, stalled};
    return (struct liveness_change){
        moved_at > heartbeat->debugged_at ? LIVENESS_RESUMED : LIVENESS_NOTHING, NULL, 0};
}

struct liveness_change heartbeat_check(struct heartbeat *heartbeat, struct rank_state *ranks,
                                       size_t count, double now)
{
    /* One rank in a debugger blocks all the others. */
    for (size_t i = 0; i < count; i++)
        if (is_debugged(&ranks[i]))
            heartbeat->debugged_at = now;
    bool peers_active = has_active_peer(ranks, count);
    for (size_t i = 0; i < count; i++) {
        struct liveness_change change = check_silence(heartbeat, &ranks[i], peers_active, now);
        if (change.kind != LIVENESS_NOTHING)
            return change;
    }
    return check_progress(heartbeat, ranks, count, now);
}

double heartbeat_interval(const struct heartbeat_limits *limits)
{
    const double all[] = {limits->silence, limits->hang_warn, limits->hang, limits->stuck};
    double interval = 1;
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (all[i] > 0)
            interval = fmin(interval, all[i] / 10);
    return fmax(interval, 0.01);
}
