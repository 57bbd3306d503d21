#include "launcher/queue/calls.h"

#include "base/abstract_socket.h"
#include "base/proc.h"

#define WAITER_NAME "waiter/%08x"
#define MOST_CALLERS 32

struct caller {
    struct calls *calls;
    int fd;
    struct fd_watch *watch; /* NULL for a free slot */
};

static void end_connection(int *fd, struct fd_watch **watch)
{
    loop_unwatch(watch);
    close_at(fd);
}

/* False once the other end has hung up. */
static bool receive(int fd, char *bytes, size_t size)
{
    ssize_t length = read(fd, bytes, size - 1);
    bytes[length < 0 ? 0 : length] = '\0';
    return length > 0 || (length < 0 && errno == EAGAIN);
}

static void on_call(void *context)
{
    struct caller *caller = context;
    char bytes[256];
    bool connected = receive(caller->fd, bytes, sizeof bytes);
    caller->calls->look_asked |= strchr(bytes, CALL_LOOK) != NULL;
    if (!connected || (*bytes && send(caller->fd, "a", 1, MSG_NOSIGNAL) < 0)) {
        end_connection(&caller->fd, &caller->watch);
        listener_keep_spare(&caller->calls->listener);
    }
}

static void on_connection(void *context)
{
    struct calls *calls = context;
    AUTO_CLOSE int fd = loop_accept_anyone(calls->watch, &calls->listener);
    /* With no slot free the last is reused, so that idle connections cannot shut others out. */
    struct caller *caller = calls->callers;
    while (caller->watch && caller < calls->callers + MOST_CALLERS - 1)
        caller++;
    if (fd < 0)
        return;
    if (caller->watch)
        end_connection(&caller->fd, &caller->watch);
    *caller = (struct caller){calls, fd, loop_watch(fd, on_call, caller)};
    if (caller->watch)
        take_fd(&fd);
}

void calls_open(struct calls *calls, uint32_t job)
{
    AUTO_FREE char *name = xformat(WAITER_NAME, job);
    calls->listener = listener_open(abstract_bind(name));
    calls->callers = xcalloc(MOST_CALLERS, sizeof *calls->callers);
    if (listen(calls->listener.fd, 128) == 0)
        calls->watch = loop_watch(calls->listener.fd, on_connection, calls);
}

void calls_hang_up(struct calls *calls)
{
    for (size_t i = 0; calls->callers && i < MOST_CALLERS; i++)
        if (calls->callers[i].watch)
            end_connection(&calls->callers[i].fd, &calls->callers[i].watch);
}

static void on_answer(void *context)
{
    struct queue_peer *peer = context;
    char bytes[256];
    if (!receive(peer->fd, bytes, sizeof bytes))
        end_connection(&peer->fd, &peer->watch);
    peer->answer_due = INFINITY;
    peer->is_stopped = false;
}

struct queue_peer *calls_find(const struct calls *calls, uint32_t job)
{
    for (size_t i = 0; i < calls->peer_count; i++)
        if (calls->peers[i]->job == job)
            return calls->peers[i];
    return NULL;
}

struct queue_peer *calls_send(struct calls *calls, uint32_t job, enum call_kind kind)
{
    struct queue_peer *peer = calls_find(calls, job);
    if (!peer) {
        peer = *APPEND(calls->peers, calls->peer_count) = xcalloc(1, sizeof *peer);
        *peer = (struct queue_peer){
            .job = job, .fd = -1, .answer_due = INFINITY, .in_the_way_since = INFINITY};
    }
    AUTO_FREE char *name = xformat(WAITER_NAME, job);
    if (peer->fd < 0 && (peer->fd = abstract_connect(name)) >= 0)
        peer->watch = loop_watch(peer->fd, on_answer, peer);
    struct proc proc;
    peer->is_stopped =
        peer->fd < 0 || (proc_read(abstract_peer(peer->fd).pid, &proc) && proc.state == 'T');
    if (peer->fd >= 0) {
        send(peer->fd, &(char){(char)kind}, 1, MSG_NOSIGNAL); /* on_answer sees any failure */
        peer->answer_due = fmin(peer->answer_due, loop_now() + SECONDS_TO_ANSWER_A_CALL);
    }
    return peer;
}

bool peer_is_silent(const struct queue_peer *peer)
{
    return peer->is_stopped || loop_now() >= peer->answer_due;
}

void calls_drop_unneeded(struct calls *calls)
{
    for (size_t i = calls->peer_count; i-- > 0;) {
        struct queue_peer *peer = calls->peers[i];
        if (peer->needed)
            continue;
        end_connection(&peer->fd, &peer->watch);
        free(peer);
        calls->peers[i] = calls->peers[--calls->peer_count];
    }
}

void calls_close(struct calls *calls)
{
    loop_unwatch(&calls->watch);
    if (calls->callers)
        listener_close(&calls->listener);
    calls_hang_up(calls);
    for (size_t i = 0; i < calls->peer_count; i++)
        calls->peers[i]->needed = false;
    calls_drop_unneeded(calls);
    free((void *)calls->peers);
    free(calls->callers);
    *calls = (struct calls){0};
}
