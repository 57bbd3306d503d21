#include "launcher/queue/rules.h"

#include <inttypes.h>

#define TICKET_FORMAT TICKET_PREFIX "%x/%" PRIx64 "/%x/%08x/%x/%" PRIx64 "/%x/%x/%x/%" PRIx64 "/%x"

char *ticket_name(const struct ticket *ticket)
{
    return xformat(TICKET_FORMAT, ticket->view, ticket->arrived, ticket->user, ticket->job,
                   ticket->count, ticket->usable, ticket->min_free_mib, ticket->max_gpus,
                   ticket->since, ticket->slow, ticket->flags);
}

static bool parse(struct ticket *ticket, const char *name)
{
    int end = 0;
    /* NOLINTNEXTLINE(cert-err34-c): any number is valid in each field */
    sscanf(name, TICKET_FORMAT "%n", &ticket->view, &ticket->arrived, &ticket->user, &ticket->job,
           &ticket->count, &ticket->usable, &ticket->min_free_mib, &ticket->max_gpus,
           &ticket->since, &ticket->slow, &ticket->flags, &end);
    bool is_whole = end && !name[end] && consists_of(name, TICKET_PREFIX DIGITS "abcdef");
    return is_whole && ticket->count <= count_gpus(ticket->usable);
}

static int by_arrival(const void *left, const void *right)
{
    const struct ticket *a = left;
    const struct ticket *b = right;
    if (a->arrived != b->arrived)
        return a->arrived < b->arrived ? -1 : 1;
    return (a->job > b->job) - (a->job < b->job);
}

struct tickets tickets_parse(const struct strv *names, uint32_t view)
{
    AUTO_FREE struct ticket *all = xcalloc(names->count, sizeof *all);
    size_t count = 0;
    FOR_EACH (name, *names)
        if (parse(&all[count], *name) && all[count].view == view)
            count++;
    qsort(all, count, sizeof *all, by_arrival);
    struct tickets tickets = {0};
    for (size_t i = 0; i < count; i++) {
        if (!i || all[i].job != all[i - 1].job)
            *APPEND(tickets.items, tickets.count) = all[i];
        /* A job has two tickets while it replaces its own, and for longer if a child between fork
         * and exec holds the old one. The next waiter reads them only once after a Ctrl-Z. */
        tickets.items[tickets.count - 1].flags |= all[i].flags & TICKET_SUSPENDED;
    }
    return tickets;
}

size_t tickets_put(struct tickets *tickets, const struct ticket *ticket)
{
    tickets_remove(tickets, ticket->job);
    struct ticket *place = APPEND(tickets->items, tickets->count);
    for (; place > tickets->items && by_arrival(ticket, place - 1) < 0; place--)
        *place = place[-1];
    *place = *ticket;
    return (size_t)(place - tickets->items);
}

void tickets_remove(struct tickets *tickets, uint32_t job)
{
    size_t kept = 0;
    FOR_EACH (ticket, *tickets)
        if (ticket->job != job)
            tickets->items[kept++] = *ticket;
    tickets->count = kept;
}

void tickets_free(struct tickets *tickets)
{
    free(tickets->items);
}

bool ticket_is_aside(const struct ticket *ticket)
{
    return ticket->flags & (TICKET_SUSPENDED | TICKET_ABSENT);
}

/* The GPUs that it could take now, if it were alone. */
static uint64_t open_to(const struct ticket *ticket, const struct queue_facts *facts)
{
    uint64_t open = facts->idle;
    for (int i = 0; ticket->min_free_mib && i < QUEUE_GPUS; i++)
        open |= (uint64_t)(facts->room_mib[i] >= ticket->min_free_mib) << i;
    return open & ticket->usable;
}

static bool has_kept_too_long(const struct ticket *ticket, double now)
{
    return ticket->flags & TICKET_KEEPING && now >= (double)ticket->since + SECONDS_TO_KEEP;
}

static uint64_t slow_marks(const struct ticket *ticket, const struct queue_facts *facts)
{
    if (has_kept_too_long(ticket, facts->now) && !ticket_is_aside(ticket))
        return ~facts->idle;
    uint64_t slow = ticket->slow & ~facts->idle;
    for (int i = 0; slow && i < QUEUE_GPUS; i++)
        if (facts->reserved_since[i] > ticket->since) /* another job has it by now */
            slow &= ~(1ULL << i);
    return slow;
}

