/* What other launchers, and strangers, send. */
#include "launcher/job/nodes.h"
#include "rendezvous/server.h"
#include "tests/fuzz/fuzz.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

static void carry(struct wire *from, struct wire *to)
{
    text_add(&to->in, text_get(&from->out), from->out.length);
    text_free(&from->out);
    json_decref(wire_next(to));
}

/* At each stage of the handshake, on either end, and in pieces of any size. */
TARGET(wire)
{
    unsigned choice = (unsigned char)*text;
    struct wire ends[2];
    wire_open(&ends[0], true, "secret");
    wire_open(&ends[1], false, "secret");
    for (unsigned turn = 0; turn < choice % 4; turn++)
        carry(&ends[turn % 2], &ends[1 - (turn % 2)]);
    struct wire *victim = &ends[choice / 4 % 2];
    for (size_t at = 1, piece = 1 + (choice / 8); at < size; at += piece) {
        text_add(&victim->in, text + at, at + piece < size ? piece : size - at);
        REQUIRE(!wire_next(victim));
    }
    wire_close(&ends[0]);
    wire_close(&ends[1]);
}

/* Three nodes that know the secret, and say anything. */
TARGET(endpoint)
{
    struct rdzv_settings rdzv = {.purpose = "launch",
                                 .run_id = "r",
                                 .is_static = size % 4 == 0,
                                 .least = 2,
                                 .most = size % 2 ? 3 : 2,
                                 .max_restarts = 1,
                                 .join_timeout = 20,
                                 .silence = 8,
                                 .link_timeout = 10};
    int fds[3][2];
    struct port port = {.socket = eventfd(0, EFD_CLOEXEC), .lock = -1};
    struct server *server = server_open(&rdzv, port, nodes_reduce, &fds[0][0], 0);
    struct link *nodes[3];
    for (int i = 0; i < 3; i++) {
        if (i && socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds[i]) == 0)
            admission_add(server, fds[i][1]);
        nodes[i] = link_open(fds[i][0], -1, NULL, false, NULL);
        nodes[i]->ended = false; /* it needs no epoll set */
        for (int turn = 0; turn < 2; turn++) {
            link_pump(nodes[i]);
            link_next(nodes[i]);
            server_step(server, 0);
        }
    }
    json_auto_t *messages = fuzz_objects(text);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        AUTO_FREE char *kind = xstrdup(field_text(message, "is"));
        link_send(nodes[(size_t)field_int(message, "from") % 3], kind, json_incref(message));
        server_step(server, (double)i);
    }
    for (int i = 0; i < 3; i++)
        link_close(&nodes[i]);
    server_step(server, 1000);
    server_close(&server);
}

TARGET(posts)
{
    static const char *const keys[] = {"ended",      "hang/1",    "facts", "addresses/0", "reach/0",
                                       "offers/1/0", "probe/1/0", "port",  "usage"};
    json_auto_t *posts = fuzz_objects(text);
    json_array_append_new(posts, json_null());
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_auto_t *answer = nodes_reduce(keys[i], posts);
        AUTO_CAUSE struct cause cause = {0};
        cause_from_json(&cause, answer);
    }
}
