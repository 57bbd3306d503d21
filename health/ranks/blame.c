#include "health/ranks/blame.h"

#define BARRIER "barrier"
#define DESTROY "destroy_process_group"

/* The ranks that meet one condition. */
struct found {
    size_t count, idle_count;
    const struct rank *last, *last_idle;
    bool any_active; /* one runs, and has not been idle for long */
};

struct search {
    const struct evidence *all;
    bool anyone_waits, anyone_in_call, anyone_timed_out;
    bool waiters_are_a_group; /* a process group has just the ranks that wait */
    struct found paused, raised, silent, lagging, elsewhere, elsewhere_and_behind;
    struct found finished, leaving, hiding;
};

static bool is_idle(const struct rank *rank)
{
    return rank->sample.suspended || (rank->load.idle > 1 && !rank->load.busy);
}

static void add_if(struct found *found, const struct rank *rank, bool condition)
{
    if (!condition)
        return;
    found->count++;
    found->last = rank;
    found->any_active |= rank->alive && rank->load.idle < SECONDS_IDLE;
    if (is_idle(rank)) {
        found->idle_count++;
        found->last_idle = rank;
    }
}

static const struct rank *only_one(struct found found)
{
    return found.count == 1 ? found.last : NULL;
}

static struct hang awaited(struct found found)
{
    const struct rank *who = found.idle_count == 1 ? found.last_idle : only_one(found);
    return (struct hang){HANG_AWAITED, who, .deadlock = !found.any_active};
}

static bool timed_out(const struct rank *rank)
{
    return rank->nccl_error || exception_secondary_error(rank->hook.exception) ||
           (!rank->alive && rank->process.status);
}

static bool waits(const struct evidence *all, const struct rank *rank)
{
    bool blocks = rank->in_call || (rank->call && !all->any_queued);
    return blocks || rank->queued.ahead || timed_out(rank);
}

/* If a collective hangs, a rank that waits for its result launches fewer than the rest. */
static bool has_unfinished(const struct rank *rank)
{
    const json_t *crash = rank->hook.crash;
    bool by_watchdog = rank->aborted_by || (crash && !field_bool(crash, "in_main"));
    return (by_watchdog && timed_out(rank)) || field_bool(rank->recorded, "pending");
}

static bool lags_on_nccl(const struct search *search, const struct rank *rank, bool is_bystander)
{
    bool waits_for_peer = rank->queued.ahead || (rank->in_call && rank->blocking.ahead) ||
                          same_text(rank->call, BARRIER);
    bool recorder_tells = json_object_get(rank->recorded, "pending");
    bool may_wait = has_unfinished(rank) || (!recorder_tells && rank_may_wait_for_gpu(rank));
    if (rank->sample.silent || waits_for_peer || may_wait)
        return false;
    if (rank->queued.behind)
        return !counters_are_old(rank) || search->anyone_timed_out;
    /* The peers wait in a gloo group, or for a new communicator, which nothing counts yet. */
    bool is_elsewhere = rank->alive && !rank->in_call && !rank_spins(rank);
    if (!search->anyone_in_call || !is_elsewhere || is_bystander)
        return false;
    return rank->blocking.behind || is_idle(rank) || rank_queued(rank) <= 0;
}

/* Whether it is behind only on blocking collectives, and is in a call that may also compute, as a
 * rank that is stuck in the backward pass is. */
static bool lags_inside_a_call(const struct rank *rank)
{
    bool only_behind = rank->blocking.behind && !rank->blocking.ahead;
    return rank->call && !rank->in_call && only_behind && !rank_counters(rank, "pairs");
}

static void classify(struct search *search, const struct rank *rank)
{
    const struct rank_hook *hook = &rank->hook;
    /* The others wait among themselves, in a group that this rank is not in. */
    bool is_bystander = search->waiters_are_a_group && !rank->any.behind;
    bool lags = search->all->any_queued ? lags_on_nccl(search, rank, is_bystander)
                                        : lags_inside_a_call(rank);
    add_if(&search->lagging, rank, lags);
    add_if(&search->hiding, rank, hook->handling && !exception_secondary_error(hook->handling));
    if (!rank->alive) {
        add_if(&search->finished, rank, !rank->process.status && !is_bystander);
        return;
    }
    add_if(&search->paused, rank, rank->sample.suspended);
    add_if(&search->raised, rank, rank_raised(rank) && !exception_secondary_error(hook->exception));
    add_if(&search->leaving, rank, rank_is_leaving(rank));
    if (rank->sample.silent) {
        /* Its counters are old, but if even they are ahead, it waits for another rank. */
        add_if(&search->silent, rank, !rank->queued.ahead);
        return;
    }
    bool place_is_known = hook->stack || hook->answered || !hook->beating;
    bool is_elsewhere = place_is_known && !waits(search->all, rank) && !is_bystander;
    add_if(&search->elsewhere, rank, is_elsewhere);
    add_if(&search->elsewhere_and_behind, rank, is_elsewhere && rank->blocking.behind);
}