struct holding queue_holding(const struct queue_facts *facts, uid_t user)
{
    struct holding sum = {.user = user};
    FOR_ARRAY (holding, facts->holdings, facts->holding_count) {
        if (holding->user == user) {
            sum.gpus |= holding->gpus;
            sum.unseen += holding->unseen;
        }
    }
    return sum;
}

/* Whether new GPUs would pass its --max-gpus, once its user's earlier waiters have taken theirs. */
static bool would_pass_limit(const struct tickets *tickets, const struct queue_standing *standings,
                             size_t place, const struct holding *held)
{
    const struct ticket *ticket = &tickets->items[place];
    unsigned total = count_gpus(held->gpus) + held->unseen + ticket->count;
    if (!ticket->max_gpus)
        return false;
    for (size_t i = 0; total <= ticket->max_gpus && i < place; i++)
        if (tickets->items[i].user == ticket->user && standings[i].turn <= TURN_NEXT)
            total += tickets->items[i].count;
    return total > ticket->max_gpus;
}

static uint64_t lowest(uint64_t gpus, unsigned count)
{
    uint64_t rest = gpus;
    while (count--)
        rest &= rest - 1;
    return gpus & ~rest;
}

struct queue_standing *queue_decide(const struct tickets *tickets, const struct queue_facts *facts)
{
    struct queue_standing *standings = xcalloc(tickets->count, sizeof *standings);
    /* What the waiters so far do not leave to the next one. */
    uint64_t kept = 0;
    uint64_t claimed = 0; /* a waiter whose turn it is may pick any of these */
    uint64_t taken = 0;   /* a guess at which they will pick */
    uint64_t slow = 0;
    uint64_t open_to_any = facts->idle;
    for (size_t i = 0; i < tickets->count; i++) {
        slow |= standings[i].slow = slow_marks(&tickets->items[i], facts);
        standings[i].decided_at = facts->now;
        open_to_any |= open_to(&tickets->items[i], facts);
    }
    for (size_t i = 0; i < tickets->count; i++) {
        const struct ticket *ticket = &tickets->items[i];
        struct queue_standing *own = &standings[i];
        struct holding held = queue_holding(facts, ticket->user);
        bool at_limit = would_pass_limit(tickets, standings, i, &held);
        uint64_t open = open_to(ticket, facts);
        /* Sharing a GPU that its user already has adds none. */
        if (at_limit)
            open &= held.gpus;
        bool has_enough = count_gpus(open) >= ticket->count;
        own->turn = ticket_is_aside(ticket) ? TURN_ASIDE : TURN_AT_MOST;
        if (own->turn == TURN_ASIDE || (at_limit && !has_enough))
            continue;
        own->allowed = open & ~kept & ~claimed;
        uint64_t left = open & ~kept & ~taken;
        bool may_start = count_gpus(own->allowed) >= ticket->count;
        own->is_behind = has_enough && !may_start;
        own->turn = TURN_SLOW;
        if (count_gpus(left) >= ticket->count) {
            own->turn = may_start ? TURN_NOW : TURN_NEXT;
            taken |= lowest(left, ticket->count);
            claimed |= open;
            /* A waiter of an earlier release may go on keeping GPUs while it waits for its other
             * nodes, so nobody is told to get ready for those. */
            if (ticket->flags & TICKET_KEEPING)
                kept |= open;
        } else if (count_gpus(ticket->usable & (open | ~slow)) >= ticket->count) {
            own->turn = TURN_LATER;
            own->keeps = ticket->usable & open_to_any & ~kept & ~taken;
            kept |= ticket->usable;
        }
    }
    return standings;
}

struct ticket queue_renew(struct ticket ticket, const struct queue_standing *standing)
{
    bool was_keeping = ticket.flags & TICKET_KEEPING;
    bool expired = has_kept_too_long(&ticket, standing->decided_at);
    /* The time keeps running while a launch without --wait uses what was kept. */
    bool goes_on = was_keeping && !expired && standing->turn == TURN_LATER;
    bool keeps = standing->keeps || goes_on;
    if (expired || (keeps && !was_keeping))
        ticket.since = (uint32_t)standing->decided_at;
    ticket.slow = standing->slow;
    ticket.flags &= ~(unsigned)TICKET_KEEPING;
    if (keeps)
        ticket.flags |= TICKET_KEEPING;
    return ticket;
}
