#include "health/ranks/hung_rank.h"

#include "health/ranks/python_stack.h"

#define MOST_GROUPS 6

static char *describe_place(const struct rank_state *rank, const json_t *fewest)
{
    struct text text = {0};
    const char *collective = rank_state_waits_in(rank, fewest);
    if (!rank->running)
        text_printf(&text, "already ended");
    else if (rank->suspended)
        text_printf(&text, "paused by a signal");
    else if (rank_state_raised(rank))
        text_printf(&text, "raised %.80s, but has not exited",
                    field_text(rank_state_exception(rank), "type"));
    else if (!rank->beating)
        text_printf(&text, "%s",
                    rank->exiting
                        ? "exiting"
                        : "no stack: not in a process group, or not started directly by gpulaunch");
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

struct places {
    struct strv words;
    size_t *first; /* for each rank, the first that is where it is */
    size_t count;  /* of different places */
};

static struct places places_of(const struct rank_state *ranks, size_t count)
{
    struct places places = {.first = xcalloc(count, sizeof(size_t))};
    json_auto_t *fewest = rank_state_fewest_launched(ranks, count);
    json_auto_t *firsts = json_object();
    for (size_t i = 0; i < count; i++) {
        AUTO_FREE char *place = describe_place(&ranks[i], fewest);
        strv_add(&places.words, place);
        if (!json_object_get(firsts, place))
            json_object_set_new_nocheck(firsts, place, json_integer((json_int_t)i));
        places.first[i] = (size_t)field_int(firsts, place);
    }
    places.count = json_object_size(firsts);
    return places;
}

static void places_free(struct places *places)
{
    strv_free(&places->words);
    free(places->first);
}

/* Higher is likelier. A rank that has ended may have timed out waiting. */
static int suspicion(const struct rank_state *rank, const json_t *fewest)
{
    if (!rank->running)
        return rank->status == 0;
    if (rank->exception || rank->exiting)
        return 0;
    if (rank->suspended || (rank->beating && !rank->answered))
        return 3;
    return rank_state_waits_in(rank, fewest) ? 0 : 2;
}

static const struct rank_state *most_suspect(const struct rank_state *ranks, size_t count)
{
    json_auto_t *fewest = rank_state_fewest_launched(ranks, count);
    const struct rank_state *likeliest = NULL;
    int most = 0;
    bool alike = count > 1;
    for (size_t i = 0; i < count; i++) {
        int level = suspicion(&ranks[i], fewest);
        alike &=
            !i || (level == most && !(ranks[i].touched && ranks[i].moved_at != ranks[0].moved_at));
        if (level > most || (level && level == most && ranks[i].moved_at < likeliest->moved_at &&
                             ranks[i].touched)) {
            most = level;
            likeliest = &ranks[i];
        }
    }
    return alike ? NULL : likeliest; /* naming one would be a guess */
}

/* All wait, but one in another collective than the rest: it has skipped theirs. */
static const struct rank_state *odd_one_out(const struct rank_state *ranks, size_t count)
{
    __attribute__((cleanup(places_free))) struct places places = places_of(ranks, count);
    size_t apart = 0;
    size_t last = 0;
    for (size_t i = 0; i < count; i++)
        if (places.first[i])
            apart++, last = i;
    if (places.count != 2 || (apart != 1 && apart != count - 1))
        return NULL;
    const struct rank_state *odd = &ranks[apart == 1 ? last : 0];
    return odd->running ? odd : NULL;
}

const struct rank_state *hung_rank_find(const struct rank_state *ranks, size_t count)
{
    const struct rank_state *likeliest = most_suspect(ranks, count);
    return likeliest || count < 3 ? likeliest : odd_one_out(ranks, count);
}

void hung_rank_describe_stacks(struct text *text, const struct rank_state *ranks, size_t count)
{
    __attribute__((cleanup(places_free))) struct places places = places_of(ranks, count);
    AUTO_FREE int *numbers = xcalloc(count, sizeof *numbers);
    const struct rank_state *hung = hung_rank_find(ranks, count);
    for (size_t i = 0, groups = 0; i < count; i++) {
        if (places.first[i] != i ||
            (++groups > MOST_GROUPS && !(hung && places.first[hung - ranks] == i)))
            continue;
        size_t size = 0;
        for (size_t j = i; j < count; j++)
            if (places.first[j] == i)
                numbers[size++] = ranks[j].rank;
        text_printf(text, "\nrank%s ", plural(size));
        text_add_numbers(text, numbers, size);
        text_printf(text, ": %s", places.words.items[i]);
    }
    if (places.count > MOST_GROUPS)
        text_printf(text, "\nthe ranks are at %zu different places in all", places.count);
}
