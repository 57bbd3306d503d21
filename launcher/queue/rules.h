/* The queue of --wait: its entries, and who may start. These rules do no I/O, so seeded tests cover
 * histories that would take hours.
 *
 * There is no daemon and no file to repair. Each waiter has a ticket, which is the name of an
 * abstract socket. Every user can read it, and the kernel removes it when the waiter dies:
 *
 *     q/VIEW/ARRIVED/UID/JOB/COUNT/USABLE/MIN_FREE/MAX_GPUS/SINCE/SLOW/FLAGS      in hexadecimal
 *
 * Each waiter decides for itself, by the same rules. Only reservations exclude other jobs, so a
 * waiter with old facts can break the order, but cannot book a GPU twice.
 *
 * A waiter may take only GPUs that no earlier waiter could use. One that needs more than are free
 * keeps the free ones, so that short jobs cannot starve it. If that has not helped after
 * SECONDS_TO_KEEP, it marks the GPUs that are still in use as slow. No waiter keeps anything while
 * it needs a slow GPU, and a GPU is slow until its job ends.
 *
 * A set of GPUs has one bit for each position in the inventory. */
#pragma once

#include "base/text.h"

#define TICKET_PREFIX "q/"
#define QUEUE_GPUS 64
#define SECONDS_TO_KEEP 600
/* The largest values with which the name fits a socket's address. */
#define TICKET_LAST_VIEW 0xfffff
#define TICKET_MOST_MIB 0xffffff
#define TICKET_MOST_GPUS 0xfff

enum ticket_flag {
    TICKET_KEEPING = 1, /* GPUs have been kept for it since `since` */
    TICKET_SUSPENDED = 2,
    TICKET_ABSENT = 4, /* free GPUs would not help it now, as when its driver fails */
};

struct ticket {
    uint32_t view;    /* waiters that see the same GPUs have the same, and form one queue */
    uint64_t arrived; /* Unix time in milliseconds */
    uid_t user;
    uint32_t job;
    unsigned count;
    uint64_t usable;                 /* it needs `count` of these */
    unsigned min_free_mib, max_gpus; /* 0 for none */
    uint32_t since;                  /* Unix time at which it began to keep GPUs, or set `slow` */
    uint64_t slow;                   /* these stayed in use for as long as others may be kept */
    unsigned flags;
};

struct tickets {
    struct ticket *items;
    size_t count;
};

#define AUTO_TICKETS __attribute__((cleanup(tickets_free)))

char *ticket_name(const struct ticket *ticket);
/* Whether it is suspended or absent. */
bool ticket_is_aside(const struct ticket *ticket);
/* The tickets of one view, in their order. `names` are of any sockets, and are not trusted. */
struct tickets tickets_parse(const struct strv *names, uint32_t view);
/* Adds it at its place, or replaces the ticket of the same job. Returns the place, from 0. */
size_t tickets_put(struct tickets *tickets, const struct ticket *ticket);
void tickets_remove(struct tickets *tickets, uint32_t job);
void tickets_free(struct tickets *tickets);

/* GPUs that a user's jobs have reserved. */
struct holding {
    uid_t user;
    uint64_t gpus;
    unsigned unseen; /* how many more, which are not in this inventory */
};

struct queue_facts {
    double now; /* Unix time */
    uint64_t idle;
    unsigned room_mib[QUEUE_GPUS];     /* of a GPU in use, for --min-free */
    double reserved_since[QUEUE_GPUS]; /* of its oldest reservation, or 0 */
    struct holding *holdings;
    size_t holding_count;
};

enum turn {
    TURN_NOW,
    TURN_NEXT,    /* GPUs will be left for it when earlier waiters have taken theirs */
    TURN_LATER,   /* it keeps what it could use */
    TURN_SLOW,    /* it needs a slow GPU, so others may pass it */
    TURN_AT_MOST, /* held by its own --max-gpus */
    TURN_ASIDE,   /* suspended or absent */
};

struct queue_standing {
    enum turn turn;
    uint64_t allowed; /* with TURN_NOW, those from which it picks */
    bool is_behind;   /* earlier waiters are all that stops it */
    bool keeps;       /* it is the first that keeps some GPU which others could take now */
    uint64_t slow;    /* its own marks that still hold */
    double decided_at;
};

/* Returns one standing for each ticket. The caller frees them. */
struct queue_standing *queue_decide(const struct tickets *tickets, const struct queue_facts *facts);
/* The ticket that a waiter with this standing must show. */
struct ticket queue_renew(struct ticket ticket, const struct queue_standing *standing);
/* The sum of that user's holdings. */
struct holding queue_holding(const struct queue_facts *facts, uid_t user);

static inline unsigned count_gpus(uint64_t gpus)
{
    return (unsigned)__builtin_popcountll(gpus);
}
