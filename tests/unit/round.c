/* The round's rules, against a model of nodes that join, fail, leave and are cut off at random, and
 * whose words and ranks take their time. */
#include "rendezvous/round.h"
#include "tests/unit/unit.h"

#include <math.h>

#define NODES 7
#define LEASE 15
enum life { ABSENT, PREPARING, WAITING, TRAINING, SWEPT, LEAVING, CUT_OFF };

struct node {
    enum life life;
    size_t seat;
    int wanted;
    int ranks;
    int round;          /* of its ranks */
    double ranks_until; /* while cut off */
};

struct world {
    struct terms terms;
    struct round round;
    struct node nodes[NODES];
    double now;
    int failures; /* rounds that ended for one */
    bool failed;
};

static bool has_ranks(const struct world *world, const struct node *node)
{
    return node->life == TRAINING || node->life == LEAVING ||
           (node->life == CUT_OFF && world->now < node->ranks_until);
}

static void join(struct world *world, struct node *node)
{
    const struct terms *terms = &world->terms;
    int number = (int)(node - world->nodes);
    if (terms->is_static && (number >= terms->most || world->round.number))
        return;
    int wanted = terms->is_static ? number : (int)random_below(NODES + 4) - 4;
    *node = (struct node){.life = PREPARING, .ranks = 1 + (int)random_below(8)};
    node->wanted = wanted < 0 || round_holder(&world->round, wanted) >= 0 ? -1 : wanted;
    node->seat = round_join(&world->round, wanted < 0 ? -1 : wanted, node->ranks, number == 0);
}

static void leave(struct world *world, struct node *node)
{
    bool training = node->life == TRAINING;
    bool silently = random_below(2);
    round_depart(&world->round, node->seat, silently ? DEPARTURE_UNSURE : DEPARTURE_CLEAN);
    node->life = training ? LEAVING : ABSENT;
    if (training && !silently)
        return;
    /* Only an elastic job's nodes keep to a lease. */
    node->ranks_until = terms_elastic(&world->terms) ? world->now + random_below(LEASE) : INFINITY;
    node->life = training ? CUT_OFF : ABSENT;
    round_vacate(&world->round, node->seat, world->now + LEASE);
}

static void act(struct world *world, struct node *node)
{
    struct round *round = &world->round;
    unsigned chance = random_below(100);
    if (node->life == ABSENT || (node->life == CUT_OFF && !has_ranks(world, node))) {
        join(world, node);
    } else if (node->life == LEAVING) {
        round_vacate(round, node->seat, 0);
        node->life = ABSENT;
    } else if (node->life != CUT_OFF && chance < 4 && (node != world->nodes || !random_below(20))) {
        leave(world, node);
    } else if (node->life == PREPARING) {
        round_ready(round, node->seat);
        node->life = WAITING;
    } else if (node->life == TRAINING && round->phase == ROUND_STOPPING) {
        round_swept(round, node->seat);
        node->life = SWEPT;
    } else if (node->life == TRAINING && chance < 8) {
        world->failed |= round_alarm(round);
    }
}

static void check_start(struct world *world)
{
    const struct round *round = &world->round;
    const struct node *by_rank[NODES] = {0};
    for (struct node *node = world->nodes; node < world->nodes + NODES; node++) {
        ck_assert_msg(!has_ranks(world, node), "round %d began beside ranks of round %d",
                      round->number, node->round);
        const struct seat *seat = &round->seats[node->seat];
        if (node->life != WAITING || seat->state != SEAT_MEMBER)
            continue;
        ck_assert(seat->rank >= 0 && seat->rank < round->nodes && !by_rank[seat->rank]);
        ck_assert(node->wanted < 0 || node->wanted >= round->nodes || node->wanted == seat->rank);
        by_rank[seat->rank] = node;
        node->life = TRAINING;
        node->round = round->number;
    }
    int ranks = 0;
    for (int rank = 0; rank < round->nodes; rank++) {
        ck_assert(by_rank[rank] && round->seats[by_rank[rank]->seat].first_rank == ranks);
        ranks += by_rank[rank] ? by_rank[rank]->ranks : 0;
    }
    ck_assert_int_eq(ranks, round->world_size);
    ck_assert(round->nodes >= world->terms.least && round->nodes <= world->terms.most);
    ck_assert(world->nodes[0].life == TRAINING);
}

