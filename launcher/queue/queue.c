#include "launcher/queue/queue.h"

#include "base/abstract_socket.h"
#include "base/conn.h"
#include "launcher/gpus/query.h"
#include "launcher/process/supervisor.h"

#define WAITER_NAME "waiter/%08x"
#define CALL_PING "p"
#define CALL_LOOK "l"
#define MOST_CALLERS 64

/* In seconds. The kernel has no event for the release of a socket's name, and NVML has none for the
 * end of a job, so the leader must look for both. */
#define POLL_EVERY 0.1
#define SOONEST_LOOK 0.25 /* at the driver, which alone knows of jobs that are not ours */
#define LATEST_LOOK 3
/* The others look by themselves this seldom, in case the leader sees the GPUs differently. */
#define SECONDS_FOR_EACH_WAITER 10
#define LONGEST_PING 60
#define SECONDS_TO_ANSWER_A_CALL 5
/* Waiters that answer, but neither start nor give way, are passed after this time. */
#define LONGEST_BEHIND (SECONDS_TO_KEEP + 60)

/* A connection to another waiter. */
struct call {
    struct conn conn;
    uint32_t job;
    double answer_due; /* INFINITY if no answer is awaited */
};

/* Times are by loop_now. */
static struct {
    struct ticket own;
    struct queue_standing standing; /* at the last look */
    size_t place, length;           /* the same; the place counts from 0 */
    uint64_t earlier;               /* the same: a checksum of the tickets before this one */
    char *published;                /* the name of the ticket; NULL unless the job has joined */
    int ticket_fd;
    struct conn_server callers;
    bool look_asked;
    struct call **calls;
    size_t call_count;
    struct call *ahead; /* to the waiter that this one follows; NULL if it leads */
    struct strv owners; /* the sockets that said who had reserved what, at the last look */
    double looked_at, changed_at, behind_since, ping_due, next_call_to_all;
} queue = {.ticket_fd = -1};

/* A GPU beyond the first QUEUE_GPUS has no bit, and so is not kept for anyone. */
static uint64_t bit_of(const struct inventory *inventory, const struct gpu *gpu)
{
    if (!gpu || gpu - inventory->items >= QUEUE_GPUS)
        return 0;
    return 1ULL << (gpu - inventory->items);
}

/* Jobs inside a job share that job's GPUs, so they have a queue of their own. */
static uint32_t find_view(const struct inventory *inventory, const struct reservations *reserved)
{
    AUTO_TEXT struct text seen = {0};
    FOR_EACH (reservation, *reserved)
        if (reservation->inherited && !seen.length)
            text_printf(&seen, "%s", reservation->job);
    FOR_EACH (gpu, *inventory)
        text_printf(&seen, "/%s", gpu->uuid);
    return text_checksum(text_get(&seen)) & TICKET_LAST_VIEW;
}

struct snapshot snapshot_take(const struct inventory *inventory, char *const *env)
{
    AUTO_STRV struct strv names = {0};
    abstract_list(&names, "", 0);
    struct reservations reserved = reservations_parse(&names, env);
    uint32_t view = find_view(inventory, &reserved);
    struct snapshot snapshot = {inventory, reserved, view, tickets_parse(&names, view),
                                .facts.now = clock_read(CLOCK_REALTIME)};
    struct queue_facts *facts = &snapshot.facts;
    FOR_EACH (reservation, reserved) {
        if (!*reservation->job || reservation->inherited)
            continue;
        tickets_remove(&snapshot.tickets, (uint32_t)strtoul(reservation->job, NULL, 16));
        const struct gpu *gpu = inventory_find(inventory, reservation->uuid);
        uint64_t bit = bit_of(inventory, gpu);
        *APPEND(facts->holdings, facts->holding_count) =
            (struct holding){reservation->user, bit, !bit};
        if (!bit)
            continue;
        double *oldest = &facts->reserved_since[gpu - inventory->items];
        double since = facts->now - reservation->age;
        if (*oldest <= 0 || since < *oldest)
            *oldest = since;
    }
    for (size_t i = 0; i < inventory->count && i < QUEUE_GPUS; i++) {
        int64_t room = gpu_room(&inventory->items[i], &reserved);
        if (room == GPU_ROOM_IDLE)
            facts->idle |= 1ULL << i;
        else
            facts->room_mib[i] = (unsigned)(room >> 20);
    }
    return snapshot;
}

