/* What the server's files share. */
#pragma once

#include "base/strv.h"
#include "rendezvous/link.h"
#include "rendezvous/round.h"
#include "rendezvous/server.h"

struct peer {
    struct link *link; /* NULL once it is to be forgotten */
    bool is_host;
    long slot; /* -1 for a stranger */
    char *name;
    char *local_addr;
    union address near; /* the address by which it reached us */
    union address far;
    double heard;
    double moved;        /* when its ranks last made progress */
    double protected_at; /* when its silence was last borne, since its ranks might be training */
    bool warned;
    bool idle;
    int left_out_of; /* the round of which it has been told that */
};

struct server {
    const struct rdzv_settings *rdzv;
    server_reducer *judge;
    int epoll;
    struct port port;
    bool door_shut; /* for a moment, for want of descriptors */
    double now;
    double next_review;
    struct round round;
    struct peer **peers;
    size_t count;
    json_t *exchanges; /* by key: {"posts", "count"}, or true once it is answered */
    bool quiet;
    double writing_until; /* some node's ranks are saving their work */
    struct strv complaints;
    char *members;
    double members_at;
};

static inline struct slot *peer_slot(const struct server *server, const struct peer *peer)
{
    return peer->link && peer->slot >= 0 ? &server->round.slots[peer->slot] : NULL;
}

enum audience { TO_ALL, TO_MEMBERS };
/* Takes `fields` over, and adds the round's number. */
void server_tell(struct server *server, enum audience audience, const char *kind, json_t *fields);
void server_notice(struct peer *peer, bool warning, const char *text);

/* server_door.c: strangers, until they are admitted. */
struct peer *admission_add(struct server *server, int fd);
void admission_accept(struct server *server);
void admission_join(struct server *server, struct peer *peer, const json_t *join);
void admission_reject(struct server *server, struct peer *peer);

/* server_exchange.c: posts and their answers. */
void exchange_post(struct server *server, const struct slot *slot, const char *key,
                   const json_t *message);
/* Closes the exchange, and gives the judge's answer. */
json_t *exchange_judge(struct server *server, const char *key);
/* Sends each member `fields`, and its share of `answer` as "value". Takes `fields` over. */
void exchange_answer(struct server *server, const char *kind, json_t *fields, json_t *answer);

/* server_roster.c: who is here, in words, and where. */
char *members_name(const struct server *server, const struct peer *peer);
char *members_describe(const struct server *server);
/* Tells the nodes what they wait for, when that has changed or was long ago. */
void members_announce(struct server *server);
void members_send_start(struct server *server);
