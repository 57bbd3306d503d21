#include "rendezvous/server_internal.h"

#include "base/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define REVIEW_EVERY 0.2
#define SECONDS_TO_INTRODUCE 15
#define SECONDS_OF_WRITING 5 /* that one ping vouches for */
#define SECONDS_TO_KILL 2    /* for a node that has lost its link, or whose lease has run out */

void server_tell(struct server *server, enum audience audience, const char *kind, json_t *fields)
{
    json_auto_t *message = fields;
    json_object_set_new(message, "round", json_integer(server->round.number));
    for (size_t i = 0; i < server->count; i++) {
        const struct seat *seat = guest_seat(server, server->guests[i]);
        if (seat && (audience == TO_ALL || seat->state >= SEAT_MEMBER))
            link_send(server->guests[i]->link, kind, json_incref(message));
    }
}

void server_notice(struct guest *guest, bool warning, const char *text)
{
    link_send(guest->link, "notice",
              json_pack("{so sb}", "text", json_text(text), "warning", warning));
}

static void end_job(struct server *server, json_t *verdict)
{
    /* First, so that the next job on this port does not meet this one. */
    server_stop_listening(server);
    server_tell(server, TO_ALL, "end", json_pack("{so}", "value", verdict));
}

static json_t *node_verdict(const char *kind, const char *host, const char *message)
{
    return json_pack("{si ss so so}", "exit_code", EXIT_UNFIT, "kind", kind, "host",
                     json_text(host), "message", json_text(message));
}

static void depart(struct server *server, struct guest *guest, enum departure how, const char *why)
{
    AUTO_FREE char *name = roster_name(server, guest);
    AUTO_FREE char *text = xformat("%s %s", name, why);
    bool news = !guest_seat(server, guest)->leaving && server->round.phase != ROUND_OVER;
    enum loss loss = round_depart(&server->round, (size_t)guest->seat, how);
    if (loss == LOSS_FATAL)
        end_job(server, node_verdict(how == DEPARTURE_UNFIT ? "check" : "node", guest->name, text));
    else if (news)
        server_tell(server, TO_ALL, "notice",
                    json_pack("{so sb}", "text", json_text(text), "warning", true));
    if (loss == LOSS_REFORMS)
        server_tell(server, TO_MEMBERS, "stop", json_pack("{s{}}", "alarm"));
}

static void lose(struct server *server, struct guest *guest, enum departure how, const char *why)
{
    /* Its lease began no later than we last heard from it. */
    double knows_at = how == DEPARTURE_UNSURE ? guest->heard + server->terms->silence : server->now;
    bool quit = how == DEPARTURE_CLEAN && guest_seat(server, guest)->leaving;
    depart(server, guest, how, why);
    round_vacate(&server->round, (size_t)guest->seat, quit ? 0 : knows_at + SECONDS_TO_KILL);
    link_close(&guest->link);
}

static void hear_member(struct server *server, struct guest *guest, const char *kind,
                        const json_t *message)
{
    struct seat *seat = guest_seat(server, guest);
    if (strcmp(kind, "post") == 0) {
        exchange_post(server, seat, json_get_text(message, "key"), message);
    } else if (strcmp(kind, "alarm") == 0 && round_alarm(&server->round)) {
        server_tell(server, TO_MEMBERS, "stop",
                    json_pack("{sO?}", "alarm", json_object_get(message, "value")));
    } else if (strcmp(kind, "idle") == 0) {
        guest->idle = true;
        seat->finished = json_get_bool(message, "finished");
    } else if (strcmp(kind, "swept") == 0) {
        exchange_post(server, seat, "swept", message);
        round_swept(&server->round, (size_t)guest->seat);
    }
}

