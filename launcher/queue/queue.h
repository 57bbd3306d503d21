/* This launcher's place in the host's queue. launcher/queue/rules.h says who may start.
 *
 * Each question to the driver starts a helper and NVML, which 500 waiters cannot afford. So only
 * the first waiter, the leader, watches the reservations and asks the driver. It calls those whose
 * turn has come, and they look for themselves. Every other waiter sleeps on a connection to the one
 * before it, looks when that ends, and leads when no earlier one is left.
 *
 * Each waiter listens on the abstract socket "waiter/JOB", and answers whatever it gets with one
 * byte. One that does not answer is frozen, and blocks nobody. Any user can call, and the most that
 * a call can do is cause a look at the GPUs. */
#pragma once

#include "launcher/gpus/allocation.h"
#include "launcher/queue/rules.h"

#define AUTO_SNAPSHOT __attribute__((cleanup(snapshot_free)))

/* The reservations and the queue of this host at one moment, as the rules take them. */
struct snapshot {
    const struct inventory *inventory;
    struct reservations reserved;
    uint32_t view;
    struct tickets tickets; /* of that view, without jobs that have just got their GPUs */
    struct queue_facts facts;
};

struct snapshot snapshot_take(const struct inventory *inventory, char *const *env);
/* How many GPUs this user's jobs have reserved. */
unsigned snapshot_own_gpus(const struct snapshot *snapshot);
void snapshot_free(struct snapshot *snapshot);

/* Notes the time of the launch, which decides the job's place whenever it joins the queue. */
void queue_arrive(const char *job_id);
/* Leaves in the survey only the GPUs that the queue lets this job take, whether or not it has
 * joined. If the queue is why those are too few, it says so in `err`. Returns the job's turn. */
enum turn queue_ask(struct gpu_survey *survey, struct snapshot *snapshot,
                    const struct sharing_config *sharing, struct error *err);
/* Shows the job's ticket, as the last queue_ask left it, and returns its place, from 1. An `absent`
 * job keeps its place, and blocks nobody. */
size_t queue_join(bool absent);
/* Sleeps for one turn of the loop. Returns false instead when it is time to look at the GPUs, after
 * Ctrl-Z, and at `deadline`. */
bool queue_sleep(double deadline);
/* The job need not have joined. */
void queue_leave(void);
