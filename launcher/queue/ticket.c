#include "launcher/queue/ticket.h"

#include <inttypes.h>

enum { FIELD_COUNT = 11 };

char *ticket_name(const struct ticket *ticket)
{
    return xformat(TICKET_PREFIX "%x/%" PRIx64 "/%x/%08x/%x/%" PRIx64 "/%x/%x/%x/%" PRIx64 "/%x",
                   ticket->view, ticket->arrived, ticket->user, ticket->job, ticket->count,
                   ticket->usable, ticket->min_free_mib, ticket->max_gpus, ticket->since,
                   ticket->slow, ticket->flags);
}

static bool parse(struct ticket *ticket, const char *name)
{
    uint64_t fields[FIELD_COUNT];
    for (size_t i = 0; i < FIELD_COUNT; i++) {
        size_t length = strspn(name, "0123456789abcdef");
        if (!length || name[length] != (i + 1 < FIELD_COUNT ? '/' : '\0'))
            return false;
        fields[i] = strtoull(name, NULL, 16);
        name += length + 1;
    }
    *ticket = (struct ticket){.view = (uint32_t)fields[0],
                              .arrived = fields[1],
                              .user = (uid_t)fields[2],
                              .job = (uint32_t)fields[3],
                              .count = (unsigned)fields[4],
                              .usable = fields[5],
                              .min_free_mib = (unsigned)fields[6],
                              .max_gpus = (unsigned)fields[7],
                              .since = (uint32_t)fields[8],
                              .slow = fields[9],
                              .flags = (unsigned)fields[10]};
    return ticket->count <= (unsigned)__builtin_popcountll(ticket->usable);
}

bool ticket_is_before(const struct ticket *ticket, const struct ticket *other)
{
    return ticket->arrived != other->arrived ? ticket->arrived < other->arrived
                                             : ticket->job < other->job;
}

struct tickets tickets_parse(const struct strv *names, uint32_t view)
{
    struct tickets tickets = {0};
    struct ticket ticket;
    for (size_t i = 0; i < names->count; i++)
        if (parse(&ticket, names->items[i]) && ticket.view == view)
            tickets_put(&tickets, &ticket); /* a job has two while it replaces its own */
    return tickets;
}

size_t tickets_put(struct tickets *tickets, const struct ticket *ticket)
{
    tickets_remove(tickets, ticket->job);
    size_t place = tickets->count;
    (void)APPEND(tickets->items, tickets->count);
    for (; place && ticket_is_before(ticket, &tickets->items[place - 1]); place--)
        tickets->items[place] = tickets->items[place - 1];
    tickets->items[place] = *ticket;
    return place;
}

void tickets_remove(struct tickets *tickets, uint32_t job)
{
    for (size_t i = 0; i < tickets->count; i++) {
        if (tickets->items[i].job == job) {
            memmove(tickets->items + i, tickets->items + i + 1,
                    (--tickets->count - i) * sizeof *tickets->items);
            return;
        }
    }
}

void tickets_free(struct tickets *tickets)
{
    free(tickets->items);
    *tickets = (struct tickets){0};
}