static void hear(struct server *server, struct guest *guest, const json_t *message)
{
    const char *kind = json_get_text(message, "is");
    guest->heard = server->now;
    if (guest->seat < 0) {
        door_admit(server, guest, message);
    } else if (strcmp(kind, "ping") == 0) {
        guest->moved = server->now - json_get_number(message, "still");
        if (json_get_bool(message, "writing"))
            server->writing_until = server->now + SECONDS_OF_WRITING;
        link_send(guest->link, "pong",
                  json_pack("{sf sb}", "clock", clock_now(), "writing",
                            server->now < server->writing_until));
    } else if (strcmp(kind, "ready") == 0) {
        round_ready(&server->round, (size_t)guest->seat);
    } else if (strcmp(kind, "quit") == 0) {
        depart(server, guest, json_get_bool(message, "unfit") ? DEPARTURE_UNFIT : DEPARTURE_CLEAN,
               json_get_text(message, "why"));
    } else if (guest_seat(server, guest)->state == SEAT_MEMBER &&
               json_get_int(message, "round") == server->round.number) {
        hear_member(server, guest, kind, message);
    }
}

static void serve(struct server *server, struct guest *guest)
{
    if (guest->link)
        link_pump(guest->link);
    for (json_t *message; guest->link && (message = link_next(guest->link)); json_decref(message))
        hear(server, guest, message);
    if (!guest->link || !link_is_broken(guest->link))
        return;
    AUTO_FREE char *why = link_describe_break(guest->link);
    /* A launcher that dies with words unread resets its link. */
    int error = guest->link->error;
    bool closed =
        (!error || error == ECONNRESET || error == EPIPE) && !wire_fault(&guest->link->wire);
    if (guest->seat < 0)
        door_turn_away(server, guest);
    else
        lose(server, guest, closed ? DEPARTURE_CLEAN : DEPARTURE_UNSURE, why);
}

static void review_silence(struct server *server, struct guest *guest, double still)
{
    const struct terms *terms = server->terms;
    double silent = server->now - guest->heard;
    AUTO_FREE char *why = xformat("has been silent for %s", show_duration(silent).text);
    bool protected = !terms_elastic(terms) && server->round.phase != ROUND_STOPPING &&
                     server->round.phase != ROUND_OVER;
    /* The link may be back by now, so the wait of a job that is stopping begins anew. */
    guest->protected_at = protected ? server->now : guest->protected_at;
    protected |=
        guest->protected_at > guest->heard && server->now < guest->protected_at + terms->silence;
    if (silent >= terms->silence && (!protected || earlier(silent, still) >= terms->link_timeout)) {
        lose(server, guest, DEPARTURE_UNSURE, why);
    } else if (guest->warned != (silent >= terms->silence)) {
        guest->warned = !guest->warned;
        AUTO_FREE char *name = roster_name(server, guest);
        AUTO_FREE char *text =
            guest->warned ? xformat("%s %s; the job ends if that lasts %s in which the ranks are "
                                    "seen to make no progress either",
                                    name, why, show_duration(terms->link_timeout).text)
                          : xformat("%s is no longer silent", name);
        server_tell(server, TO_ALL, "notice",
                    json_pack("{so sb}", "text", json_text(text), "warning", guest->warned));
    }
}

static void review(struct server *server)
{
    double moved = -INFINITY;
    for (size_t i = 0; i < server->count; i++)
        if (guest_seat(server, server->guests[i]))
            moved = later(moved, server->guests[i]->moved);
    for (size_t i = 0; i < server->count; i++) {
        struct guest *guest = server->guests[i];
        double silent = server->now - guest->heard;
        if (guest->link && (link_is_broken(guest->link) || silent >= server->terms->silence))
            serve(server, guest); /* its words may be waiting behind a crowd's */
        if (!guest->link || guest->is_host)
            continue;
        link_tend(guest->link);
        if (guest->seat < 0 && silent > SECONDS_TO_INTRODUCE)
            link_close(&guest->link);
        else if (guest->seat >= 0 && (guest->warned || silent >= server->terms->silence))
            review_silence(server, guest, server->now - moved);
    }
    roster_announce(server);
    if (server->door_shut)
        epoll_ctl(server->epoll, EPOLL_CTL_ADD, server->port.socket,
                  &(struct epoll_event){.events = EPOLLIN});
}

static void conclude(struct server *server)
{
    json_auto_t *verdict = exchange_judge(server, "swept");
    enum sequel sequel = round_conclude(&server->round, *json_get_text(verdict, "kind") != '\0',
                                        json_get_bool(verdict, "final"), server->now);
    if (sequel == SEQUEL_NONE)
        server_stop_listening(server);
    exchange_answer(server, "verdict",
                    json_pack("{si si}", "sequel", sequel, "restarts", server->round.restarts),
                    verdict);
    if (sequel == SEQUEL_NONE)
        end_job(server, json_incref(verdict));
}

