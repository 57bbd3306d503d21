#include "launcher/queue/queue.h"

#include "base/abstract_socket.h"
#include "launcher/process/supervisor.h"

#define POLL_EVERY 0.1
#define PAUSE_PER_WORK 500 /* for reading all sockets' names, which is slow if there are many */
/* How often it asks the driver, which alone knows of jobs that are not ours. */
#define SOONEST_LOOK 0.25
#define LATEST_LOOK 3
#define LONGEST_PING 60
/* Others look by themselves this seldom, in case the first waiter sees the GPUs differently. */
#define SECONDS_FOR_EACH_WAITER 10
#define LONGEST_IN_THE_WAY (SECONDS_TO_KEEP + 60)
#define LONGEST_GAP 30 /* between two looks that find the same waiter in the way */

static double clamp(double value, double least, double most)
{
    return fmax(least, fmin(value, most));
}

static void on_pause(void *queue)
{
    queue_publish(queue);
}

void queue_publish(struct queue *queue)
{
    if (!queue->joined) {
        queue->joined = true;
        queue->ticket_fd = -1;
        calls_open(&queue->calls, queue->own.job);
        supervisor_on_pause(on_pause, queue);
    }
    struct ticket shown = queue->own;
    shown.flags |= loop_is_paused() ? TICKET_SUSPENDED : 0;
    AUTO_FREE char *name = ticket_name(&shown);
    if (queue->published && strcmp(name, queue->published) == 0)
        return;
    AUTO_CLOSE int old = queue->ticket_fd; /* closed second, so that there is always a ticket */
    queue->ticket_fd = abstract_bind(name);
    close_at(&old);
    free(queue->published);
    queue->published = xstrdup(name);
    calls_hang_up(&queue->calls);
}

void queue_leave(struct queue *queue)
{
    if (queue->joined)
        close_at(&queue->ticket_fd);
    queue->joined = false;
    supervisor_on_pause(NULL, NULL);
    free_at(&queue->published);
    strv_free(&queue->owners);
    calls_close(&queue->calls);
}

/* A container or a Slurm job is frozen as a whole, so all of that user's waiters are asked at once,
 * and not one after each timeout. */
static void ask_all_of(struct queue *queue, const struct tickets *tickets, uid_t user)
{
    for (const struct ticket *other = tickets->items; other < tickets->items + tickets->count;
         other++)
        if (other->user == user && other->job != queue->own.job)
            calls_send(&queue->calls, other->job, CALL_PING)->needed = true;
}

/* Marks the waiters that are frozen, or have long failed to take their turn, as suspended. */
static void set_aside(struct queue *queue, struct tickets *tickets)
{
    for (struct ticket *other = tickets->items; other < tickets->items + tickets->count; other++) {
        struct queue_peer *peer = calls_find(&queue->calls, other->job);
        if (!peer)
            continue;
        if (peer->ticket_since != other->since || loop_now() > queue->looked_at + LONGEST_GAP)
            peer->in_the_way_since = INFINITY;
        if (peer_is_silent(peer) && !peer->known_silent && !peer->is_stopped)
            ask_all_of(queue, tickets, other->user);
        peer->known_silent = peer_is_silent(peer);
        bool aside = peer->known_silent || loop_now() > peer->in_the_way_since + LONGEST_IN_THE_WAY;
        other->flags |= aside ? TICKET_SUSPENDED : 0;
        peer->needed |= aside || !isinf(peer->answer_due);
    }
    for (size_t i = 0; i < queue->calls.peer_count; i++)
        queue->calls.peers[i]->known_silent = peer_is_silent(queue->calls.peers[i]);
}

/* Connects to the nearest earlier waiter that can act; with none, this one leads. */
static void find_place(struct queue *queue, struct tickets *tickets)
{
    bool led = queue->leads;
    for (size_t i = 0; i < queue->calls.peer_count; i++)
        queue->calls.peers[i]->needed = false;
    queue->place = tickets_put(tickets, &queue->own);
    queue->length = tickets->count;
    set_aside(queue, tickets);
    queue->leads = true;
    for (size_t i = queue->place; queue->leads && i-- > 0;) {
        struct ticket *other = &tickets->items[i];
        if (other->flags & (TICKET_SUSPENDED | TICKET_ABSENT))
            continue;
        struct queue_peer *peer = calls_send(&queue->calls, other->job, CALL_PING);
        peer->needed = true;
        queue->follows = other->job;
        queue->leads = peer_is_silent(peer);
        other->flags |= queue->leads ? TICKET_SUSPENDED : 0;
    }
    if (queue->leads && !led && queue->joined)
        calls_hang_up(&queue->calls); /* the next one learns that it must ping more often */
}

static bool is_outdated(const struct ticket *ticket, const struct queue_standing *standing)
{
    struct ticket renewed = queue_renew(*ticket, standing);
    return renewed.flags != ticket->flags || renewed.since != ticket->since ||
           renewed.slow != ticket->slow;
}

/* Calls the waiters that are in the way, to learn whether they are frozen. The first waiter also
 * tells others to look. Gives false if one is found to be stopped. */
