#include "health/ranks/evidence.h"

void groups_add(json_t *groups, const char *text, const struct evidence *all,
                const struct rank *rank)
{
    if (!json_object_get(groups, text))
        json_object_set_new_nocheck(groups, text, json_array());
    json_array_append_new(json_object_get(groups, text), json_integer(rank - all->first));
}

static const struct rank *member_of(const json_t *group, size_t i, const struct evidence *all)
{
    return &all->first[json_integer_value(json_array_get(group, i))];
}

const struct rank *groups_odd_one(json_t *groups, const struct evidence *all)
{
    const struct rank *odd = NULL;
    bool has_majority = false;
    const char *words;
    json_t *group;
    json_object_foreach (groups, words, group) {
        if (json_array_size(group) == 1)
            odd = member_of(group, 0, all);
        else
            has_majority = true;
    }
    return has_majority && json_object_size(groups) == 2 ? odd : NULL;
}

void groups_describe(struct text *text, const char *opening, json_t *groups,
                     const struct evidence *all, size_t most, const struct rank *named)
{
    size_t count = 0;
    const char *words;
    json_t *group;
    json_object_foreach (groups, words, group) {
        AUTO_NUMBERS struct numbers numbers = {0};
        bool is_shown = count++ < most;
        for (size_t i = 0; i < json_array_size(group); i++) {
            const struct rank *rank = member_of(group, i, all);
            numbers_add(&numbers, rank->number);
            is_shown |= rank == named;
        }
        if (is_shown) {
            text_printf(text, "%s", opening);
            text_add_list(text, "rank", &numbers);
            text_printf(text, ": %s", words);
        }
    }
}

bool counters_are_old(const struct rank *rank)
{
    return rank->sample.silent ||
           (!rank->alive && !rank->process.status && rank->hook.phase != RANK_EXITING);
}

static json_t *counters_of(const struct rank *rank, const char *kind, bool at_end)
{
    if (at_end && rank->hook.last_counters)
        return json_object_get(rank->hook.last_counters, kind);
    return rank_counters(rank, kind);
}

/* Sets `queued` or `blocking`. Counters that are old put no other rank ahead. */
static void compare_groups(struct rank_list ranks, bool on_nccl, bool at_end)
{
    const char *kind = on_nccl ? "nccl" : "blocking";
    json_auto_t *fewest = json_object();
    json_auto_t *most = json_object();
    const char *key;
    json_t *value;
    FOR_RANKS (rank, ranks) {
        json_object_foreach (counters_of(rank, kind, at_end), key, value) {
            json_int_t own = json_integer_value(value);
            json_int_t least = field_int(fewest, key);
            if (own > field_int(most, key))
                json_object_set(most, key, value);
            if (!counters_are_old(rank) && (least < 0 || own < least))
                json_object_set(fewest, key, value);
        }
    }
    FOR_RANKS (rank, ranks) {
        struct standing standing = {0};
        json_object_foreach (counters_of(rank, kind, at_end), key, value) {
            json_int_t own = json_integer_value(value);
            json_int_t least = field_int(fewest, key);
            standing.ahead |= least >= 0 && own > least;
            standing.behind |= own < field_int(most, key);
        }
        if (on_nccl)
            rank->queued = standing;
        else
            rank->blocking = standing;
    }
}

/* The position of the other rank in "SOURCE>DESTINATION", or -1. */
static json_int_t peer_in(const char *key, int own, const json_t *positions)
{
    AUTO_STRV struct strv ends = strv_split(key, ">");
    if (ends.count != 2)
        return -1;
    return field_int(positions, ends.items[strtol(ends.items[0], NULL, 10) == own]);
}

static void compare_pairs(struct rank_list ranks, bool at_end)
{
    json_auto_t *positions = json_object();
    FOR_RANKS (rank, ranks)
        json_object_set_new(positions, make_label("%d", rank->hook.group.rank).text,
                            json_integer(rank - ranks.first));
    FOR_RANKS (rank, ranks) {
        const char *key;
        json_t *value;
        json_object_foreach (counters_of(rank, "pairs", at_end), key, value) {
            json_int_t position = peer_in(key, rank->hook.group.rank, positions);
            if (position < 0)
                continue;
            struct rank *peer = &ranks.first[position];
            const json_t *peers = json_object_get(counters_of(peer, "pairs", at_end), key);
            if (json_integer_value(value) > json_integer_value(peers)) {
                rank->queued.ahead |= !counters_are_old(peer);
                peer->queued.behind = true;
            }
        }
    }
}

/* Sets the standings, and returns whether any rank has a group on NCCL. */
static bool compare(struct rank_list ranks, bool at_end)
{
    bool any_queued = false;
    FOR_RANKS (rank, ranks)
        any_queued |= json_object_size(counters_of(rank, "nccl", at_end)) > 0;
    compare_groups(ranks, true, at_end);
    compare_groups(ranks, false, at_end);
    if (any_queued)
        compare_pairs(ranks, at_end);
    FOR_RANKS (rank, ranks) {
        rank->any.ahead = rank->queued.ahead || rank->blocking.ahead;
        rank->any.behind = rank->queued.behind || rank->blocking.behind;
        if (at_end)
            rank->at_end = rank->any;
    }
    return any_queued;
}

/* The only rank whose count differs, in a group of all ranks; or NULL. */
static const struct rank *find_odd_count(const struct evidence *all, const char *key)
{
    json_auto_t *counts = json_object();
    FOR_RANKS (rank, *all) {
        json_int_t own = field_int(rank_counters(rank, "nccl"), key);
        if (own < 0 || counters_are_old(rank))
            return NULL;
        groups_add(counts, make_label("%lld", own).text, all, rank);
    }
    return groups_odd_one(counts, all);
}

/* If all ranks made their calls in one order, the first or the last of them would not be both ahead
 * and behind. */
static const struct rank *find_out_of_order(const struct evidence *all)
{
    const char *key;
    json_t *value;
    json_object_foreach (rank_counters(all->first, "nccl"), key, value) {
        const struct rank *odd = find_odd_count(all, key);
        if (odd && odd->queued.ahead && odd->queued.behind)
            return odd;
    }
    return NULL;
}

static const char *find_call(const struct rank *rank)
{
    if (rank_failed_in_call(rank))
        return stack_collective(json_object_get(rank->hook.exception, "frames"));
    return rank->sample.silent ? NULL : stack_collective(rank->hook.stack);
}

struct evidence evidence_of(struct rank_list ranks, enum moment moment)
{
    struct evidence all = {ranks.first, ranks.end, .count = (size_t)(ranks.end - ranks.first)};
    FOR_RANKS (rank, ranks) {
        rank->alive = rank->process.running || (moment == MOMENT_OF_STOP && rank->stopped);
        rank->call = find_call(rank);
        /* On NCCL, the host also stands in these two while it only computes. */
        rank->in_call = rank->call && !is_one_of(rank->call, "backward DistributedDataParallel");
        all.any_pairs |= counters_of(rank, "pairs", true) != NULL;
        int port = rank->hook.group.port;
        int first_port = ranks.first->hook.group.port;
        all.separate_jobs |= port > 0 && first_port > 0 && port != first_port;
    }
    all.any_queued_at_end = compare(ranks, true);
    all.any_queued = compare(ranks, false);
    all.out_of_order = find_out_of_order(&all);
    return all;
}
