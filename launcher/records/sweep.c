#include "launcher/records/sweep.h"

#define SECONDS_TO_JOIN 60
#define SECONDS_BETWEEN_JOBS 10 /* of a loop that runs them one after another */

/* A job, among those of its name in the order of their launches. A job that replaces no other makes
 * a new place, and the first place of a sweep stands for that sweep. */
struct entry {
    struct record *job; /* it comes first, so that first_launched_first sorts entries */
    struct entry *sweep, *place;
    struct record *holder; /* the last job that took this place; NULL if it is not one */
};

static double end_of(const struct record *job)
{
    if (record_is_live(job))
        return INFINITY;
    return fmax(job->ended, job->last_seen);
}

/* Until when another launch joins this job's sweep. */
static double open_until(const struct record *job)
{
    /* A job that is lost may have run until its record was due again. */
    double unseen = job->last_seen > 0 ? RECORD_REWRITE_SECONDS : SECONDS_BETWEEN_JOBS;
    return fmax(job->created + SECONDS_TO_JOIN, end_of(job) + unseen);
}

bool sweep_same_command(const struct strv *a, const struct strv *b)
{
    bool is_same = a->count == b->count;
    for (size_t i = a->count; is_same && i-- > 0;)
        is_same = same_text(a->items[i], b->items[i]);
    return is_same;
}

/* The place of the job that `later` is a rerun of; NULL if there is none, or none yet. */
static struct entry *find_repeated(const struct entry *entry, const struct entry *later)
{
    for (; entry < later; entry++)
        if (same_text(entry->job->id, later->job->repeats))
            return entry->place;
    return NULL;
}

/* The place in `sweep` that `later` takes, or NULL. Jobs that run at the same time never replace
 * each other: they may differ in their variables or their seeds. */
static struct entry *find_place(struct entry *entries, struct entry *sweep,
                                const struct entry *later)
{
    const struct entry *repeated = find_repeated(entries, later);
    struct entry *found = NULL;
    for (struct entry *place = sweep; place < later; place++) {
        const struct record *holder = place->holder;
        if (!holder || place->sweep != sweep || end_of(holder) > later->job->created)
            continue;
        bool is_same = sweep_same_command(&holder->command, &later->job->command) &&
                       same_text(holder->folder, later->job->folder);
        if (repeated ? place != repeated : !is_same)
            continue;
        if (holder->state != JOB_SUCCEEDED)
            return place;
        if (!found)
            found = place;
    }
    return found;
}

/* The sweep of the jobs from `first` to `end`, which were launched together. */
static struct entry *find_sweep(struct entry *entries, struct entry *first, const struct entry *end)
{
    bool only_repeats = first > entries;
    for (const struct entry *entry = first; entry < end; entry++) {
        const struct entry *repeated = find_repeated(entries, entry);
        if (repeated)
            return repeated->sweep;
        only_repeats = only_repeats && find_place(entries, first[-1].sweep, entry);
    }
    return only_repeats ? first[-1].sweep : first;
}

static void assign_places(struct entry *entries, size_t count)
{
    for (struct entry *next = entries, *end = entries; end < entries + count;) {
        for (double until = next->job->created; end < entries + count && end->job->created <= until;
             end++)
            until = fmax(until, open_until(end->job));
        for (struct entry *sweep = find_sweep(entries, next, end); next < end; next++) {
            struct entry *taken = find_place(entries, sweep, next);
            next->sweep = sweep;
            next->place = taken ? taken : next;
            next->place->holder = next->job;
        }
    }
}

struct selection sweep_members(const struct selection *all, const struct record *member)
{
    AUTO_FREE struct entry *entries = xcalloc(all->count, sizeof *entries);
    size_t count = 0;
    FOR_EACH (job, *all)
        if (same_text((*job)->name, member->name))
            entries[count++].job = *job;
    qsort(entries, count, sizeof *entries, first_launched_first);
    assign_places(entries, count);
    const struct entry *own = entries;
    while (own->job != member)
        own++;
    struct selection members = {0};
    FOR_ARRAY (place, entries, count)
        if (place->holder && place->sweep == own->sweep)
            selection_add(&members, place->holder);
    return members;
}

struct record *sweep_latest(const struct records *records, const char *name)
{
    AUTO_SELECTION struct selection named = records_named(records, name);
    struct record *last = NULL;
    FOR_EACH (job, named)
        if (!last || (*job)->created > last->created)
            last = *job;
    return last;
}

struct selection sweep_read(struct records *records, struct error *err)
{
    const char *name = or_empty(records->typed.items[0]);
    records_read(records, 0);
    const struct record *last = sweep_latest(records, name);
    if (last)
        return sweep_members(&records->all, last);
    error_set(err, EXIT_USAGE,
              "you have no job named '%.100s'; give the --name of a sweep, which gpulaunch ps "
              "lists",
              name);
    return (struct selection){0};
}