unsigned snapshot_own_gpus(const struct snapshot *snapshot)
{
    struct holding held = queue_holding(&snapshot->facts, geteuid());
    return count_gpus(held.gpus) + held.unseen;
}

void snapshot_free(struct snapshot *snapshot)
{
    reservations_free(&snapshot->reserved);
    tickets_free(&snapshot->tickets);
    free(snapshot->facts.holdings);
}

static void on_call(struct conn *conn)
{
    struct text *calls = &conn->channel.unread;
    if (strstr(text_get(calls), CALL_LOOK)) {
        queue.look_asked = true;
        queue.changed_at = loop_now();
    }
    text_free(calls);
    conn_write(conn, "a", 1);
}

static void on_answer(struct conn *conn)
{
    text_free(&conn->channel.unread);
    ((struct call *)conn)->answer_due = INFINITY;
}

static const struct conn_kind incoming = {sizeof(struct conn), .most_unsent = 1024,
                                          .received = on_call, .most_conns = MOST_CALLERS,
                                          .any_user = true};
static const struct conn_kind outgoing = {sizeof(struct call), .received = on_answer};

/* Returns NULL if that waiter does not listen. */
static struct call *call(uint32_t job, const char *byte)
{
    struct call *made = NULL;
    FOR_ARRAY (open, queue.calls, queue.call_count)
        if ((*open)->job == job)
            made = *open;
    if (!made) {
        made = conn_open(abstract_connect(make_label(WAITER_NAME, job).text), &outgoing, NULL);
        if (!made)
            return NULL;
        made->job = job;
        made->answer_due = INFINITY;
        *APPEND(queue.calls, queue.call_count) = made;
    }
    conn_write(&made->conn, byte, 1);
    made->answer_due = fmin(made->answer_due, loop_now() + SECONDS_TO_ANSWER_A_CALL);
    return made;
}

/* Keeps only the calls that await an answer, and the one to the waiter ahead. */
static void hang_up(void)
{
    for (size_t i = queue.call_count; i-- > 0;) {
        struct call *made = queue.calls[i];
        if (made->conn.ended || (isinf(made->answer_due) && made != queue.ahead)) {
            conn_close(&made->conn);
            queue.calls[i] = queue.calls[--queue.call_count];
        }
    }
}

/* Calls a waiter. If it is frozen, as by SIGSTOP, docker pause or scontrol suspend, this marks it
 * as suspended and returns NULL. */
static struct call *reach(struct tickets *tickets, struct ticket *other, const char *byte)
{
    struct call *made = call(other->job, byte);
    if (made && loop_now() < made->answer_due)
        return made;
    other->flags |= TICKET_SUSPENDED;
    /* A container or a Slurm job is frozen as a whole, and its waiters must not each take a
     * timeout. */
    if (made && loop_now() >= queue.next_call_to_all) {
        queue.next_call_to_all = loop_now() + LONGEST_PING;
        FOR_EACH (ticket, *tickets)
            call(ticket->job, CALL_PING);
    }
    return NULL;
}

