#include "health/performance/straggler.h"

/* Fewer steps prove nothing. One step that takes more than this part of the looks is a pause, such
 * as a checkpoint, and is left out. */
#define LEAST_STEPS 16
#define MOST_IN_A_STEP (LOOKS_KEPT / LEAST_STEPS)
/* For the sign test, the square of the standard deviations that count as beyond chance. */
#define SURELY_BEHIND 14
#define SURELY_ELSEWHERE 11
/* A rank that launches less than this part of the reference's collectives has another role. */
#define SAME_PACE 0.8
#define WAITING 0

static int64_t count_at(const json_t *row, size_t index)
{
    return json_integer_value(json_array_get(row, index)) & ((1LL << 48) - 1);
}

void looks_add(struct looks *looks, const json_t *rows)
{
    size_t i;
    const json_t *row;
    json_array_foreach (rows, i, row) {
        const char *text = or_empty(json_string_value(json_array_get(row, 3)));
        struct look look = {count_at(row, 0), count_at(row, 1), count_at(row, 2),
                            (uint32_t)count_at(row, 3), ""};
        /* The instants go back when a rank learns the endpoint's clock. */
        while (looks->count && looks->items[looks->count - 1].instant >= look.instant)
            looks->count--;
        /* A pause must not push out the steps before it. */
        if (looks->count > MOST_IN_A_STEP &&
            looks->items[looks->count - MOST_IN_A_STEP - 1].step == look.step)
            continue;
        if (*text)
            look.place = text_checksum(text) | 1;
        snprintf(look.text, sizeof look.text, "%s", text);
        if (looks->count == LOOKS_KEPT)
            memmove(looks->items, looks->items + 1, --looks->count * sizeof look);
        *APPEND(looks->items, looks->count) = look;
    }
}

json_t *looks_to_json(const struct looks *looks)
{
    json_t *rows = json_array();
    FOR_EACH (look, *looks)
        json_array_append_new(rows, json_pack("[IIII]", (json_int_t)look->instant,
                                              (json_int_t)look->launched, (json_int_t)look->step,
                                              (json_int_t)look->place));
    return rows;
}

void looks_free(struct looks *looks)
{
    free_at(&looks->items);
    looks->count = 0;
}

/* The looks at two ranks from the instants that both have. */
struct pairs {
    struct pair {
        const struct look *own, *peer;
        bool ends_step;
    } items[LOOKS_KEPT];
    size_t count, steps;
};

static void pair_up(struct pairs *pairs, const struct looks *own, const struct looks *peers)
{
    pairs->count = pairs->steps = 0;
    size_t at = 0;
    size_t step_began = 0;
    FOR_EACH (look, *own) {
        while (at < peers->count && peers->items[at].instant < look->instant)
            at++;
        if (at < peers->count && peers->items[at].instant == look->instant)
            pairs->items[pairs->count++] = (struct pair){look, &peers->items[at], false};
        if (look + 1 < own->items + own->count && look[1].step == look->step)
            continue;
        if (pairs->count - step_began > own->count / LEAST_STEPS)
            pairs->count = step_began;
        if (pairs->count > step_began) {
            pairs->items[pairs->count - 1].ends_step = true;
            pairs->steps++;
        }
        step_began = pairs->count;
    }
}

struct looks looks_median(const struct looks *all, size_t count)
{
    const struct looks *fullest = all;
    FOR_ARRAY (looks, all, count)
        if (looks->count > fullest->count)
            fullest = looks;
    AUTO_FREE struct standing {
        double lead;
        struct looks looks;
    } *order = xcalloc(count + 1, sizeof *order);
    size_t known = 0;
    FOR_ARRAY (looks, all, count) {
        struct pairs pairs;
        pair_up(&pairs, looks, fullest);
        FOR_EACH (pair, pairs)
            order[known].lead +=
                (double)(pair->own->launched - pair->peer->launched) / (double)pairs.count;
        if (pairs.count)
            order[known++].looks = *looks;
    }
    qsort(order, known, sizeof *order, compare_doubles);
    return order[known / 2].looks;
}

/* How much more of the time the rank is at `place` than its peer, or with NULL, behind it. It is 0
 * if a sign test over the steps allows for chance. Looks within a step are not independent. */
static double excess(const struct pairs *pairs, const uint32_t *place, double sure)
{
    int sum = 0;
    int in_step = 0;
    int signs = 0;
    int steps = 0;
    FOR_EACH (pair, *pairs) {
        const struct look *own = pair->own;
        const struct look *peer = pair->peer;
        if (place)
            in_step += (own->place == *place) - (peer->place == *place);
        else
            in_step += (own->launched < peer->launched) - (own->launched > peer->launched);
        if (!pair->ends_step || !in_step)
            continue;
        sum += in_step;
        signs += in_step > 0 ? 1 : -1;
        steps++;
        in_step = 0;
    }
    bool is_sure = signs * sum > 0 && signs * signs >= sure * steps;
    return is_sure ? sum / (double)pairs->count : 0;
}

struct delay straggler_judge(const struct looks *own, const struct looks *reference, int ranks)
{
    struct pairs pairs;
    pair_up(&pairs, own, reference);
    if (pairs.steps < LEAST_STEPS)
        return (struct delay){.share = -1};
    /* On NCCL the reference draws ahead at first, until its queue of kernels is full. */
    struct pair from = pairs.items[pairs.count / 2];
    struct pair to = pairs.items[pairs.count - 1];
    double launches = (double)(to.peer->launched - from.peer->launched);
    if (launches <= 0 || (double)(to.own->launched - from.own->launched) < SAME_PACE * launches)
        return (struct delay){.share = -1};

    /* The more ranks there are, the more often one of them is behind by chance. */
    double behind = excess(&pairs, NULL, SURELY_BEHIND + (2 * log(MAX(ranks, 1))));
    if (behind <= 0)
        return (struct delay){0};
    double at_lines = 0;
    struct delay largest = {0};
    FOR_EACH (pair, pairs) {
        const struct pair *first = pairs.items;
        while (first->own->place != pair->own->place)
            first++;
        if (first < pair || pair->own->place == WAITING)
            continue;
        double more = fmax(0, excess(&pairs, &pair->own->place, SURELY_ELSEWHERE));
        at_lines += more;
        if (more > largest.share)
            largest = (struct delay){more, pair->own->text};
    }
    double waits_less = -excess(&pairs, &(uint32_t){WAITING}, SURELY_ELSEWHERE);
    double share = fmin(behind, fmax(at_lines, waits_less));
    return (struct delay){share, largest.share > share / 4 ? largest.place : NULL};
}