static struct found find_lagging(const struct search *search)
{
    if (search->all->any_queued || !search->anyone_waits || !search->elsewhere.count)
        return search->lagging;
    struct found behind = search->elsewhere_and_behind;
    behind.any_active = search->elsewhere.any_active;
    return behind.count ? behind : search->elsewhere;
}

/* A rank may wait for the silent one, and so lag too. If it is idle, it does not wait on NCCL. */
static struct hang weigh_silence(const struct search *search, struct found lagging)
{
    struct hang hang = awaited(search->silent);
    if (lagging.count && search->all->any_queued) {
        if (lagging.idle_count)
            hang.who = awaited(lagging).who;
        if (hang.who && !is_idle(hang.who))
            hang.who = NULL;
    }
    hang.deadlock &= !lagging.any_active;
    return hang;
}

/* Sends and receives differ by nature, and an asynchronous handle does not show its kind. */
static bool is_comparable(const char *call)
{
    return !contains_any(call, "send|recv") && !starts_with(call, "wait");
}

/* No rank is elsewhere. One that waits in another collective than the rest has skipped theirs. */
static struct hang compare_waits(const struct search *search)
{
    const struct evidence *all = search->all;
    bool on_nccl = all->any_queued;
    json_auto_t *calls = json_object();
    struct hang hang = {HANG_UNKNOWN, .all_blocked = true};
    bool all_idle = true;
    bool all_ahead = true;
    bool equal = true;
    bool barrier_is_ahead = false;   /* then the others have just not come to it yet */
    bool barrier_is_awaited = false; /* unless they wait for a call that it has left out */
    FOR_RANKS (rank, *all) {
        struct standing standing = on_nccl ? rank->queued : rank->blocking;
        bool in_barrier = same_text(rank->call, BARRIER);
        /* On NCCL only a barrier blocks the host, so other calls do not tell two waits apart. */
        bool call_counts = in_barrier || (rank->in_call && !on_nccl);
        const char *call = call_counts ? rank->call : "";
        bool is_known = rank->hook.counters && (rank->hook.stack || rank->hook.exception);
        if (!is_known || !is_comparable(call))
            return (struct hang){0};
        groups_add(calls, call, all, rank);
        hang.all_blocked &= rank->call || rank_spins(rank) || timed_out(rank);
        hang.unfinished |= has_unfinished(rank) || timed_out(rank) || rank->in_call;
        all_idle &= rank->load.idle >= SECONDS_IDLE;
        all_ahead &= standing.ahead;
        equal &= !standing.behind || standing.ahead || has_unfinished(rank);
        barrier_is_ahead |= in_barrier && rank->any.ahead;
        barrier_is_awaited |= in_barrier && standing.behind;
    }
    bool may_come = on_nccl && barrier_is_ahead && !(barrier_is_awaited && hang.all_blocked);
    bool differ = json_object_size(calls) > 1 && !may_come;
    if (all_ahead || differ) {
        hang.kind = HANG_DIFFERENT;
        hang.who = groups_odd_one(calls, all);
        hang.unfinished = false;
        /* Ranks that wait on gloo sleep, and those that wait on NCCL spin. */
        if (on_nccl)
            hang.deadlock = hang.all_blocked || differ;
        else
            hang.deadlock = hang.all_blocked && all_idle;
        return hang;
    }
    bool has_every_rank = all->count > 1 && all->first->hook.group.world_size <= (int)all->count;
    bool all_wait = on_nccl || (hang.all_blocked && search->anyone_waits);
    if (equal && has_every_rank && all_wait)
        hang.kind = HANG_SAME;
    return hang;
}

/* Without collectives to go by: the rank whose heartbeat file has been still for longest. */
static const struct rank *oldest_touch(const struct evidence *all)
{
    if (all->count == 1 && !all->first->is_child)
        return all->first;
    const struct rank *oldest = NULL;
    bool alike = all->count > 1;
    FOR_RANKS (rank, *all) {
        alike &= rank->moved_at == all->first->moved_at;
        bool is_older = !oldest || rank->moved_at < oldest->moved_at;
        if (rank->alive && rank->touched && is_older)
            oldest = rank;
    }
    return alike ? NULL : oldest;
}

