/* What other launchers, and strangers, send. */
#include "launcher/job/nodes.h"
#include "base/abstract_socket.h"
#include "base/host.h"
#include "rendezvous/link.h"
#include "rendezvous/server.h"
#include "tests/fuzz/fuzz.h"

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

static void ignore_messages(struct conn *conn)
{
    for (json_t *message; (message = link_next((struct link *)conn));)
        json_decref(message);
}

/* The loop's clock skips these seconds. CPU time does too, or it would look like a freeze. */
static time_t skipped;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage)
 */
int __real_clock_gettime(clockid_t clock, struct timespec *now);
int __wrap_clock_gettime(clockid_t clock, struct timespec *now);

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = __real_clock_gettime(clock, now);
    if (clock == CLOCK_MONOTONIC || clock == CLOCK_THREAD_CPUTIME_ID)
        now->tv_sec += skipped;
    return result;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage) */

static void serve(int turns)
{
    while (turns--)
        loop_turn(0);
}

/* Three nodes that know the secret, and say anything. */
TARGET(endpoint)
{
    static const struct conn_kind kind = {.size = sizeof(struct link), .received = ignore_messages};
    struct rdzv_settings rdzv = {.purpose = "launch",
                                 .run_id = "r",
                                 .is_static = size % 4 == 0,
                                 .least = 2,
                                 .most = size % 2 ? 3 : 2,
                                 .max_restarts = 1,
                                 .join_timeout = 20,
                                 .silence = 8,
                                 .link_timeout = 10};
    REQUIRE(loop_is_open() || loop_open(&(struct error){0}) == 0);
    struct label name = make_label("fuzz/%s", random_uuid().text);
    struct port port = {.socket = abstract_bind(name.text), .lock = -1};
    int own = server_open(&rdzv, port, nodes_reduce);
    REQUIRE(own >= 0);
    struct link *nodes[3];
    for (int i = 0; i < 3; i++) {
        nodes[i] = conn_open(i ? abstract_connect(name.text) : own, &kind, NULL);
        link_begin(nodes[i], false, NULL);
    }
    serve(4);
    json_auto_t *messages = fuzz_objects(text);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        struct link *node = nodes[(size_t)field_int(message, "from") % 3];
        REQUIRE(node->wire.state == WIRE_OPEN);
        AUTO_FREE char *what = xstrdup(field_text(message, "is"));
        skipped += MAX(field_int(message, "after"), 0) % 30;
        link_send(node, what, json_incref(message));
        serve(1);
    }
    skipped += (time_t)(size % 3) * 12; /* past the silence, or past the join timeout too */
    serve(1);
    for (int i = 3; i-- > 0;) {
        wire_close(&nodes[i]->wire);
        conn_close(&nodes[i]->conn);
        serve(1);
    }
    server_close();
    serve(1);
}

TARGET(posts)
{
    static const char *const keys[] = {"ended",      "hang/1",  "facts", "addresses/0", "reach/0",
                                       "offers/1/0", "probe/1", "port",  "usage"};
    json_auto_t *posts = fuzz_objects(text);
    json_array_append_new(posts, json_null());
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_auto_t *answer = nodes_reduce(keys[i], posts);
        AUTO_CAUSE struct cause cause = {0};
        cause_from_json(&cause, answer);
    }
}
