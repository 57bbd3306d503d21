#include "rendezvous/round.h"

#include "base/alloc.h"
#include "base/clock.h"

#include <math.h>
#include <stdlib.h>

#define FOR_SEATS(seat, round)                                                                     \
    for (size_t i_ = 0; i_ < (round)->count && ((seat) = &(round)->seats[i_]); i_++)

void round_open(struct round *round, const struct terms *terms, double now)
{
    *round = (struct round){.terms = terms, .short_since = now, .quorum_since = INFINITY};
}

static bool is_present(const struct seat *seat)
{
    return seat->state != SEAT_FREE && !seat->leaving;
}

static bool is_ready(const struct seat *seat)
{
    return seat->state == SEAT_READY && !seat->leaving;
}

static size_t count_seats(const struct round *round, enum seat_state state)
{
    size_t count = 0;
    const struct seat *seat;
    FOR_SEATS (seat, round)
        count += seat->state == state;
    return count;
}

int round_present(const struct round *round)
{
    int count = 0;
    const struct seat *seat;
    FOR_SEATS (seat, round)
        count += is_present(seat);
    return count;
}

long round_holder(const struct round *round, int wanted)
{
    const struct seat *seat;
    FOR_SEATS (seat, round)
        if (wanted >= 0 && is_present(seat) && seat->wanted == wanted)
            return seat - round->seats;
    return -1;
}

size_t round_join(struct round *round, int wanted, int ranks, bool is_host)
{
    size_t at = 0;
    while (at < round->count && round->seats[at].state != SEAT_FREE)
        at++;
    wanted = round_holder(round, wanted) < 0 ? wanted : -1;
    if (at == round->count)
        (void)APPEND(round->seats, round->count);
    round->seats[at] = (struct seat){.state = SEAT_PREPARING,
                                     .is_host = is_host,
                                     .wanted = wanted,
                                     .ranks = ranks,
                                     .arrival = round->arrivals++,
                                     .rank = -1};
    return at;
}

void round_ready(struct round *round, size_t seat)
{
    if (round->seats[seat].state == SEAT_PREPARING)
        round->seats[seat].state = SEAT_READY;
}

bool round_alarm(struct round *round)
{
    if (round->phase != ROUND_RUNNING)
        return false;
    round->phase = ROUND_STOPPING;
    return true;
}

void round_swept(struct round *round, size_t seat)
{
    if (round->seats[seat].state == SEAT_MEMBER)
        round->seats[seat].state = SEAT_SWEPT;
}

/* A job of fixed size goes on with a spare, or spends a restart on waiting for the node to be
 * started again. Not after a silence: in such a job a node that is cut off keeps its ranks. */
static bool survives(struct round *round, enum departure how)
{
    const struct terms *terms = round->terms;
    if (terms_elastic(terms))
        return true;
    if (terms->is_static || how == DEPARTURE_UNSURE)
        return false;
    if (round_present(round) >= terms->least)
        return true;
    if (how == DEPARTURE_UNFIT || round->depleted ||
        (!round->paid && round->restarts >= terms->max_restarts))
        return false;
    round->restarts += !round->paid;
    round->paid = true;
    return true;
}

enum loss round_depart(struct round *round, size_t at, enum departure how)
{
    struct seat *seat = &round->seats[at];
    bool known = seat->leaving;
    seat->leaving = true;
    if (known || round->phase == ROUND_OVER || (seat->rank < 0 && !seat->is_host))
        return LOSS_HARMLESS;
    if (seat->finished && !seat->is_host) {
        round->depleted = true;
        return LOSS_HARMLESS;
    }
    if (seat->is_host || !survives(round, how)) {
        round->phase = ROUND_OVER;
        return LOSS_FATAL;
    }
    if (round->phase == ROUND_GATHERING)
        return LOSS_HARMLESS;
    /* A failure that came first was most likely the ranks' way of noticing. */
    round->phase = ROUND_STOPPING;
    round->changing = true;
    return LOSS_REFORMS;
}

void round_vacate(struct round *round, size_t seat, double gone_by)
{
    if (round->seats[seat].state == SEAT_MEMBER)
        round->fence = later(round->fence, gone_by);
    round->seats[seat] = (struct seat){.state = SEAT_FREE, .rank = -1};
}