static bool has_ended_rightly(const struct rank *rank)
{
    bool has_ended = rank->hook.destroyed || rank_is_leaving(rank) || !rank->alive;
    bool has_error = rank->hook.exception || rank->hook.handling || timed_out(rank);
    return has_ended && !has_error;
}

/* The one rank that is still in a collective, of a group with two or more that have ended. */
static const struct rank *find_alone(const struct evidence *all)
{
    struct found ahead = {0};
    size_t behind = 0;
    FOR_RANKS (rank, *all) {
        add_if(&ahead, rank, rank->at_end.ahead);
        if (rank->at_end.ahead)
            continue;
        if (!has_ended_rightly(rank))
            return NULL;
        behind += rank->at_end.behind;
    }
    if (behind < 2 || all->any_pairs)
        return NULL;
    return only_one(ahead);
}

/* Only on sends and receives, and as it forms a group, does a rank wait outside its groups. */
static bool waiters_are_a_group(const struct evidence *all)
{
    const char *kind = all->any_queued ? "nccl" : "blocking";
    json_t *waiters_groups = NULL;
    FOR_RANKS (rank, *all) {
        if (rank->call && (!is_comparable(rank->call) || strstr(rank->call, "group")))
            return false;
        if (waits(all, rank))
            waiters_groups = rank_counters(rank, kind);
    }
    const char *key;
    json_t *value;
    json_object_foreach (waiters_groups, key, value) {
        bool matches = true;
        for (const struct rank *rank = all->first; matches && rank < all->end; rank++) {
            bool is_member = field_int(rank_counters(rank, kind), key) >= 0;
            matches = is_member == waits(all, rank);
        }
        if (matches)
            return true;
    }
    return false;
}

struct hang hang_find(const struct evidence *all)
{
    struct search search = {all, .waiters_are_a_group = waiters_are_a_group(all)};
    FOR_RANKS (rank, *all) {
        search.anyone_timed_out |= timed_out(rank);
        search.anyone_waits |= waits(all, rank);
        search.anyone_in_call |= rank->in_call;
    }
    FOR_RANKS (rank, *all)
        classify(&search, rank);

    if (search.paused.count)
        return awaited(search.paused);
    if (search.raised.count)
        return awaited(search.raised);
    if (all->separate_jobs)
        return (struct hang){0};
    const struct rank *alone = find_alone(all);
    if (alone)
        return (struct hang){HANG_ALONE, alone, .deadlock = true};
    struct found lagging = find_lagging(&search);
    if (search.silent.count && search.silent.count < all->count)
        return weigh_silence(&search, lagging);
    if (lagging.count)
        return awaited(lagging);
    if (search.anyone_waits && search.finished.count && !all->any_queued)
        return awaited(search.finished);
    if (!search.anyone_waits && search.leaving.count)
        return (struct hang){HANG_AT_EXIT, .who = only_one(search.leaving)};

    struct hang hang = compare_waits(&search);
    if (all->out_of_order && hang.all_blocked)
        hang = (struct hang){HANG_DIFFERENT, all->out_of_order, .deadlock = true};
    if (hang.kind == HANG_DIFFERENT && search.hiding.count)
        hang.who = only_one(search.hiding);
    if (hang.kind == HANG_UNKNOWN && !search.anyone_waits)
        hang.who = oldest_touch(all);
    return hang;
}

static bool destroys_world_group(const struct rank *rank)
{
    return same_text(rank->call, DESTROY) && rank->hook.left_at > 0;
}

/* Whether the rank waits, and would never join `failed` in a barrier or a destroy of its groups. */
static bool waits_elsewhere(const struct evidence *all, const struct rank *rank,
                            const struct rank *failed)
{
    bool waits_on_gloo = !all->any_queued && rank->call && !rank->load.busy;
    bool is_blocked = rank->in_call || waits_on_gloo;
    if (!is_blocked && !rank_may_wait_for_gpu(rank))
        return false;
    if (same_text(failed->call, DESTROY))
        return rank->any.ahead;
    if (destroys_world_group(rank))
        return true;
    /* gloo counts sends too, so after one to a third rank its counter proves nothing. */
    if (all->count > 2 && rank_counters(rank, "pairs") && rank_counters(rank, "blocking"))
        return false;
    /* If it is not behind the barrier, one of its calls has met that. This is a mismatch, unless
     * the call was a barrier too, which it did not wait for. */
    struct rank pair[] = {*rank, *failed};
    evidence_of((struct rank_list){pair, pair + 2}, MOMENT_NOW);
    if (!pair->any.behind)
        return !rank->hook.async_barrier;
    /* A rank that waits for its GPU may be ahead only by an asynchronous call, and come to the
     * barrier when its own kernels end. No length of the wait rules that out. */
    return pair->any.ahead && is_blocked;
}

