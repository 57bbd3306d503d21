#include "launcher/cluster/cluster.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/signals.h"
#include "launcher/console/messages.h"
#include "launcher/process/supervisor.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define SECONDS_TO_PART 3
#define SECONDS_TO_RESIGN 30

static void notice(const char *text, bool warning)
{
    if (warning)
        say_warning("%s", text);
    else
        say("%s", text);
}

static void on_readable(void *unused)
{
    (void)unused; /* it only ends the turn */
}

static double after_turn(void *context)
{
    struct cluster *cluster = context;
    int signal = supervisor_stop_requests()->first;
    if (signal && !cluster->client.quitting) {
        AUTO_FREE char *why = xformat("was stopped by %s", signal_name(signal).text);
        client_quit(&cluster->client, why, false);
    }
    client_step(&cluster->client, loop_awake());
    return client_rest(&cluster->client);
}

struct cluster *cluster_open(const struct config *config, const char *purpose, int ranks,
                             struct error *err)
{
    struct cluster *cluster = xcalloc(1, sizeof *cluster);
    struct client *client = &cluster->client;
    cluster->config = config;
    *client =
        (struct client){.rdzv = config->meeting.rdzv, .judge = cluster_judge, .notice = notice};
    client->rdzv.purpose = purpose;
    client->rdzv.once = strcmp(purpose, "check") == 0;
    client->rdzv.local_ranks = ranks;
    client->rdzv.max_restarts = config->max_restarts;
    if (client_open(client, loop_awake(), err) < 0) {
        cluster_close(&cluster);
        return NULL;
    }
    cluster->watch = loop_watch(client->epoll, on_readable, NULL);
    cluster->own_name = resolver_start(host_name());
    loop_after_each_turn(after_turn, cluster);
    return cluster;
}

bool cluster_is_stopping(const struct cluster *cluster)
{
    return cluster->client.alarm || cluster->client.ending || supervisor_stop_requests()->first;
}

int cluster_call_off(struct cluster *cluster, struct error *err)
{
    cluster->called_off = true;
    if (supervisor_check_stop(err) < 0)
        return -1;
    const char *why = field_text(cluster->client.ending, "message");
    return FAIL(err, EXIT_SETUP, "%s", *why ? why : "another node has stopped the job");
}

void cluster_apply(struct cluster *cluster)
{
    cluster->idle = cluster->called_off = false;
    if (!cluster->unused)
        client_ready(&cluster->client);
    cluster->unused = false;
}

int cluster_await_place(struct cluster *cluster, double deadline, struct error *err)
{
    struct client *client = &cluster->client;
    while (!client->start) {
        if (cluster_is_stopping(cluster))
            return cluster_call_off(cluster, err);
        if (loop_now() >= deadline)
            return 0;
        supervisor_wait(deadline);
    }
    /* A static job names one port, which may be all that an address translation passes on. */
    union address dialled = address_far(client->link ? client->link->fd : -1);
    cluster->master = address_text(&dialled);
    cluster->membership = (struct membership){
        .node_rank = (int)field_int(client->start, "node_rank"),
        .nodes = (int)field_int(client->start, "nodes"),
        .first_rank = (int)field_int(client->start, "first_rank"),
        .local_ranks = client->rdzv.local_ranks,
        .world_size = (int)field_int(client->start, "world_size"),
        .master_addr = client->rdzv.is_static && address_is_public(&dialled)
                           ? cluster->master.text
                           : field_text(client->start, "master"),
    };
    return 1;
}

struct label cluster_key(const char *name, int number)
{
    struct label key;
    snprintf(key.text, sizeof key.text, "%s/%d", name, number);
    return key;
}

void cluster_post(struct cluster *cluster, const char *key, json_t *value, int among)
{
    client_send(&cluster->client, "post",
                json_pack("{ss so si}", "key", key, "value", value, "among", among));
}

