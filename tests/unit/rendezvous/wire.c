#include "rendezvous/wire.h"
#include "tests/unit/unit.h"

struct pair {
    struct wire endpoint, node;
};

static void carry(struct wire *from, struct wire *to)
{
    text_add(&to->in, text_get(&from->out), from->out.length);
    text_free(&from->out);
}

static struct pair shake_hands(const char *endpoints, const char *nodes)
{
    struct pair pair;
    wire_open(&pair.endpoint, true, endpoints);
    wire_open(&pair.node, false, nodes);
    for (int turn = 0; turn < 2; turn++) {
        carry(&pair.endpoint, &pair.node);
        ck_assert(!wire_next(&pair.node));
        carry(&pair.node, &pair.endpoint);
        ck_assert(!wire_next(&pair.endpoint));
    }
    return pair;
}

static void part(struct pair *pair)
{
    wire_close(&pair->endpoint);
    wire_close(&pair->node);
}

static void say(struct wire *wire)
{
    json_auto_t *message = json_pack("{ss}", "is", "alarm");
    ck_assert(wire_send(wire, message));
}

static bool hears(struct wire *wire, const struct text *bytes)
{
    text_add(&wire->in, bytes->data, bytes->length);
    json_auto_t *message = wire_next(wire);
    return message != NULL;
}

static const struct {
    const char *endpoints, *nodes;
    enum wire_state endpoint, node;
} meetings[] = {
    {NULL, NULL, WIRE_OPEN, WIRE_OPEN},
    {"a", "a", WIRE_OPEN, WIRE_OPEN},
    {"a", "b", WIRE_OTHER_SECRET, WIRE_OTHER_SECRET},
    {"a", NULL, WIRE_LACKS_SECRET, WIRE_NEEDS_SECRET},
    {NULL, "a", WIRE_NEEDS_SECRET, WIRE_LACKS_SECRET},
};

TABLE_TEST(both_ends_prove_the_secret, meetings)
{
    struct pair pair = shake_hands(meetings[_i].endpoints, meetings[_i].nodes);
    ck_assert(pair.endpoint.state == meetings[_i].endpoint && pair.node.state == meetings[_i].node);
    part(&pair);
}

TEST(no_changed_bit_goes_unnoticed)
{
    for (size_t bit = 0; bit < 8 * (4 + strlen("{'is':'alarm'}") + WIRE_MAC); bit++) {
        struct pair pair = shake_hands("a", "a");
        say(&pair.node);
        ((unsigned char *)pair.node.out.data)[bit / 8] ^= (unsigned char)(1U << bit % 8);
        ck_assert(!hears(&pair.endpoint, &pair.node.out));
        part(&pair);
    }
}

TEST(a_message_is_good_once_one_way_and_on_one_link)
{
    struct pair pair = shake_hands("a", "a");
    struct pair other = shake_hands("a", "a");
    say(&pair.node);
    ck_assert(hears(&pair.endpoint, &pair.node.out));
    struct wire *fooled[] = {&pair.endpoint, &pair.node, &other.endpoint};
    for (size_t i = 0; i < COUNT_OF(fooled); i++)
        ck_assert(!hears(fooled[i], &pair.node.out) && fooled[i]->state == WIRE_FORGED);
    part(&pair);
    part(&other);
}

TEST(a_recorded_handshake_opens_no_second_link)
{
    struct pair pair;
    struct wire second;
    wire_open(&pair.endpoint, true, "a");
    wire_open(&second, true, "a");
    wire_open(&pair.node, false, "a");
    hears(&pair.node, &pair.endpoint.out);
    hears(&pair.endpoint, &pair.node.out);
    hears(&second, &pair.node.out);
    ck_assert(pair.endpoint.state == WIRE_OPEN && second.state == WIRE_OTHER_SECRET);
    part(&pair);
    wire_close(&second);
}