static void add_group_keys(json_t *keys, const struct rank *rank)
{
    json_object_update(keys, rank_counters(rank, "nccl"));
    json_object_update(keys, rank_counters(rank, "blocking"));
}

const struct rank *hang_find_failed(const struct evidence *all)
{
    const struct rank *failed = NULL;
    FOR_RANKS (rank, *all)
        if (!failed && rank_hides_error(rank))
            failed = rank;
    if (!failed || !failed->call || all->separate_jobs)
        return NULL;
    json_auto_t *stuck_groups = json_object();
    FOR_RANKS (rank, *all) {
        if (!rank->alive || same_text(rank->call, failed->call) || rank_hides_error(rank))
            continue;
        if (!waits_elsewhere(all, rank, failed))
            return NULL; /* it may yet come, or be saving a checkpoint */
        add_group_keys(stuck_groups, rank);
    }
    /* We do not know the group of its clean-up. So each of its groups must have a member that waits
     * elsewhere, or the clean-up may be in that group, and only be slow. */
    size_t stuck = json_object_size(stuck_groups);
    if (!destroys_world_group(failed))
        add_group_keys(stuck_groups, failed);
    return stuck > 0 && json_object_size(stuck_groups) == stuck ? failed : NULL;
}

/* When its failure or its exit began. */
static double began(const struct rank *rank)
{
    double when = rank->process.running ? INFINITY : rank->process.ended_at;
    if (rank->hook.failed_at > 0)
        return fmin(when, rank->hook.failed_at);
    /* Having left explains an exit code, but not a signal, which may come hours later. */
    bool by_signal = rank_signal(rank) && !rank->stopped;
    if (rank->hook.left_at > 0 && !by_signal)
        return fmin(when, rank->hook.left_at);
    return when;
}

static void keep_first(const struct rank **first, const struct rank *rank)
{
    if (!*first || began(rank) < began(*first))
        *first = rank;
}

/* The first rank of each kind, or NULL. */
struct suspects {
    const struct rank *own, *secondary, *timed_out, *left;
    bool own_timed_out; /* the last error of `own` is a timeout, inside an `except` block */
};

static struct suspects find_suspects(const struct rank *first, const struct rank *end)
{
    struct suspects suspects = {0};
    for (const struct rank *rank = first; rank < end; rank++) {
        if (rank_has_left(rank))
            keep_first(&suspects.left, rank);
        if (!rank_has_failed(rank))
            continue;
        enum secondary_error error = rank_secondary_error(rank);
        if (error)
            keep_first(&suspects.secondary, rank);
        else
            keep_first(&suspects.own, rank);
        if (error == SECONDARY_TIMEOUT)
            keep_first(&suspects.timed_out, rank);
    }
    suspects.own_timed_out = suspects.own && exception_secondary_error(
                                                 suspects.own->hook.exception) == SECONDARY_TIMEOUT;
    return suspects;
}

static struct root_cause blame(enum root_cause_kind kind, const struct rank *who)
{
    return (struct root_cause){kind, .who = who};
}

static struct root_cause explain_timeout(const struct evidence *all, const struct rank *waiter)
{
    struct hang hang = hang_find(all);
    const struct rank *who = hang.who;
    if (hang.kind == HANG_ALONE)
        return (struct root_cause){RANK_WENT_ON, who, hang};
    if (!who || (hang.kind == HANG_AWAITED && rank_secondary_error(who)))
        return (struct root_cause){RANK_TIMED_OUT, waiter, {hang.kind, .unfinished = true}};
    if (who->alive || hang.kind == HANG_DIFFERENT)
        return (struct root_cause){RANK_AWAITED, who, hang};
    return blame(who->process.status ? RANK_FAILED : RANK_LEFT, who);
}

/* `needy` has lost a peer. A rank that shares no unfinished call with the others may leave at any
 * time, so those that are behind come first. The smaller set is at fault: the ranks that left, or
 * those that stayed. */
