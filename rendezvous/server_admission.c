/* Strangers cost the job nothing: their number, time, bytes and our complaints are all bounded. */
#include "rendezvous/server_internal.h"

#include "base/proc.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#define MOST_COMPLAINTS 20

struct guest *door_add(struct server *server, int fd)
{
    struct guest *guest = xcalloc(1, sizeof *guest);
    *guest = (struct guest){
        .seat = -1, .near = address_near(fd), .far = address_far(fd), .heard = server->now};
    guest->link = link_open(fd, server->epoll, guest, true, server->terms->secret);
    return *APPEND(server->guests, server->count) = guest;
}

static void make_room(struct server *server)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    size_t most = (size_t)server->terms->most + 256;
    most = most < files.rlim_cur / 4 ? most : files.rlim_cur / 4;
    size_t strangers = 0;
    for (size_t i = server->count; i-- > 0;) {
        struct guest *guest = server->guests[i];
        if (guest->link && guest->seat < 0 && !guest->is_host && ++strangers > most)
            link_close(&guest->link); /* the oldest; a real node among them calls again */
    }
}

void door_accept(struct server *server)
{
    for (int accepted = 0; accepted < 32 && server->port.socket >= 0; accepted++) {
        int fd = accept4(server->port.socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd < 0) {
            /* Or the loop would spin. */
            server->door_shut = errno == EMFILE || errno == ENFILE;
            if (server->door_shut)
                epoll_ctl(server->epoll, EPOLL_CTL_DEL, server->port.socket, NULL);
            break;
        }
        door_add(server, fd);
    }
    make_room(server);
}

static void complain(struct server *server, const char *text, bool to_all)
{
    if (strv_has(&server->complaints, text) || server->complaints.count >= MOST_COMPLAINTS)
        return;
    strv_add(&server->complaints, text);
    for (size_t i = 0; i < server->count; i++)
        if (guest_seat(server, server->guests[i]) && (to_all || server->guests[i]->is_host))
            server_notice(server->guests[i], true, text);
}

void door_turn_away(struct server *server, struct guest *guest)
{
    const struct wire *wire = &guest->link->wire;
    if (wire_fault(wire) && wire->state != WIRE_FOREIGN) {
        AUTO_FREE char *text = xformat("turned away a caller from %s, which %s",
                                       address_text(&guest->far).text, wire_fault(wire));
        complain(server, text, false);
    }
    link_close(&guest->link);
}

static struct label show_size_of_job(json_int_t least, json_int_t most)
{
    struct label label;
    snprintf(label.text, sizeof label.text, least == most ? "%lld" : "%lld:%lld", least, most);
    return label;
}

static char *other_job(const struct terms *terms, const json_t *join)
{
    json_auto_t *id = json_text(terms->run_id);
    if (!json_equal(id, json_object_get(join, "run_id")))
        return xformat("it belongs to another job: its --rdzv-id is '%.100s', and the endpoint's "
                       "'%.100s'; give each job a port of its own",
                       json_get_text(join, "run_id"), terms->run_id);
    /* Either may differ between the machines of one user. */
    bool same_user = json_get_int(join, "uid") == geteuid() ||
                     strcmp(json_get_text(join, "user"), user_name(geteuid()).text) == 0;
    if (!same_user && !terms->secret && strcmp(terms->run_id, "none") == 0)
        return xformat(
            "it belongs to another job: its user is %.40s, and the endpoint's is %s; give "
            "each job a port of its own, or all nodes of one job the same --rdzv-id",
            json_get_text(join, "user"), user_name(geteuid()).text);
    if (strcmp(json_get_text(join, "purpose"), terms->purpose) != 0)
        return xformat("it belongs to another job: it is a %.20s, and the endpoint's is a %s",
                       json_get_text(join, "purpose"), terms->purpose);
    return NULL;
}

static const char *name_at(const struct server *server, long seat)
{
    for (size_t i = 0; i < server->count; i++)
        if (server->guests[i]->link && server->guests[i]->seat == seat)
            return server->guests[i]->name;
    return "";
}

static char *misfit(const struct server *server, const json_t *join)
{
    const struct terms *terms = server->terms;
    json_int_t least = json_get_int(join, "least");
    json_int_t most = json_get_int(join, "most");
    json_int_t rank = json_get_int(join, "node_rank");
    json_int_t ranks = json_get_int(join, "ranks");
    json_int_t world = 0;
    for (size_t i = 0; i < server->round.count; i++)
        world += server->round.seats[i].ranks;
    if (json_get_bool(join, "static") != terms->is_static)
        return xformat("the endpoint has --rdzv-backend %s, and it has not; give every node the "
                       "same",
                       terms->is_static ? "static" : "c10d");
    if (least != terms->least || most != terms->most)
        return xformat("the nodes disagree on the job's size: it has --nnodes %s, and the endpoint "
                       "--nnodes %s",
                       show_size_of_job(least, most).text,
                       show_size_of_job(terms->least, terms->most).text);
    if (rank < (terms->is_static ? 0 : -1) || rank >= (terms->is_static ? most : MAX_NODES))
        return xformat("its --node-rank %lld is outside the job", rank);
    if (terms->is_static && round_holder(&server->round, (int)rank) >= 0)
        return xformat("two nodes have --node-rank %lld: it, and %s, which came first; give each "
                       "node its own",
                       rank, name_at(server, round_holder(&server->round, (int)rank)));
    if (terms->is_static && server->round.number)
        return xstrdup("the job has already started");
    if (ranks < 1 || ranks > MAX_WORLD_SIZE - world || round_present(&server->round) >= MAX_NODES)
        return xformat("a job has at most %d nodes and %d ranks", MAX_NODES, MAX_WORLD_SIZE);
    return NULL;
}

static void seat_guest(struct server *server, struct guest *guest, const json_t *join)
{
    const struct terms *terms = server->terms;
    int wanted = (int)json_get_int(join, "node_rank");
    long holder = round_holder(&server->round, wanted);
    guest->seat =
        (long)round_join(&server->round, wanted, (int)json_get_int(join, "ranks"), guest->is_host);
    guest->local_addr = xstrndup(json_get_text(join, "local_addr"), 255);
    guest->link->wire.limit = WIRE_MESSAGE_MAX;
    link_send(guest->link, "welcome",
              json_pack("{sf sf si}", "silence", terms->silence, "link_timeout",
                        terms->link_timeout, "max_restarts", terms->max_restarts));
    if (holder < 0)
        return;
    /* Under c10d torchrun ignores the option, so commands that repeat it do run there. */
    AUTO_FREE char *text = xformat("two nodes have --node-rank %d: %s keeps it, and %s gets a "
                                   "free one",
                                   wanted, name_at(server, holder), guest->name);
    complain(server, text, true);
}

void door_admit(struct server *server, struct guest *guest, const json_t *join)
{
    if (strcmp(json_get_text(join, "is"), "join") != 0 || server->round.phase == ROUND_OVER) {
        link_close(&guest->link);
        return;
    }
    guest->name = xformat("%.64s", json_get_text(join, "host"));
    AUTO_FREE char *foreign = other_job(server->terms, join);
    AUTO_FREE char *why = foreign ? xstrdup(foreign) : misfit(server, join);
    if (!why) {
        seat_guest(server, guest, join);
        return;
    }
    link_send(guest->link, "refuse", json_pack("{so}", "why", json_text(why)));
    link_close(&guest->link);
    AUTO_FREE char *text =
        xformat("refused %s (%s): %s", guest->name, address_text(&guest->far).text, why);
    complain(server, text, !foreign);
}
