#include "health/ranks/root_cause.h"

#include "base/clock.h"
#include "health/ranks/hung_rank.h"

#include <signal.h>
#include <sys/wait.h>

#define SECONDS_FOR_STACKS 2
#define SECONDS_TO_EXIT 5
#define LONG_STALL 2

static bool died_unasked(const struct witness *rank)
{
    return !rank->running && !rank->stopped && rank->status != 0;
}

static bool was_alive(const struct witness *rank)
{
    return rank->running || rank->stopped;
}

static bool has_failed(const struct witness *rank)
{
    return died_unasked(rank) || (was_alive(rank) && (witness_raised(rank) || rank->exit_code > 0));
}

enum echo blame_echo(const struct witness *rank, const json_t *fewest)
{
    if (rank->exception) {
        const json_t *origin = json_object_get(rank->exception, "origin");
        return exception_echo(origin ? origin : rank->exception);
    }
    if (!died_unasked(rank) || (WIFSIGNALED(rank->status) && WTERMSIG(rank->status) != SIGABRT))
        return ECHO_NONE;
    const struct signature *printed =
        rank->output ? signature_find(last_lines(rank->output, 60)) : NULL;
    if (printed)
        return printed->echo;
    /* NCCL's watchdog aborts the process, in words that we may not have, or not know. */
    bool stalled = rank->heard_at - rank->moved_at >= LONG_STALL;
    return WIFSIGNALED(rank->status) && stalled && witness_waits_in(rank, fewest) ? ECHO_TIMEOUT
                                                                                  : ECHO_NONE;
}

static double began(const struct witness *rank)
{
    double when = rank->running ? INFINITY : rank->ended_at;
    if (rank->failed_at > 0)
        return earlier(when, rank->failed_at);
    /* Having left explains an exit code, but not a signal, which may come hours later. */
    bool by_signal = !rank->running && WIFSIGNALED(rank->status) && !rank->stopped;
    return rank->left_at > 0 && !by_signal ? earlier(when, rank->left_at) : when;
}

static const struct witness *first_of(const struct witness *best, const struct witness *rank)
{
    return !best || began(rank) < began(best) ? rank : best;
}

struct suspects {
    const struct witness *own;
    const struct witness *echo;
    const struct witness *leaver;
};

static struct suspects line_up(const struct witness *ranks, size_t count)
{
    struct suspects suspects = {0};
    json_auto_t *fewest = witness_fewest_launched(ranks, count);
    for (const struct witness *rank = ranks; rank < ranks + count; rank++) {
        if (has_failed(rank) && blame_echo(rank, fewest))
            suspects.echo = first_of(suspects.echo, rank);
        else if (has_failed(rank))
            suspects.own = first_of(suspects.own, rank);
        else if (rank->left_at > 0 || !was_alive(rank))
            suspects.leaver = first_of(suspects.leaver, rank);
    }
    return suspects;
}

static const struct witness *awaited(const struct witness *ranks, size_t count)
{
    AUTO_FREE struct witness *then = xcalloc(count, sizeof *then);
    for (size_t i = 0; i < count; i++) {
        then[i] = ranks[i];
        then[i].running = was_alive(&ranks[i]);
    }
    const struct witness *straggler = straggler_find(then, count);
    return straggler && straggler->running && !straggler->exception ? &ranks[straggler - then]
                                                                    : NULL;
}

struct blame blame_find(const struct witness *ranks, size_t count)
{
    struct suspects suspects = line_up(ranks, count);
    /* A collective that timed out inside an `except` block, while another rank was elsewhere. */
    bool waited = suspects.own && exception_echo(suspects.own->exception) == ECHO_TIMEOUT;
    if (waited && awaited(ranks, count))
        return (struct blame){awaited(ranks, count), GUILT_AWAITED};
    if (suspects.own || !suspects.echo)
        return (struct blame){suspects.own, GUILT_FAILED};
    json_auto_t *fewest = witness_fewest_launched(ranks, count);
    bool timed_out = blame_echo(suspects.echo, fewest) == ECHO_TIMEOUT;
    const struct witness *straggler = timed_out ? awaited(ranks, count) : NULL;
    /* A process that gave no notice is seen to end only after its peers have felt it. */
    bool unannounced = suspects.leaver && suspects.leaver->left_at == 0 && !timed_out;
    if (unannounced || (suspects.leaver && began(suspects.leaver) < began(suspects.echo)))
        return (struct blame){suspects.leaver,
                              suspects.leaver->exception ? GUILT_FAILED : GUILT_LEFT};
    return straggler ? (struct blame){straggler, GUILT_AWAITED}
                     : (struct blame){suspects.echo, GUILT_FAILED};
}

static double patience_for(const struct witness *ranks, size_t count, bool echo_elsewhere)
{
    struct suspects suspects = line_up(ranks, count);
    const struct witness *first = suspects.own ? suspects.own : suspects.echo;
    double patience = 0;
    for (const struct witness *rank = ranks; (first || echo_elsewhere) && rank < ranks + count;
         rank++) {
        if (!rank->running || has_failed(rank))
            continue;
        /* Its exit code will tell whether it failed or finished. */
        if (rank->left_at > 0 && (!first || rank->left_at < began(first)) &&
            (rank->exiting || !suspects.own))
            return SECONDS_TO_EXIT;
        if (!suspects.own && rank->beating && !rank->answered)
            patience = SECONDS_FOR_STACKS;
    }
    return patience;
}

double blame_patience(const struct witness *ranks, size_t count)
{
    return patience_for(ranks, count, false);
}

double blame_patience_for_echo(const struct witness *ranks, size_t count)
{
    return patience_for(ranks, count, true);
}

bool blame_lies_elsewhere(const struct witness *ranks, size_t count)
{
    const struct witness *own = line_up(ranks, count).own;
    return !own || exception_echo(own->exception) == ECHO_TIMEOUT;
}