/* Follows the nearest earlier waiter that can act. If there is none, this one leads. */
static void find_place(struct tickets *tickets)
{
    size_t place = tickets_put(tickets, &queue.own);
    /* Each earlier waiter may keep GPUs in its turn, so the time restarts whenever one moves on. */
    uint64_t earlier = 0;
    FOR_ARRAY (ticket, tickets->items, place)
        earlier += (uint64_t)ticket->job + ticket->since;
    if (earlier != queue.earlier || !queue.standing.is_behind)
        queue.behind_since = loop_now();
    queue.earlier = earlier;
    queue.place = place;
    queue.length = tickets->count;
    bool has_followed = queue.ahead;
    hang_up();
    queue.ahead = NULL;
    while (!queue.ahead && place > 0) {
        struct ticket *other = &tickets->items[--place];
        if (loop_now() > queue.behind_since + LONGEST_BEHIND)
            other->flags |= TICKET_SUSPENDED;
        if (!ticket_is_aside(other))
            queue.ahead = reach(tickets, other, CALL_PING);
    }
    if (has_followed && !queue.ahead) /* the next waiter then learns that it must ping more often */
        conn_close_all(&queue.callers);
    if (queue.ahead && !queue.published) /* the leader may not know the jobs that this one awaits */
        call(tickets->items->job, CALL_LOOK);
}

static bool is_outdated(const struct ticket *ticket, const struct queue_standing *standing)
{
    struct ticket renewed = queue_renew(*ticket, standing);
    return renewed.flags != ticket->flags || renewed.since != ticket->since ||
           renewed.slow != ticket->slow;
}

/* Decides all standings, and calls the waiters that are in the way, to learn whether they are
 * frozen. The leader also tells others to look. Returns false if one is frozen, which changes the
 * standings. */
static bool decide_and_call(struct snapshot *snapshot)
{
    AUTO_FREE struct queue_standing *standings = queue_decide(&snapshot->tickets, &snapshot->facts);
    queue.standing = standings[queue.place];
    bool leads = queue.published && !queue.ahead;
    size_t count = leads ? queue.length : queue.place;
    for (size_t i = 0; i < count; i++) {
        struct ticket *other = &snapshot->tickets.items[i];
        if (i == queue.place || other->flags & TICKET_SUSPENDED)
            continue;
        bool has_turn = standings[i].turn <= TURN_NEXT;
        bool must_look = leads && (has_turn || is_outdated(other, &standings[i]));
        bool matters = must_look || has_turn || standings[i].keeps;
        if (matters && !reach(&snapshot->tickets, other, must_look ? CALL_LOOK : CALL_PING))
            return false;
    }
    return true;
}

/* A name that can be bound is no longer held. This test costs next to nothing. */
static bool any_job_has_ended(void)
{
    FOR_EACH (owner, queue.owners) {
        AUTO_CLOSE int fd = abstract_bind(*owner);
        if (fd >= 0)
            return true;
    }
    return false;
}

enum turn queue_ask(struct gpu_survey *survey, struct snapshot *snapshot,
                    const struct sharing_config *sharing, struct error *err)
{
    struct ticket *own = &queue.own;
    own->usable = 0;
    FOR_EACH (gpu, survey->usable)
        own->usable |= bit_of(snapshot->inventory, *gpu);
    own->count = (unsigned)MIN(survey->needed, count_gpus(own->usable));
    own->min_free_mib = (unsigned)fmin(ceil((double)sharing->min_free / 0x1p20), TICKET_MOST_MIB);
    own->max_gpus = (unsigned)MIN(sharing->max_gpus, TICKET_MOST_GPUS);
    if (own->view != snapshot->view) /* the visible GPUs changed, so its bit mask is stale */
        own->slow = 0;
    own->view = snapshot->view;
    own->flags &= TICKET_KEEPING; /* it is no longer absent */

    if (queue.ahead || any_job_has_ended())
        queue.changed_at = loop_now();
    find_place(&snapshot->tickets);
    while (!decide_and_call(snapshot))
        ;
    queue.looked_at = queue.ping_due = loop_now();
    strv_free(&queue.owners);
    FOR_EACH (reservation, snapshot->reserved)
        if (*reservation->job)
            strv_add(&queue.owners, reservation->owner_name);

    enum turn turn = queue.standing.turn;
    AUTO_GPU_SET struct gpu_set available = survey->available;
    survey->available = (struct gpu_set){0};
    FOR_EACH (gpu, available)
        if (turn == TURN_NOW && !(bit_of(snapshot->inventory, *gpu) & ~queue.standing.allowed))
            gpu_set_add(&survey->available, *gpu);
    if (turn == TURN_AT_MOST)
        error_set(
            err, EXIT_SETUP, "the job needs %zu GPU%s; your jobs have %u, and --max-gpus is %d",
            survey->needed, plural(survey->needed), snapshot_own_gpus(snapshot), sharing->max_gpus);
    else if (available.count >= survey->needed)
        error_set(err, EXIT_SETUP,
                  "the free GPUs go first to the jobs that waited longer: %zu %s ahead of this "
                  "one; gpulaunch ps shows the queue",
                  queue.place, queue.place == 1 ? "is" : "are");
    return turn;
}

