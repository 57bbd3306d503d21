/* A waiter's entry in the queue. It is the name of an abstract socket, so every user can read it,
 * and the kernel removes it when the waiter dies:
 *
 *     q/VIEW/ARRIVED/UID/JOB/COUNT/USABLE/MIN_FREE/MAX_GPUS/SINCE/SLOW/FLAGS      in hexadecimal
 *
 * A set of GPUs has one bit for each position in the inventory. */
#pragma once

#include "base/strv.h"

#define TICKET_PREFIX "q/"
#define QUEUE_GPUS 64
/* The largest values with which the name fits a socket's address. */
#define TICKET_LAST_VIEW 0xfffff
#define TICKET_MOST_MIB 0xffffff
#define TICKET_MOST_GPUS 0xfff

enum ticket_flag {
    TICKET_KEEPING = 1, /* GPUs have been kept for it since `since` */
    TICKET_SUSPENDED = 2,
    TICKET_ABSENT = 4, /* GPUs here would not help: its other nodes must wait, or NVML fails */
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

/* With TICKET_PREFIX. */
char *ticket_name(const struct ticket *ticket);
bool ticket_is_before(const struct ticket *ticket, const struct ticket *other);
/* The tickets of one view, in their order. `names` lack the prefix, and any user can make them. */
struct tickets tickets_parse(const struct strv *names, uint32_t view);
/* Adds it at its place, or replaces the ticket of the same job. Gives the place, from 0. */
size_t tickets_put(struct tickets *tickets, const struct ticket *ticket);
void tickets_remove(struct tickets *tickets, uint32_t job);
void tickets_free(struct tickets *tickets);
