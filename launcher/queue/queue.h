/* One waiter's part in this host's queue, which has no daemon.
 *
 * Only the first waiter watches the reservations and asks the driver. It calls those whose turn has
 * come, and they look for themselves. Every other waiter sleeps on a connection to the one before
 * it, and takes over when no earlier one is left. So many waiters cost little more than one. */
#pragma once

#include "launcher/queue/calls.h"
#include "launcher/queue/snapshot.h"

struct queue {
    struct ticket own; /* the caller fills in who it is and what it needs */
    bool joined;
    int ticket_fd;
    char *published;
    struct calls calls;
    size_t place, length; /* when it last read the queue; the place counts from 0 */
    bool leads;
    uint32_t follows; /* unless it leads, the job that it is connected to */
    uint64_t checksum;
    struct strv owners;
    double changed_at, looked_at, read_due; /* by loop_now */
};

/* Decides this waiter's standing, whether or not it has joined, and calls others if it leads. */
struct queue_standing queue_look(struct queue *queue, struct snapshot *snapshot);
/* Shows queue->own to the others, and joins the first time. `queue` must then stay in place. */
void queue_publish(struct queue *queue);
/* Returns when it is time to look again, at a stop signal, at Ctrl-Z or at `deadline`; or with
 * false, once `is_over`. */
bool queue_sleep(struct queue *queue, double deadline, bool (*is_over)(void *), void *context);
/* Takes one that has not joined. */
void queue_leave(struct queue *queue);
