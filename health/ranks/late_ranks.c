#include "health/ranks/late_ranks.h"

#include "health/ranks/places.h"

struct rank_list {
    struct rank_state *states;
    size_t count;
};

static int calls_of(const struct rank_state *rank)
{
    return (int)fmax(0, fmin(INT_MAX, (double)field_int(rank->forming, "call")));
}

static const json_t *group_of(const struct rank_state *rank)
{
    return json_object_get(rank->forming, "group");
}

int late_ranks_waiting_in(const struct rank_state *rank)
{
    return rank->running && rank->beating && group_of(rank) ? calls_of(rank) : 0;
}

static bool has_number(const json_t *numbers, int number)
{
    for (size_t i = 0; i < json_array_size(numbers); i++)
        if (json_integer_value(json_array_get(numbers, i)) == number)
            return true;
    return false;
}

static bool is_member(const json_t *group, int rank)
{
    const json_t *runs = json_object_get(group, "ranks");
    for (size_t i = 0; i < json_array_size(runs); i++) {
        int first;
        int last;
        int step;
        if (json_unpack(json_array_get(runs, i), "[iii]", &first, &last, &step) == 0 &&
            first >= 0 && step > 0 && rank >= first && rank <= last && (rank - first) % step == 0)
            return true;
    }
    return !json_is_array(runs);
}

/* Then we do not know which of our ranks its groups have. */
static bool script_numbers_ranks(const struct all_ranks *all)
{
    for (const struct rank_state *rank = all->states; rank < all->states + all->count; rank++)
        if (late_ranks_waiting_in(rank) &&
            (rank->group.rank != rank->rank || rank->group.world_size != (int)all->count))
            return true;
    return false;
}

static const struct rank_state *earliest_waiter(const struct all_ranks *all, int after)
{
    const struct rank_state *first = NULL;
    for (const struct rank_state *rank = all->states; rank < all->states + all->count; rank++)
        if (late_ranks_waiting_in(rank) > after && (!first || calls_of(rank) < calls_of(first)))
            first = rank;
    return first;
}

/* One that waits for the same group under a higher number will never meet the others. */
static bool is_late_for(const struct rank_state *rank, const struct rank_state *waiter)
{
    return calls_of(rank) < calls_of(waiter) ||
           (late_ranks_waiting_in(rank) && json_equal(group_of(rank), group_of(waiter)));
}

static void add_ranks(struct text *text, struct rank_list list)
{
    AUTO_FREE int *numbers = xcalloc(list.count, sizeof *numbers);
    for (size_t i = 0; i < list.count; i++)
        numbers[i] = list.states[i].rank;
    text_printf(text, "rank%s ", plural(list.count));
    text_add_numbers(text, numbers, list.count);
}

static json_t *describe(const struct all_ranks *all, struct rank_list waiting,
                        struct rank_list late, const char *name, int call)
{
    AUTO_TEXT struct text text = {0};
    add_ranks(&text, waiting);
    text_printf(&text, " %s waiting in %.40s for ", waiting.count == 1 ? "is" : "are", name);
    add_ranks(&text, late);
    bool one_host = all->node_count > 1;
    const struct rank_state *ahead = NULL;
    for (const struct rank_state *rank = late.states; rank < late.states + late.count; rank++) {
        one_host &= strcmp(rank->host, late.states[0].host) == 0;
        ahead = late_ranks_waiting_in(rank) > call ? rank : ahead;
    }
    if (one_host)
        text_printf(&text, " on %s", late.states[0].host);
    late.states[0].is_child = false; /* or the other ranks would seem not to have reported */
    places_describe(&text, late.states, late.count, NULL);
    if (ahead)
        text_printf(&text,
                    "\nnext: rank %d has created more groups than rank %d; call new_group on every "
                    "rank in the same order, also on those that are not in the group",
                    ahead->rank, waiting.states[0].rank);
    return json_pack("{so si}", "report", encode_text(text.data), "call", call);
}

json_t *late_ranks_report(const struct all_ranks *all)
{
    int after = (int)fmax(0, all->nodes[0].late_call);
    const struct rank_state *first = earliest_waiter(all, after);
    const json_t *group = first ? group_of(first) : NULL;
    const json_t *absent = all->nodes[0].store_absent;
    int call = first ? calls_of(first) : 1;
    bool store_knows = call == 1 && after == 0 && json_array_size(absent);
    if ((!first && !store_knows) || script_numbers_ranks(all))
        return json_object();
    AUTO_FREE struct rank_state *waiting = xcalloc(all->count, sizeof *waiting);
    AUTO_FREE struct rank_state *late = xcalloc(all->count, sizeof *late);
    size_t waiting_count = 0;
    size_t late_count = 0;
    for (const struct rank_state *rank = all->states; rank < all->states + all->count; rank++) {
        bool by_hook = first && rank->has_hook;
        if (!is_member(group, rank->rank) || (!by_hook && !store_knows))
            continue;
        if (by_hook ? late_ranks_waiting_in(rank) == call : !has_number(absent, rank->rank))
            waiting[waiting_count++] = *rank;
        else if (!by_hook || is_late_for(rank, first))
            late[late_count++] = *rank;
    }
    if (!waiting_count || !late_count)
        return json_pack("{si}", "call", call);
    return describe(all, (struct rank_list){waiting, waiting_count},
                    (struct rank_list){late, late_count},
                    first ? field_text(group, "name") : "init_process_group", call);
}