void queue_arrive(const char *job_id)
{
    queue.own.arrived = (uint64_t)(clock_read(CLOCK_REALTIME) * 1000);
    queue.own.user = geteuid();
    queue.own.job = (uint32_t)strtoul(job_id, NULL, 16);
}

static void publish(void)
{
    struct ticket shown = queue.own;
    if (loop_is_paused())
        shown.flags |= TICKET_SUSPENDED;
    AUTO_FREE char *name = ticket_name(&shown);
    if (same_text(name, queue.published))
        return;
    int old = queue.ticket_fd; /* it is closed second, so that there is always a ticket */
    queue.ticket_fd = abstract_bind(name);
    close_at(&old);
    set_text(&queue.published, name);
    conn_close_all(&queue.callers); /* so that they read the queue again */
}

size_t queue_join(bool absent)
{
    if (!queue.published) {
        conn_listen(&queue.callers, abstract_bind(make_label(WAITER_NAME, queue.own.job).text),
                    &incoming, NULL);
        supervisor_on_pause = publish;
    }
    queue.own = queue_renew(queue.own, &queue.standing);
    if (absent)
        queue.own.flags = TICKET_ABSENT;
    publish();
    return queue.place + 1;
}

void queue_leave(void)
{
    supervisor_on_pause = NULL;
    close_at(&queue.ticket_fd);
    free_at(&queue.published);
    queue.own.flags = 0;
    conn_server_close(&queue.callers);
    queue.ahead = NULL;
    while (queue.call_count)
        conn_close(&queue.calls[--queue.call_count]->conn);
}

/* These two return when it is time to look at the GPUs. Each must run again by `ping_due`. */
static double lead(void)
{
    queue.ping_due = loop_now() + POLL_EVERY;
    if (any_job_has_ended())
        return queue.looked_at + POLL_EVERY;
    /* It looks more often after a change: a killed job's memory is freed after its reservation. */
    double pause = fmin((queue.looked_at - queue.changed_at) / 2, LATEST_LOOK);
    return queue.looked_at + fmax(SOONEST_LOOK, pause);
}

static double follow(void)
{
    if (loop_now() >= queue.ping_due) {
        call(queue.ahead->job, CALL_PING);
        queue.ping_due = loop_now() + fmin((double)queue.place, LONGEST_PING);
    }
    if (queue.ahead->conn.ended)
        return queue.looked_at + POLL_EVERY;
    return fmin(queue.ahead->answer_due,
                queue.looked_at + (SECONDS_FOR_EACH_WAITER * (double)queue.length));
}

bool queue_sleep(double deadline)
{
    if (queue.ahead || loop_is_paused()) /* the leader keeps the GPUs started for all */
        query_release_driver();
    double until = fmin(deadline, queue.ahead ? follow() : lead());
    if (queue.look_asked || loop_is_paused() || loop_now() >= until) {
        queue.look_asked = false;
        return false;
    }
    loop_sleep(fmin(until, queue.ping_due));
    return true;
}