json_t *cluster_take(struct cluster *cluster, const char *key)
{
    json_t *answer = json_incref(json_object_get(cluster->client.answers, key));
    json_object_del(cluster->client.answers, key);
    return answer;
}

json_t *cluster_await(struct cluster *cluster, const char *key, struct error *err)
{
    json_t *answer;
    while (!(answer = cluster_take(cluster, key)) && !cluster_is_stopping(cluster))
        supervisor_wait(INFINITY);
    if (!answer)
        cluster_call_off(cluster, err);
    return answer;
}

json_t *cluster_agree(struct cluster *cluster, const char *key, json_t *value, struct error *err)
{
    cluster_post(cluster, key, value, 0);
    return cluster_await(cluster, key, err);
}

struct label cluster_own_address(const struct cluster *cluster)
{
    const struct client *client = &cluster->client;
    union address near = address_near(client->link ? client->link->fd : -1);
    struct label own = address_text(&near);
    if (!address_is_public(&near)) /* so this is the endpoint's machine */
        snprintf(own.text, sizeof own.text, "%s", field_text(client->start, "endpoint"));
    return own;
}

double cluster_clock_shift(const struct cluster *cluster)
{
    return cluster && !cluster->client.server ? cluster->client.clock_offset : 0;
}

void cluster_alarm(struct cluster *cluster, json_t *value)
{
    json_auto_t *owned = value;
    if (!cluster->client.alarmed)
        client_send(&cluster->client, "alarm", json_pack("{sO}", "value", owned));
    cluster->client.alarmed = true;
}

void cluster_idle(struct cluster *cluster, bool finished)
{
    if (!cluster->idle)
        client_send(&cluster->client, "idle", json_pack("{sb}", "finished", finished));
    cluster->idle = true;
    cluster->client.still = INFINITY;
}

const json_t *cluster_verdict(struct cluster *cluster, json_t *node_report)
{
    struct client *client = &cluster->client;
    cluster_idle(cluster, false);
    client_send(client, "swept", json_pack("{so}", "value", node_report));
    for (double say_at = loop_now() + 5; !client->verdict && !client->ending;) {
        if (supervisor_stop_requests()->first)
            return NULL;
        if (loop_now() >= say_at) {
            say("this node's ranks are gone; waiting for the other nodes' to go");
            say_at = INFINITY;
        }
        supervisor_wait(say_at);
    }
    return client->verdict ? json_object_get(client->verdict, "value") : client->ending;
}

enum next_action cluster_next_action(const struct cluster *cluster)
{
    json_int_t next_action = field_int(cluster->client.verdict, "sequel");
    return next_action == NEXT_RESTART || next_action == NEXT_NEW_NODES
               ? (enum next_action)next_action
               : NEXT_END;
}

void cluster_resign(struct cluster *cluster, const struct error *why)
{
    struct client *client = &cluster->client;
    struct error ignored;
    if (!client->ready && !rdzv_is_elastic(&client->rdzv) && !cluster_is_stopping(cluster)) {
        say("this node cannot take part; waiting up to %d s to tell the others", SECONDS_TO_RESIGN);
        cluster_apply(cluster);
        cluster_await_place(cluster, loop_now() + SECONDS_TO_RESIGN, &ignored);
    }
    AUTO_FREE char *predicate = xformat("cannot go on: %s", why->text);
    client_quit(client, predicate, true);
}

void cluster_close(struct cluster **at)
{
    struct cluster *cluster = *at;
    if (!cluster)
        return;
    struct client *client = &cluster->client;
    client_quit(client, "has left", false);
    /* Closing first could reset a connection, and lose the verdict on its way. */
    for (double deadline = loop_now() + SECONDS_TO_PART;
         client->server && server_peers(client->server) && loop_now() < deadline;)
        supervisor_wait(deadline);
    loop_after_each_turn(NULL, NULL);
    loop_unwatch(&cluster->watch);
    client_close(client);
    resolver_drop(&cluster->own_name);
    strv_free(&cluster->variables);
    free_at(at);
}