static struct root_cause explain_leaving(const struct evidence *all, const struct rank *needy)
{
    bool by_counters = false;
    FOR_RANKS (rank, *all)
        by_counters |= rank_has_left(rank) && rank->at_end.behind;
    by_counters &= all->any_queued_at_end || !all->any_pairs; /* gloo counts sends too */
    const struct rank *first = NULL;
    const struct rank *with_error = NULL;
    size_t gone = 0;
    size_t staying = 0;
    FOR_RANKS (rank, *all) {
        if (!rank_has_left(rank)) {
            staying++;
        } else if (!by_counters || rank->at_end.behind) {
            gone++;
            keep_first(&first, rank);
            if (rank->hook.exception)
                keep_first(&with_error, rank);
        }
    }
    if (with_error)
        return blame(RANK_FAILED, with_error);
    /* The stages of a pipeline finish at different times. */
    if (all->any_pairs || gone < staying)
        return blame(RANK_LEFT, first);
    if (staying == 1 && gone > 1)
        return blame(RANK_WENT_ON, needy);
    /* An extra evaluation looks like a missing batch, but has no backward pass. */
    const char *call = stack_collective(json_object_get(needy->hook.exception, "frames"));
    bool left_early = first && (!first->hook.destroyed || same_text(call, "backward"));
    if (gone == staying && left_early)
        return blame(RANK_LEFT, first);
    return blame(RANK_UNEXPLAINED, needy);
}

struct root_cause root_cause_find(const struct evidence *all)
{
    struct suspects suspects = find_suspects(all->first, all->end);
    const struct rank *left = suspects.left;
    const struct rank *secondary = suspects.secondary;
    if (suspects.own_timed_out && all->count > 1) { /* another rank may have been elsewhere */
        struct root_cause root = explain_timeout(all, suspects.own);
        if (root.kind == RANK_AWAITED && root.hang.kind == HANG_AWAITED)
            return root;
    }
    if (suspects.own || !secondary)
        return blame(RANK_FAILED, suspects.own);
    /* The peers of a rank with a mismatch may report their errors before we see its end. */
    FOR_RANKS (rank, *all)
        if (rank_secondary_error(rank) == SECONDARY_MISMATCH)
            return blame(RANK_UNEXPLAINED, rank);
    /* In a job of one rank, no error is the result of another rank's. */
    if (all->count == 1 && secondary->hook.group.world_size <= 1)
        return blame(RANK_FAILED, secondary);
    /* At a timeout gloo closes its connections, and a peer may report that first. */
    if (suspects.timed_out) {
        struct root_cause root = explain_timeout(all, suspects.timed_out);
        bool names_leaver = left && root.who == left && root.kind != RANK_TIMED_OUT;
        if (names_leaver && left->hook.left_at > 0)
            root.kind = left->hook.exception ? RANK_FAILED : RANK_LEFT;
        return root;
    }
    /* If a process exits without a message, its peers fail before we see the exit. */
    bool left_first = left && (left->hook.left_at == 0 || began(left) < began(secondary));
    if (left_first && rank_secondary_error(secondary) != SECONDARY_RERAISED)
        return explain_leaving(all, secondary);
    return blame(RANK_UNEXPLAINED, secondary);
}

struct first_failure first_failure_weigh(struct rank_list ranks)
{
    struct suspects suspects = find_suspects(ranks.first, ranks.end);
    const struct rank *own = suspects.own;
    const struct rank *first = own ? own : suspects.secondary;
    bool is_mismatch = first && rank_secondary_error(first) == SECONDARY_MISMATCH;
    struct first_failure failure = {.needs_recorder = !own && (suspects.timed_out || is_mismatch),
                                    .is_secondary = !own || suspects.own_timed_out};
    FOR_RANKS (rank, ranks) {
        const struct rank_hook *hook = &rank->hook;
        if (!rank->process.running || rank_has_failed(rank))
            continue;
        bool left_first = hook->left_at > 0 && (!first || hook->left_at < began(first));
        bool will_exit = left_first && (hook->phase == RANK_EXITING || !own);
        bool will_raise = !own && first && field_int(first->hook.exception, "rank") == rank->number;
        if (will_exit || will_raise)
            failure.delay = SECONDS_TO_EXIT;
        else if (!own && hook->beating && !hook->answered)
            failure.delay = fmax(failure.delay, SECONDS_FOR_STACKS);
    }
    return failure;
}