static void advance(struct server *server)
{
    bool busy = false;
    for (size_t i = 0; i < server->count; i++) {
        const struct seat *seat = guest_seat(server, server->guests[i]);
        busy |= seat && seat->state == SEAT_MEMBER && !server->guests[i]->idle;
    }
    if (!busy && !server->quiet)
        server_tell(server, TO_MEMBERS, "quiet", json_object());
    server->quiet = !busy;
    for (enum round_event event; (event = round_step(&server->round, server->now));) {
        if (event == ROUND_STARTED) {
            json_object_clear(server->exchanges);
            server->quiet = false;
            roster_send_start(server);
        } else if (event == ROUND_GROWS) {
            server_tell(server, TO_MEMBERS, "notice",
                        json_pack("{ss}", "text", "a node has joined; stopping the ranks"));
            server_tell(server, TO_MEMBERS, "stop", json_pack("{s{}}", "alarm"));
        } else if (event == ROUND_SWEPT) {
            conclude(server);
        } else {
            AUTO_FREE char *roster = roster_describe(server);
            AUTO_FREE char *text = xformat(
                "the nodes did not meet within %s: %s\nsee what the missing ones print; for more "
                "time, give --rdzv-conf join_timeout=SECONDS",
                show_duration(server->terms->join_timeout).text, roster);
            end_job(server, node_verdict("node", NULL, text));
        }
    }
}

static void forget_the_gone(struct server *server)
{
    size_t kept = 0;
    for (size_t i = 0; i < server->count; i++) {
        struct guest *guest = server->guests[i];
        if (guest->link) {
            server->guests[kept++] = guest;
            continue;
        }
        free(guest->name);
        free(guest->local_addr);
        free(guest);
    }
    server->count = kept;
}

void server_step(struct server *server, double now)
{
    struct epoll_event events[256];
    server->now = now;
    int count = epoll_wait(server->epoll, events, COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr)
            serve(server, events[i].data.ptr);
        else
            door_accept(server);
    }
    if (now >= server->next_review) {
        server->next_review = now + REVIEW_EVERY;
        review(server);
    }
    advance(server);
    forget_the_gone(server);
}

struct server *server_open(const struct terms *terms, struct port port, server_judge *judge,
                           int *own, double now)
{
    struct server *server = xcalloc(1, sizeof *server);
    *server = (struct server){.terms = terms,
                              .judge = judge,
                              .epoll = epoll_create1(EPOLL_CLOEXEC),
                              .port = port,
                              .now = now,
                              .exchanges = json_object(),
                              .roster_at = now};
    round_open(&server->round, terms, now);
    int pair[2];
    if (fcntl(port.socket, F_SETFL, O_NONBLOCK) < 0 ||
        epoll_ctl(server->epoll, EPOLL_CTL_ADD, port.socket,
                  &(struct epoll_event){.events = EPOLLIN}) < 0 ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair) < 0) {
        server_close(&server);
        return NULL;
    }
    door_add(server, pair[0])->is_host = true;
    *own = pair[1];
    return server;
}

int server_fd(const struct server *server)
{
    return server->epoll;
}

void server_stop_listening(struct server *server)
{
    epoll_ctl(server->epoll, EPOLL_CTL_DEL, server->port.socket, NULL);
    shutdown(server->port.socket, SHUT_RDWR);
    port_release(&server->port);
}

size_t server_guests(const struct server *server)
{
    size_t count = 0;
    for (size_t i = 0; i < server->count; i++)
        count += guest_seat(server, server->guests[i]) && !server->guests[i]->is_host;
    return count;
}

void server_close(struct server **at)
{
    struct server *server = *at;
    if (!server)
        return;
    server_stop_listening(server);
    for (size_t i = 0; i < server->count; i++)
        link_close(&server->guests[i]->link);
    forget_the_gone(server);
    close_at(&server->epoll);
    round_free(&server->round);
    json_decref(server->exchanges);
    strv_free(&server->complaints);
    free(server->roster);
    free((void *)server->guests);
    free_at(at);
}
