/* Who may start. These rules do no I/O, and all waiters apply them to the same facts.
 *
 * A waiter may take only GPUs that no earlier waiter could use. One that needs more than are free
 * keeps the free ones, so that short jobs cannot starve it. If that has not helped after
 * SECONDS_TO_KEEP, it marks the GPUs that are still in use as slow. No waiter keeps anything while
 * it needs a slow GPU, and a GPU is slow until its job ends. */
#pragma once

#include "launcher/queue/ticket.h"

#define SECONDS_TO_KEEP 600

/* The GPUs that one user's jobs have reserved. */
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

/* One standing for each ticket. The caller frees them. */
struct queue_standing *queue_decide(const struct tickets *tickets, const struct queue_facts *facts);
/* The ticket that a waiter with this standing must show. */
struct ticket queue_renew(struct ticket ticket, const struct queue_standing *standing);
struct holding queue_holding(const struct queue_facts *facts, uid_t user);

static inline unsigned count_gpus(uint64_t gpus)
{
    return (unsigned)__builtin_popcountll(gpus);
}