/* The host, then the last round's members, then by arrival. */
static int by_precedence(const void *left, const void *right)
{
    const struct seat *a = *(struct seat *const *)left;
    const struct seat *b = *(struct seat *const *)right;
    if (a->is_host != b->is_host)
        return b->is_host - a->is_host;
    if (a->veteran != b->veteran)
        return b->veteran - a->veteran;
    return (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

static void start(struct round *round)
{
    AUTO_FREE struct seat **queue = xcalloc(round->count, sizeof(struct seat *));
    AUTO_FREE struct seat **order = xcalloc(round->count, sizeof(struct seat *));
    int nodes = 0;
    struct seat *seat;
    FOR_SEATS (seat, round) {
        seat->rank = -1;
        if (is_ready(seat))
            queue[nodes++] = seat;
    }
    qsort((void *)queue, (size_t)nodes, sizeof(struct seat *), by_precedence);
    nodes = nodes < round->terms->most ? nodes : round->terms->most;
    for (int i = 0; i < nodes; i++)
        if (queue[i]->wanted >= 0 && queue[i]->wanted < nodes)
            order[queue[i]->rank = queue[i]->wanted] = queue[i];
    for (int i = 0, gap = 0; i < nodes; i++) {
        while (gap < nodes && order[gap])
            gap++;
        if (queue[i]->rank < 0)
            order[queue[i]->rank = gap] = queue[i];
    }
    round->world_size = 0;
    for (int i = 0; i < nodes && order[i]; i++) {
        order[i]->state = SEAT_MEMBER;
        order[i]->first_rank = round->world_size;
        round->world_size += order[i]->ranks;
    }
    round->nodes = nodes;
    round->number++;
    round->phase = ROUND_RUNNING;
    round->changing = round->depleted = round->paid = false;
}

static enum round_event gather(struct round *round, double now)
{
    const struct terms *terms = round->terms;
    int ready = 0;
    bool awaited = false;
    const struct seat *seat;
    FOR_SEATS (seat, round) {
        ready += is_ready(seat);
        awaited |= is_present(seat) && !is_ready(seat) && (seat->veteran || seat->is_host);
    }
    /* A node that is here but not ready is bound by the limits of its own check. */
    if (round_present(round) >= terms->least)
        round->short_since = now;
    if (now - round->short_since > terms->join_timeout) {
        round->phase = ROUND_OVER;
        return ROUND_EXPIRED;
    }
    round->quorum_since = ready < terms->least ? INFINITY : earlier(round->quorum_since, now);
    bool last_call =
        !round->number && ready < terms->most && now < round->quorum_since + terms->last_call;
    if (ready < terms->least || awaited || last_call || now < round->fence)
        return ROUND_NOTHING;
    start(round);
    return ROUND_STARTED;
}

bool round_has_room(const struct round *round)
{
    bool ending = round->depleted || round->terms->once;
    const struct seat *seat;
    FOR_SEATS (seat, round)
        ending |= seat->finished;
    return !ending && round->nodes < round->terms->most;
}

enum round_event round_step(struct round *round, double now)
{
    if (round->phase == ROUND_GATHERING)
        return gather(round, now);
    if (round->phase == ROUND_OVER)
        return ROUND_NOTHING;
    if (!count_seats(round, SEAT_MEMBER))
        return ROUND_SWEPT;
    bool newcomer = false;
    const struct seat *seat;
    FOR_SEATS (seat, round)
        newcomer |= is_ready(seat);
    if (!newcomer || !round_has_room(round) || !round_alarm(round))
        return ROUND_NOTHING;
    round->changing = true;
    return ROUND_GROWS;
}

enum sequel round_conclude(struct round *round, bool failed, bool final, double now)
{
    const struct terms *terms = round->terms;
    bool all_finished = count_seats(round, SEAT_SWEPT) == (size_t)round->nodes;
    struct seat *seat;
    FOR_SEATS (seat, round) {
        seat->veteran = seat->state == SEAT_SWEPT;
        all_finished &= !seat->veteran || seat->finished;
        seat->finished = false;
        seat->state = seat->veteran ? SEAT_PREPARING : seat->state;
    }
    /* Nobody starts a node again that has left with success. */
    bool too_few = round->depleted && round_present(round) < terms->least;
    enum sequel sequel = SEQUEL_NONE;
    if (round->changing && !all_finished && !final)
        sequel = SEQUEL_REFORM;
    else if (failed && !final && !too_few && round->restarts < terms->max_restarts)
        sequel = SEQUEL_RESTART;
    round->paid |= sequel == SEQUEL_RESTART;
    round->restarts += sequel == SEQUEL_RESTART;
    round->phase = sequel == SEQUEL_NONE ? ROUND_OVER : ROUND_GATHERING;
    round->short_since = now;
    return sequel;
}

void round_free(struct round *round)
{
    free(round->seats);
}
