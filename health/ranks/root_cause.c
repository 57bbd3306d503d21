#include "health/ranks/root_cause.h"

#include "health/ranks/hung_rank.h"

#define SECONDS_FOR_STACKS 2
#define SECONDS_TO_EXIT 5
#define LONG_STALL 2

static bool failed_on_its_own(const struct rank_state *rank)
{
    return !rank->running && !rank->stopped && rank->status != 0;
}

static bool was_alive(const struct rank_state *rank)
{
    return rank->running || rank->stopped;
}

static bool has_failed(const struct rank_state *rank)
{
    return failed_on_its_own(rank) ||
           (was_alive(rank) && (rank_state_raised(rank) || rank->exit_code > 0));
}

enum secondary_error rank_secondary_error(const struct rank_state *rank, const json_t *fewest)
{
    if (rank->exception) {
        const json_t *origin = json_object_get(rank->exception, "origin");
        return exception_secondary_error(origin ? origin : rank->exception);
    }
    if (!failed_on_its_own(rank) ||
        (WIFSIGNALED(rank->status) && WTERMSIG(rank->status) != SIGABRT))
        return SECONDARY_NONE;
    const struct known_error *printed =
        rank->output ? known_error_find(last_lines(rank->output, 60)) : NULL;
    if (printed)
        return printed->secondary;
    /* NCCL's watchdog aborts the process, and we may not have or recognize its message. */
    bool stalled = rank->heard_at - rank->moved_at >= LONG_STALL;
    return WIFSIGNALED(rank->status) && stalled && rank_state_waits_in(rank, fewest)
               ? SECONDARY_TIMEOUT
               : SECONDARY_NONE;
}

static double began(const struct rank_state *rank)
{
    double when = rank->running ? INFINITY : rank->ended_at;
    if (rank->failed_at > 0)
        return fmin(when, rank->failed_at);
    /* Having left explains an exit code, but not a signal, which may come hours later. */
    bool by_signal = !rank->running && WIFSIGNALED(rank->status) && !rank->stopped;
    return rank->left_at > 0 && !by_signal ? fmin(when, rank->left_at) : when;
}

static const struct rank_state *first_of(const struct rank_state *best,
                                         const struct rank_state *rank)
{
    return !best || began(rank) < began(best) ? rank : best;
}

struct suspects {
    const struct rank_state *own;
    const struct rank_state *secondary;
    const struct rank_state *left_early;
};

static struct suspects find_suspects(const struct rank_state *ranks, size_t count)
{
    struct suspects suspects = {0};
    json_auto_t *fewest = rank_state_fewest_launched(ranks, count);
    for (const struct rank_state *rank = ranks; rank < ranks + count; rank++) {
        if (has_failed(rank) && rank_secondary_error(rank, fewest))
            suspects.secondary = first_of(suspects.secondary, rank);
        else if (has_failed(rank))
            suspects.own = first_of(suspects.own, rank);
        else if (rank->left_at > 0 || !was_alive(rank))
            suspects.left_early = first_of(suspects.left_early, rank);
    }
    return suspects;
}

static const struct rank_state *awaited(const struct rank_state *ranks, size_t count)
{
    AUTO_FREE struct rank_state *then = xcalloc(count, sizeof *then);
    for (size_t i = 0; i < count; i++) {
        then[i] = ranks[i];
        then[i].running = was_alive(&ranks[i]);
    }
    const struct rank_state *hung = hung_rank_find(then, count);
    return hung && hung->running && !hung->exception ? &ranks[hung - then] : NULL;
}

struct root_cause root_cause_find(const struct rank_state *ranks, size_t count)
{
    struct suspects suspects = find_suspects(ranks, count);
    /* A collective that timed out inside an `except` block, while another rank was elsewhere. */
    bool waited =
        suspects.own && exception_secondary_error(suspects.own->exception) == SECONDARY_TIMEOUT;
    if (waited && awaited(ranks, count))
        return (struct root_cause){awaited(ranks, count), RANK_AWAITED};
    if (suspects.own || !suspects.secondary)
        return (struct root_cause){suspects.own, RANK_FAILED};
    json_auto_t *fewest = rank_state_fewest_launched(ranks, count);
    bool timed_out = rank_secondary_error(suspects.secondary, fewest) == SECONDARY_TIMEOUT;
    const struct rank_state *hung = timed_out ? awaited(ranks, count) : NULL;
    /* If a process exits without a message, its peers fail before we see the exit. */
    bool unannounced = suspects.left_early && suspects.left_early->left_at == 0 && !timed_out;
    if (unannounced ||
        (suspects.left_early && began(suspects.left_early) < began(suspects.secondary)))
        return (struct root_cause){suspects.left_early,
                                   suspects.left_early->exception ? RANK_FAILED : RANK_LEFT};
    return hung ? (struct root_cause){hung, RANK_AWAITED}
                : (struct root_cause){suspects.secondary, RANK_FAILED};
}

static double delay_for(const struct rank_state *ranks, size_t count, bool secondary_elsewhere)
{
    struct suspects suspects = find_suspects(ranks, count);
    const struct rank_state *first = suspects.own ? suspects.own : suspects.secondary;
    double delay = 0;
    for (const struct rank_state *rank = ranks;
         (first || secondary_elsewhere) && rank < ranks + count; rank++) {
        if (!rank->running || has_failed(rank))
            continue;
        /* Its exit code will tell whether it failed or finished. */
        if (rank->left_at > 0 && (!first || rank->left_at < began(first)) &&
            (rank->exiting || !suspects.own))
            return SECONDS_TO_EXIT;
        if (!suspects.own && rank->beating && !rank->answered)
            delay = SECONDS_FOR_STACKS;
    }
    return delay;
}

double root_cause_delay(const struct rank_state *ranks, size_t count)
{
    return delay_for(ranks, count, false);
}

double root_cause_delay_after_secondary(const struct rank_state *ranks, size_t count)
{
    return delay_for(ranks, count, true);
}

bool root_cause_is_elsewhere(const struct rank_state *ranks, size_t count)
{
    const struct rank_state *own = find_suspects(ranks, count).own;
    return !own || exception_secondary_error(own->exception) == SECONDARY_TIMEOUT;
}
