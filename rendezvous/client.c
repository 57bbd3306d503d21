#include "rendezvous/client.h"

#include "base/clock.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <sys/epoll.h>

#define CLOCK_DRIFT 1e-4 /* more than two quartz clocks part by */

int client_open(struct client *client, double now, struct error *err)
{
    client->now = client->search.began = now;
    client->search.next_notice = now + 1;
    client->answers = json_object();
    client->clock_doubt = client->still = INFINITY;
    if ((client->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return FAIL(err, EXIT_SETUP, "cannot link to the other nodes: %s; see ulimit -n",
                    strerror(errno));
    return 0;
}

void client_give_up(struct client *client, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    AUTO_FREE char *text = xvformat(format, args);
    va_end(args);
    if (!client->ending)
        client->ending = json_pack("{si ss so}", "exit_code", EXIT_SETUP, "kind", "node", "message",
                                   encode_text(text));
    link_close(&client->link);
    link_close(&client->search.call);
}

static void keep(json_t **kept, json_t *value)
{
    if (!*kept)
        *kept = json_is_object(value) ? json_incref(value) : json_object();
}

static void hear_pong(struct client *client, const json_t *message)
{
    double clock = clock_now();
    double doubt = (clock - client->pinged_clock) / 2;
    client->clock_doubt += CLOCK_DRIFT * (client->pinged_at - client->lease_from);
    if (doubt < client->clock_doubt) {
        client->clock_doubt = doubt;
        client->clock_offset = field_number(message, "clock") - (clock - doubt);
    }
    client->lease_from = client->pinged_at;
    client->awaits_pong = false;
    client->others_write = field_bool(message, "writing");
}

static void hear(struct client *client, json_t *message)
{
    const char *kind = field_text(message, "is");
    json_t *value = json_object_get(message, "value");
    if (strcmp(kind, "pong") == 0)
        hear_pong(client, message);
    else if (strcmp(kind, "notice") == 0 && !client->quitting)
        client->notice(field_text(message, "text"), field_bool(message, "warning"));
    else if (strcmp(kind, "start") == 0)
        keep(&client->start, message);
    else if (strcmp(kind, "end") == 0)
        keep(&client->ending, value);
    else if (field_int(message, "round") != field_int(client->start, "round"))
        return;
    else if (strcmp(kind, "answer") == 0)
        json_object_set(client->answers, field_text(message, "key"), value);
    else if (strcmp(kind, "stop") == 0)
        keep(&client->alarm, json_object_get(message, "alarm"));
    else if (strcmp(kind, "quiet") == 0)
        client->quiet = true;
    else if (strcmp(kind, "verdict") == 0)
        keep(&client->verdict, message);
}

/* Even a link that was closed in good order may have been closed by something in between. */
static void lose_endpoint(struct client *client, const char *why)
{
    AUTO_FREE char *endpoint = search_describe_endpoint(&client->rdzv);
    client->cut_off = !client->rdzv.is_static && !client->ending;
    client_give_up(client, "%s at %s %s\nthe job cannot go on without it",
                   client->rdzv.is_static ? "node 0" : "the endpoint's node", endpoint, why);
}

/* A management network can stall while InfiniBand trains on. */
static void review_silence(struct client *client)
{
    const struct rdzv_settings *rdzv = &client->rdzv;
    double silent = client->now - client->lease_from;
    bool protected = !rdzv_is_elastic(rdzv) && !client->alarmed && !client->alarm &&
                     !client->ending && !client->quitting;
    /* The link may be back by now, so the wait of a job that is stopping begins anew. */
    client->protected_at = protected ? client->now : client->protected_at;
    protected |= client->protected_at > client->lease_from &&
                 client->now < client->protected_at + rdzv->silence;
    AUTO_FREE char *why = xformat("has been silent for %s", show_duration(silent).text);
    if (silent >= rdzv->silence &&
        (!protected || fmin(silent, client->still) >= rdzv->link_timeout)) {
        lose_endpoint(client, why);
    } else if (client->warned != (silent >= rdzv->silence)) {
        client->warned = !client->warned;
        AUTO_FREE char *text =
            xformat("the endpoint's node %s; the job ends if that lasts %s in which the ranks are "
                    "seen to make no progress either",
                    why, show_duration(rdzv->link_timeout).text);
        client->notice(client->warned ? text : "the endpoint's node is no longer silent",
                       client->warned);
    }
}

static double ping_due(const struct client *client)
{
    if (client->awaits_pong)
        return INFINITY;
    /* The first few follow each other, to compare the clocks. */
    bool first = client->link->wire.counts[true] < 3;
    return first ? client->now : client->pinged_at + fmin(1, client->rdzv.silence / 8);
}

static void follow_link(struct client *client)
{
    link_tend(client->link);
    link_pump(client->link);
    for (json_t *message; (message = link_next(client->link)); json_decref(message))
        hear(client, message);
    if (link_is_broken(client->link)) {
        AUTO_FREE char *why = link_describe_break(client->link);
        lose_endpoint(client, why);
        return;
    }
    if (client->now >= ping_due(client)) {
        client->pinged_at = client->now;
        client->pinged_clock = clock_now();
        client->awaits_pong = true;
        link_send(
            client->link, "ping",
            json_pack("{sf sb}", "still", fmin(client->still, 1e9), "writing", client->writing));
    }
    if (!client->server &&
        (client->warned || client->now - client->lease_from >= client->rdzv.silence))
        review_silence(client);
}

/* Not while another launcher may be the true endpoint, or two jobs could start. */
static void say_ready(struct client *client)
{
    if (!client->ready || client->said_ready || !client->link || search_goes_on(client))
        return;
    link_send(client->link, "ready", NULL);
    client->said_ready = true;
}

void client_step(struct client *client, double now)
{
    client->now = now;
    if (client->server)
        server_step(client->server, now);
    if (search_goes_on(client))
        search_step(client);
    else
        link_close(&client->search.call);
    say_ready(client);
    if (client->link)
        follow_link(client);
}

double client_rest(const struct client *client)
{
    if (!search_goes_on(client) || client->search.call)
        return 0.25;
    double searched = client->now - client->search.began;
    return fmax(client->search.retry_at - client->now, fmin(0.1, 0.002 + (searched / 10)));
}

void client_ready(struct client *client)
{
    json_t **kept[] = {&client->start, &client->alarm, &client->verdict};
    for (size_t i = 0; i < COUNT_OF(kept); i++) {
        json_decref(*kept[i]);
        *kept[i] = NULL;
    }
    json_object_clear(client->answers);
    client->alarmed = client->quiet = client->writing = false;
    client->ready = true;
    client->said_ready = false;
    say_ready(client);
}

void client_send(struct client *client, const char *kind, json_t *fields)
{
    json_object_set(fields, "round", json_object_get(client->start, "round"));
    link_send(client->link, kind, fields);
}

void client_quit(struct client *client, const char *why, bool unfit)
{
    if (!client->quitting)
        link_send(client->link, "quit",
                  json_pack("{so sb}", "why", encode_text(why), "unfit", unfit));
    client->quitting = true;
}

void client_close(struct client *client)
{
    link_close(&client->link);
    client_ready(client);
    search_free(&client->search);
    server_close(&client->server);
    json_decref(client->answers);
    json_decref(client->ending);
    close_at(&client->epoll);
}
