#include "launcher/watch/hook_server.h"

#include "base/abstract_socket.h"
#include "base/channel.h"
#include "base/host.h"
#include "base/secret.h"

#include <sys/socket.h>

#define CONNECTIONS_PER_RANK 8

struct hook_connection {
    struct hook *hook;
    struct channel channel;
    struct fd_watch *watch; /* NULL once it has ended */
    pid_t pid;
};

static void end_connection(struct hook_connection *connection)
{
    struct hook *hook = connection->hook;
    loop_unwatch(&connection->watch);
    channel_close(&connection->channel);
    for (size_t i = 0; i < hook->count && !hook->frozen; i++)
        if (hook->states[i].reporter == connection->pid)
            rank_state_disconnect(&hook->states[i]);
}

static bool read_connection(struct hook_connection *connection)
{
    struct hook *hook = connection->hook;
    int length = connection->watch ? channel_fill(&connection->channel) : -1;
    for (json_t *message; (message = channel_next(&connection->channel)); json_decref(message)) {
        secret_hide_in_json(message);
        json_int_t local_rank = field_int(message, "rank");
        if (!hook->frozen && local_rank >= 0 && (size_t)local_rank < hook->count)
            rank_state_note(&hook->states[local_rank], message, connection->pid, loop_now());
    }
    if (length == 0)
        end_connection(connection);
    return length > 0;
}

static void on_message(void *connection)
{
    read_connection(connection);
}

static struct hook_connection *free_slot(struct hook *hook)
{
    for (size_t i = 0; i < hook->connection_count; i++)
        if (!hook->connections[i]->watch)
            return hook->connections[i];
    if (hook->connection_count >= CONNECTIONS_PER_RANK * hook->count)
        return NULL;
    return *APPEND(hook->connections, hook->connection_count) =
               xcalloc(1, sizeof(struct hook_connection));
}

static void on_connection(void *context)
{
    struct hook *hook = context;
    for (int accepted = 0, fd;
         accepted < 1024 && (fd = loop_accept(hook->watch, &hook->listener)) >= 0; accepted++) {
        struct hook_connection *connection = free_slot(hook);
        if (connection)
            *connection = (struct hook_connection){
                hook, {.fd = fd}, loop_watch(fd, on_message, connection), abstract_peer(fd).pid};
        else
            close(fd);
    }
}

void hook_open(struct hook *hook, bool wanted, struct rank_state *states, size_t count)
{
    *hook = (struct hook){.address = random_uuid(), .states = states, .count = count};
    AUTO_CLOSE int listener = wanted ? abstract_bind(hook->address.text) : -1;
    if (listener >= 0 && listen(listener, 65535) == 0 &&
        (hook->watch = loop_watch(listener, on_connection, hook)))
        hook->listener = listener_open(take_fd(&listener));
}

void hook_drain(struct hook *hook)
{
    if (hook->watch)
        on_connection(hook);
    /* Bounded, since a rank may never stop sending. */
    for (size_t i = 0; i < hook->connection_count; i++)
        for (int reads = 0; reads < 32 && read_connection(hook->connections[i]); reads++)
            ;
}

void hook_ask_stacks(struct hook *hook)
{
    hook_drain(hook);
    for (size_t i = 0; i < hook->count; i++)
        hook->states[i].answered = false;
    for (size_t i = 0; i < hook->connection_count; i++)
        if (hook->connections[i]->watch)
            channel_send(hook->connections[i]->channel.fd, json_object());
}

void hook_close(struct hook *hook)
{
    if (!hook->watch)
        return;
    for (size_t i = 0; i < hook->connection_count; i++) {
        end_connection(hook->connections[i]);
        free(hook->connections[i]);
    }
    free(hook->connections);
    loop_unwatch(&hook->watch);
    listener_close(&hook->listener);
}