static void step(struct world *world)
{
    struct round *round = &world->round;
    for (enum round_event event; (event = round_step(round, world->now));) {
        if (event == ROUND_STARTED)
            check_start(world);
        if (event != ROUND_SWEPT)
            continue;
        world->failures +=
            round_conclude(round, world->failed, false, world->now) == SEQUEL_RESTART;
        world->failed = false;
        for (struct node *node = world->nodes; node < world->nodes + NODES; node++)
            node->life = node->life == SWEPT ? PREPARING : node->life;
    }
    ck_assert(round->restarts <= world->terms.max_restarts);
    ck_assert(!terms_elastic(&world->terms) || round->restarts == world->failures);
}

TEST(no_history_gives_two_memberships_at_once)
{
    int rounds = 0;
    FOR_SEEDS (1500) {
        struct world world = {.terms = {.is_static = random_below(4) == 0,
                                        .least = 1 + (int)random_below(4),
                                        .max_restarts = (int)random_below(6),
                                        .join_timeout = 200,
                                        .last_call = 10}};
        world.terms.most = world.terms.least + (world.terms.is_static ? 0 : (int)random_below(3));
        round_open(&world.round, &world.terms, 0);
        join(&world, world.nodes);
        for (int i = 0; i < 400 && world.round.phase != ROUND_OVER; i++) {
            world.now += random_below(3);
            act(&world, &RANDOM_ITEM(world.nodes));
            if (random_below(3))
                step(&world);
        }
        rounds += world.round.number;
        round_free(&world.round);
    }
    ck_assert_int_gt(rounds, 4000); /* or the histories were too tame to show anything */
}

TEST(the_first_round_waits_for_a_last_call_and_too_few_expire)
{
    struct terms terms = {.least = 2, .most = 3, .join_timeout = 100, .last_call = 30};
    struct round round;
    round_open(&round, &terms, 0);
    round_ready(&round, round_join(&round, -1, 1, true));
    round_ready(&round, round_join(&round, -1, 1, false));
    ck_assert(round_step(&round, 90) == ROUND_NOTHING && round_step(&round, 119) == ROUND_NOTHING);
    ck_assert(round_step(&round, 120) == ROUND_STARTED);
    ck_assert(round_depart(&round, 1, DEPARTURE_CLEAN) == LOSS_REFORMS);
    round_vacate(&round, 1, 0);
    round_swept(&round, 0);
    ck_assert(round_step(&round, 130) == ROUND_SWEPT);
    ck_assert(round_conclude(&round, true, false, 130) == SEQUEL_REFORM && round.restarts == 0);
    round_ready(&round, 0);
    ck_assert(round_step(&round, 229) == ROUND_NOTHING && round_step(&round, 231) == ROUND_EXPIRED);
    round_free(&round);
}

static void open_full(struct round *round, const struct terms *terms, int nodes)
{
    round_open(round, terms, 0);
    for (int i = 0; i < nodes; i++)
        round_ready(round, round_join(round, -1, 1, i == 0));
    ck_assert(round_step(round, 0) == ROUND_STARTED);
}

TEST(a_fixed_job_waits_for_a_node_only_at_the_price_of_one_restart)
{
    for (int budget = 0; budget < 2; budget++) {
        struct terms terms = {.least = 4, .most = 4, .max_restarts = budget};
        struct round round;
        open_full(&round, &terms, 5);
        ck_assert(round_depart(&round, 1, DEPARTURE_CLEAN) == LOSS_REFORMS && !round.restarts);
        ck_assert(round_depart(&round, 2, DEPARTURE_CLEAN) == (budget ? LOSS_REFORMS : LOSS_FATAL));
        ck_assert(round_depart(&round, 3, DEPARTURE_CLEAN) != LOSS_FATAL);
        ck_assert_int_eq(round.restarts, budget);
        round_free(&round);
    }
}

TEST(no_restart_waits_for_a_node_that_has_finished_and_left)
{
    struct terms terms = {.least = 2, .most = 2, .max_restarts = 3};
    struct round round;
    open_full(&round, &terms, 2);
    round.seats[1].finished = true;
    ck_assert(round_depart(&round, 1, DEPARTURE_CLEAN) == LOSS_HARMLESS);
    round_vacate(&round, 1, 0);
    round_swept(&round, 0);
    ck_assert(round_conclude(&round, true, false, 0) == SEQUEL_NONE);
    round_free(&round);
}

TEST(a_check_is_not_stopped_for_a_newcomer)
{
    for (int once = 0; once < 2; once++) {
        struct terms terms = {.least = 2, .most = 3, .once = once};
        struct round round;
        open_full(&round, &terms, 2);
        round_ready(&round, round_join(&round, -1, 1, false));
        ck_assert(round_step(&round, 1) == (once ? ROUND_NOTHING : ROUND_GROWS));
        round_free(&round);
    }
}
