/* The endpoint's messages. An exchange is answered when all members have posted, or as many as a
 * post's "among" says. */
#include "rendezvous/server_internal.h"

#define SECONDS_FOR_EACH_NODE 0.002 /* for which an answer to "share" is reused */

void server_broadcast(struct server *server, enum audience audience, const char *kind,
                      json_t *fields)
{
    json_auto_t *message = fields;
    json_object_set_new(message, "round", json_integer(server->round.number));
    for (size_t i = 0; i < server->count; i++) {
        const struct slot *slot = peer_slot(server, server->peers[i]);
        if (slot && (audience == TO_ALL || slot->state == SLOT_MEMBER || slot->state == SLOT_ENDED))
            link_send(server->peers[i]->link, kind, json_incref(message));
    }
}

json_t *server_notice(bool warning, const char *text)
{
    return json_pack("{so sb}", "text", encode_text(text), "warning", warning);
}

static json_t *exchange_of(struct server *server, const char *key)
{
    if (!json_object_get(server->exchanges, key)) {
        json_t *posts = json_array();
        for (int i = 0; i < server->round.nodes; i++)
            json_array_append_new(posts, json_null());
        json_object_set_new(server->exchanges, key,
                            json_pack("{so si}", "posts", posts, "count", 0));
    }
    return json_object_get(server->exchanges, key);
}

json_t *exchange_reduce(struct server *server, const char *key)
{
    json_t *answer = server->reduce(key, json_object_get(exchange_of(server, key), "posts"));
    json_object_set_new(server->exchanges, key, json_true());
    return answer ? answer : json_object();
}

void exchange_answer(struct server *server, const char *kind, json_t *fields, json_t *answer)
{
    json_auto_t *message = fields;
    json_auto_t *each = json_incref(json_object_get(answer, "each"));
    json_object_del(answer, "each");
    json_object_set(message, "value", answer);
    json_object_set_new(message, "round", json_integer(server->round.number));
    for (size_t i = 0; i < server->count; i++) {
        const struct slot *slot = peer_slot(server, server->peers[i]);
        if (!slot || slot->rank < 0)
            continue;
        json_object_del(answer, "own");
        json_object_set(answer, "own", json_array_get(each, (size_t)slot->rank));
        link_send(server->peers[i]->link, kind, json_incref(message));
    }
    json_object_del(answer, "own");
}

void exchange_post(struct server *server, const struct slot *slot, const char *key,
                   const json_t *message)
{
    json_t *exchange = exchange_of(server, key);
    json_t *posts = json_object_get(exchange, "posts");
    json_t *value = json_object_get(message, "value");
    if (!json_is_null(json_array_get(posts, (size_t)slot->rank)) || !json_is_object(value))
        return;
    json_int_t count = field_int(exchange, "count") + 1;
    json_int_t among = field_int(message, "among");
    json_array_set(posts, (size_t)slot->rank, value);
    json_object_set_new(exchange, "count", json_integer(count));
    /* Only the round knows when all nodes have ended, since some may have left. */
    if (count < (among > 0 ? among : server->round.nodes) || strcmp(key, "ended") == 0)
        return;
    json_auto_t *answer = exchange_reduce(server, key);
    exchange_answer(server, "answer", json_pack("{ss}", "key", key), answer);
}

void exchange_share(struct server *server, const struct peer *peer, const json_t *message)
{
    const char *key = field_text(message, "key");
    json_t *exchange = exchange_of(server, key);
    json_t *posts = json_object_get(exchange, "posts");
    size_t node = (size_t)peer_slot(server, peer)->rank;
    if (json_array_set(posts, node, json_object_get(message, "value")) < 0)
        return;
    /* Otherwise the work would grow with the square of the nodes. */
    if (server->now >= field_number(exchange, "until"))
        fields_add(exchange,
                   json_pack("{so? sf}", "answer", server->reduce(key, posts), "until",
                             server->now + (SECONDS_FOR_EACH_NODE * server->round.nodes)));
    link_send(peer->link, "answer",
              json_pack("{ss sO si}", "key", key, "value", json_object_get(exchange, "answer"),
                        "round", server->round.number));
}
