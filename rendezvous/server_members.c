#include "rendezvous/server_internal.h"

#include <stdlib.h>
#include <string.h>

#define NAMES_SHOWN 8
#define CHANGE_EVERY 1
#define REPEAT_EVERY 30

char *roster_name(const struct server *server, const struct guest *guest)
{
    const struct seat *seat = guest_seat(server, guest);
    int rank = seat->rank >= 0 ? seat->rank : seat->wanted;
    return rank >= 0 ? xformat("node %d (%s)", rank, guest->name) : xstrdup(guest->name);
}

static void add_names(struct text *text, const struct server *server, const char *label,
                      enum seat_state state)
{
    size_t count = 0;
    for (size_t i = 0; i < server->count; i++) {
        const struct seat *seat = guest_seat(server, server->guests[i]);
        if (!seat || seat->state != state || seat->leaving || ++count > NAMES_SHOWN)
            continue;
        AUTO_FREE char *name = roster_name(server, server->guests[i]);
        text_printf(text, "%s%s", count == 1 ? label : ", ", name);
    }
    if (count > NAMES_SHOWN)
        text_printf(text, " and %zu more", count - NAMES_SHOWN);
}

static void add_missing(struct text *text, const struct round *round)
{
    size_t most = (size_t)round->terms->most;
    AUTO_FREE int *numbers = xcalloc(most, sizeof *numbers);
    for (size_t i = 0; i < round->count; i++)
        if (round->seats[i].state != SEAT_FREE && !round->seats[i].leaving)
            numbers[round->seats[i].wanted] = 1;
    size_t count = 0;
    for (size_t rank = 0; rank < most; rank++)
        if (!numbers[rank])
            numbers[count++] = (int)rank;
    text_printf(text, "missing: node%s ", plural(count));
    text_add_numbers(text, numbers, count);
}

char *roster_describe(const struct server *server)
{
    const struct round *round = &server->round;
    const struct terms *terms = server->terms;
    int missing = terms->least - round_present(round);
    struct text text = {0};
    if (missing > 0 && terms->is_static)
        add_missing(&text, round);
    else if (missing > 0)
        text_printf(&text, "missing: %d more node%s", missing, plural((size_t)missing));
    else if (server->now < round->fence)
        text_printf(&text, "the node that was lost gets time to end its ranks");
    else if (!round->number && round_present(round) < terms->most)
        text_printf(&text, "enough have come, and up to %d more may within %s (last_call_timeout)",
                    terms->most - round_present(round), show_duration(terms->last_call).text);
    else
        text_printf(&text, "all have come");
    add_names(&text, server, "; joined: ", SEAT_READY);
    add_names(&text, server, "; joined, and still checking: ", SEAT_PREPARING);
    if (missing > 0 && server->door_shut)
        text_printf(&text, "; the endpoint has run out of file descriptors (ulimit -Hn)");
    return text_take(&text);
}

static void tell_those_left_out(struct server *server)
{
    const struct round *round = &server->round;
    if (round->phase != ROUND_RUNNING || round_has_room(round))
        return;
    for (size_t i = 0; i < server->count; i++) {
        struct guest *guest = server->guests[i];
        const struct seat *seat = guest_seat(server, guest);
        if (!seat || seat->state != SEAT_READY || guest->left_out_of == round->number)
            continue;
        guest->left_out_of = round->number;
        server_notice(
            guest, false,
            round->nodes >= server->terms->most
                ? "the job is full; this node waits as a spare"
                : "the job is too near its end to take this node in; it waits as a spare");
    }
}

void roster_announce(struct server *server)
{
    tell_those_left_out(server);
    bool gathering = server->round.phase == ROUND_GATHERING;
    if (!gathering) {
        free_at(&server->roster);
        server->roster_at = server->now;
    }
    if (server->now < server->roster_at + CHANGE_EVERY)
        return;
    AUTO_FREE char *roster = roster_describe(server);
    if (server->roster && strcmp(roster, server->roster) == 0 &&
        server->now < server->roster_at + REPEAT_EVERY)
        return;
    AUTO_FREE char *text = xformat("waiting for the nodes: %s", roster);
    server_tell(server, TO_ALL, "notice", json_pack("{so}", "text", json_text(text)));
    free(server->roster);
    server->roster = xstrdup(roster);
    server->roster_at = server->now;
}

/* Where `guest` finds node 0. `ours` is an address by which another machine has reached us. */
static struct label master_for(const struct guest *guest, const struct guest *first,
                               const union address *ours)
{
    if (address_is_public(&first->far))
        return address_text(&first->far);
    return address_text(address_is_public(&guest->near) ? &guest->near : ours);
}

void roster_send_start(struct server *server)
{
    const struct round *round = &server->round;
    const struct guest *first = NULL;
    union address ours = address_parse("127.0.0.1");
    bool apart = false;
    int veterans = 0;
    for (size_t i = 0; i < server->count; i++) {
        const struct guest *guest = server->guests[i];
        const struct seat *seat = guest_seat(server, guest);
        if (!seat || seat->state != SEAT_MEMBER)
            continue;
        first = seat->rank == 0 ? guest : first;
        veterans += seat->veteran;
        if (!apart && address_is_public(&guest->near)) {
            ours = guest->near;
            apart = !address_equal(&guest->near, &guest->far);
        }
    }
    for (size_t i = 0; first && i < server->count; i++) {
        struct guest *guest = server->guests[i];
        const struct seat *seat = guest_seat(server, guest);
        if (!seat || seat->state != SEAT_MEMBER)
            continue;
        guest->idle = false;
        struct label master = master_for(guest, first, &ours);
        link_send(
            guest->link, "start",
            json_pack("{si si si si si si so ss sb sb sb}", "round", round->number, "restarts",
                      round->restarts, "nodes", round->nodes, "node_rank", seat->rank, "world_size",
                      round->world_size, "first_rank", seat->first_rank, "master",
                      json_text(*first->local_addr ? first->local_addr : master.text), "endpoint",
                      address_text(&ours).text, "apart", apart, "newcomer",
                      veterans && !seat->veteran, "grown", veterans && veterans < round->nodes));
    }
}