static bool call_others(struct queue *queue, struct snapshot *snapshot,
                        const struct queue_standing *standings)
{
    bool leads = queue->leads && queue->joined;
    for (size_t i = 0; i < (leads ? snapshot->tickets.count : queue->place); i++) {
        struct ticket *other = &snapshot->tickets.items[i];
        bool has_turn = standings[i].turn <= TURN_NEXT;
        bool in_the_way = has_turn || standings[i].keeps;
        bool must_look = leads && (has_turn || is_outdated(other, &standings[i]));
        struct queue_peer *peer = calls_find(&queue->calls, other->job);
        if (i == queue->place || other->flags & TICKET_SUSPENDED)
            continue;
        if (peer && !in_the_way)
            peer->in_the_way_since = INFINITY;
        if (!in_the_way && !must_look)
            continue;
        peer = calls_send(&queue->calls, other->job, must_look ? CALL_LOOK : CALL_PING);
        peer->needed = true;
        peer->ticket_since = other->since;
        if (in_the_way)
            peer->in_the_way_since = fmin(peer->in_the_way_since, loop_now());
        if (peer->is_stopped) {
            other->flags |= TICKET_SUSPENDED;
            return false;
        }
    }
    return true;
}

struct queue_standing queue_look(struct queue *queue, struct snapshot *snapshot)
{
    if (queue->own.view != snapshot->view) /* its marks are of other GPUs */
        queue->own.slow = 0;
    queue->own.view = snapshot->view;
    find_place(queue, &snapshot->tickets);
    struct ticket *own = &snapshot->tickets.items[queue->place];
    for (;;) {
        AUTO_FREE struct queue_standing *shown = queue_decide(&snapshot->tickets, &snapshot->facts);
        if (call_others(queue, snapshot, shown))
            break;
    }
    calls_drop_unneeded(&queue->calls);
    queue->looked_at = loop_now();
    if (queue->owners.count != snapshot->reserved.count)
        queue->read_due = 0;
    own->flags &= ~(unsigned)TICKET_ABSENT;
    AUTO_FREE struct queue_standing *standings = queue_decide(&snapshot->tickets, &snapshot->facts);
    return standings[queue->place];
}

/* A name that can be bound is no longer held. This costs next to nothing. */
static bool any_job_has_ended(const struct queue *queue)
{
    for (size_t i = 0; i < queue->owners.count; i++) {
        AUTO_CLOSE int fd = abstract_bind(queue->owners.items[i]);
        if (fd >= 0)
            return true;
    }
    return false;
}

static bool has_changed(struct queue *queue)
{
    if (loop_now() < queue->read_due && !any_job_has_ended(queue))
        return false;
    uint64_t before = queue->checksum;
    double began = clock_read(CLOCK_THREAD_CPUTIME_ID);
    queue->checksum = snapshot_checksum(&queue->owners);
    double work = clock_read(CLOCK_THREAD_CPUTIME_ID) - began;
    bool changed = queue->checksum != before;
    /* One change is often followed by another, as when a waiter takes the GPUs. */
    queue->read_due = loop_now() + (changed ? 0 : fmin(work * PAUSE_PER_WORK, LATEST_LOOK));
    return changed;
}

/* For the first waiter. Gives when to poll next, or 0 to look now. */
static double poll_reservations(struct queue *queue)
{
    if (has_changed(queue)) {
        queue->changed_at = loop_now();
        return 0;
    }
    /* A killed job's memory is freed a little after its reservation. */
    double look_at = queue->looked_at +
                     clamp((queue->looked_at - queue->changed_at) / 2, SOONEST_LOOK, LATEST_LOOK);
    return loop_now() >= look_at ? 0 : loop_now() + POLL_EVERY;
}

static void follow_another(struct queue *queue)
{
    AUTO_STRV struct strv names = {0};
    abstract_list(&names, TICKET_PREFIX, 0);
    AUTO_TICKETS struct tickets tickets = tickets_parse(&names, queue->own.view);
    find_place(queue, &tickets);
    calls_drop_unneeded(&queue->calls);
}

/* For the others. Gives when to act next, or 0 to look now. */
static double follow(struct queue *queue, double *pinged_at)
{
    struct queue_peer *peer = calls_find(&queue->calls, queue->follows);
    double ping_every = clamp((double)queue->place, 1, LONGEST_PING);
    if (!peer || peer->fd < 0 || peer_is_silent(peer)) {
        follow_another(queue);
        *pinged_at = loop_now();
        return queue->leads ? 0 : loop_now() + POLL_EVERY;
    }
    if (loop_now() >= *pinged_at + ping_every) {
        calls_send(&queue->calls, peer->job, CALL_PING);
        *pinged_at = loop_now();
    }
    double look_at = queue->looked_at + (SECONDS_FOR_EACH_WAITER * (double)queue->length);
    return loop_now() >= look_at ? 0
                                 : fmin(look_at, fmin(peer->answer_due, *pinged_at + ping_every));
}

bool queue_sleep(struct queue *queue, double deadline, bool (*is_over)(void *), void *context)
{
    /* The first waiter calls no absent one, since it cannot know when that could start. */
    bool watches = queue->leads || queue->own.flags & TICKET_ABSENT;
    double pinged_at = loop_now();
    double next = loop_now() + POLL_EVERY;
    while (!queue->calls.look_asked && !supervisor_stop_requests()->first && !loop_is_paused() &&
           loop_now() < deadline) {
        if (is_over(context))
            return false;
        if (!watches || loop_now() >= next)
            next = watches ? poll_reservations(queue) : follow(queue, &pinged_at);
        if (next == 0)
            break;
        loop_sleep(fmin(next, deadline));
    }
    queue->calls.look_asked = false;
    return true;
}
