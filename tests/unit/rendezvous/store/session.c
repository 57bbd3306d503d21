#include "rendezvous/store/session.h"
#include "tests/unit/rendezvous/store/table_close.h"
#include "tests/unit/unit.h"

#define MIB ((size_t)1 << 20)

static void add_number(struct text *text, uint64_t number)
{
    text_add(text, (const char *)&number, sizeof number);
}

/* `form` has an s for each string, and an n for each number, which is a size_t. */
static void add_request(struct text *text, enum query query, const char *form, va_list args)
{
    text_add(text, &(char){(char)query}, 1);
    for (; *form; form++) {
        const char *string = *form == 's' ? va_arg(args, const char *) : NULL;
        add_number(text, string ? strlen(string) : va_arg(args, size_t));
        text_printf(text, "%s", string ? string : "");
    }
}

static void queue_up(struct text *text, enum query query, const char *form, ...)
{
    va_list args;
    va_start(args, form);
    add_request(text, query, form, args);
    va_end(args);
}

/* Gives whether more is to be sent. */
static bool ask(struct session *session, enum query query, const char *form, ...)
{
    AUTO_TEXT struct text bytes = {0};
    va_list args;
    va_start(args, form);
    add_request(&bytes, query, form, args);
    va_end(args);
    return session_run(session, (struct span){bytes.data, bytes.length});
}

static void join(struct session *session, size_t memory_limit)
{
    *session = (struct session){.memory_limit = memory_limit};
    session_run(session, (struct span){"\0\xce\xf7\x85\x3c", 5});
    ck_assert(session->validated);
}

static void take_replies(struct session *session, struct text *replies)
{
    for (bool more = true; more;) {
        more = session_run(session, (struct span){0});
        text_add(replies, text_get(&session->output), session->output.length);
        text_free(&session->output);
    }
}

#define ASSERT_REPLY(session, expected)                                                            \
    do {                                                                                           \
        AUTO_TEXT struct text replies = {0};                                                       \
        take_replies(session, &replies);                                                           \
        ck_assert_uint_eq(replies.length, sizeof(expected) - 1);                                   \
        ck_assert_mem_eq(replies.data, expected, sizeof(expected) - 1);                            \
    } while (0)

static void close_all(struct session *sessions, size_t count)
{
    for (size_t i = 0; i < count; i++)
        session_close(&sessions[i]);
    table_close();
    ck_assert_uint_eq(table.used, 0);
}

static char *filled(size_t length, char letter)
{
    return memset(xcalloc(length + 1, 1), letter, length);
}

TEST(the_replies_do_not_depend_on_where_the_bytes_are_cut)
{
    static const char *const words[] = {"", "a", "b", "12", "a longer one"};
    FOR_SEEDS (200) {
        AUTO_TEXT struct text stream = {0};
        for (int i = 0; i < 12; i++) {
            const char *key = RANDOM_ITEM(words);
            queue_up(&stream, random_below(2) ? QUERY_APPEND : QUERY_QUEUE_PUSH, "ss", key,
                     RANDOM_ITEM(words));
            queue_up(&stream, QUERY_MULTI_GET, "nss", (size_t)2, key, RANDOM_ITEM(words));
            queue_up(&stream, QUERY_BARRIER, "sn", "count", (size_t)random_below(12));
            queue_up(&stream, random_below(2) ? QUERY_DELETE_KEY : QUERY_QUEUE_POP, "s",
                     RANDOM_ITEM(words));
        }
        struct text replies[2] = {0};
        for (int whole = 0; whole < 2; whole++) {
            struct session session;
            table_open();
            join(&session, MIB);
            for (size_t at = 0, piece; at < stream.length; at += piece) {
                piece = whole ? stream.length : 1 + random_below(20);
                piece = at + piece < stream.length ? piece : stream.length - at;
                session_run(&session, (struct span){stream.data + at, piece});
            }
            take_replies(&session, &replies[whole]);
            ck_assert(!session.refusal && !session.input.length);
            close_all(&session, 1);
        }
        ck_assert_uint_eq(replies[0].length, replies[1].length);
        ck_assert_mem_eq(replies[0].data, replies[1].data, replies[0].length);
        text_free(&replies[0]);
        text_free(&replies[1]);
    }
}

TEST(a_push_wakes_the_oldest_waiter_alone_and_a_failed_compare_set_nobody)
{
    struct session all[4];
    table_open();
    for (size_t i = 0; i < 4; i++)
        join(&all[i], MIB);
    for (size_t i = 1; i < 4; i++)
        ask(&all[i], QUERY_WAIT, "ns", (size_t)1, "key");
    ask(&all[0], QUERY_COMPARE_SET, "sss", "key", "old", "new");
    ck_assert_ptr_null(session_next_woken());
    ask(&all[1], QUERY_CANCEL_WAIT, "");
    ASSERT_REPLY(&all[1], "\1");
    ask(&all[0], QUERY_QUEUE_PUSH, "ss", "key", "item");
    ck_assert_ptr_eq(session_next_woken(), &all[2]);
    ck_assert_ptr_null(session_next_woken());
    ASSERT_REPLY(&all[2], "\0");
    ASSERT_REPLY(&all[3], "");
    close_all(all, 4);
}

TEST(a_value_that_many_read_is_held_once_and_stays_as_it_was_asked_for)
{
    static struct session all[100];
    AUTO_FREE char *value = filled(4 * MIB, 'x');
    table_open();
    for (size_t i = 0; i < COUNT_OF(all); i++)
        join(&all[i], 16 * MIB);
    ask(&all[0], QUERY_SET, "ss", "key", value);
    for (size_t i = 1; i < COUNT_OF(all); i++) {
        ck_assert(ask(&all[i], QUERY_MULTI_GET, "nss", (size_t)2, "key", "key"));
        ck_assert_uint_le(all[i].output.length, 2 * SESSION_OUTPUT_MAX);
    }
    ck_assert_uint_lt(table.used, 5 * MIB);
    ask(&all[0], QUERY_APPEND, "ss", "key", "more");
    ask(&all[0], QUERY_DELETE_KEY, "s", "key");
    AUTO_TEXT struct text replies = {0};
    take_replies(&all[1], &replies);
    ck_assert_uint_eq(replies.length, 2 * (8 + (4 * MIB)));
    ck_assert(strcmp(replies.data + 16 + (4 * MIB), value) == 0);
    close_all(all, COUNT_OF(all));
}

TEST(the_copies_that_appends_make_count_towards_the_limit)
{
    static struct session all[10];
    AUTO_FREE char *value = filled(4 * MIB, 'x');
    table_open();
    for (size_t i = 0; i < COUNT_OF(all); i++)
        join(&all[i], 11 * MIB);
    ask(&all[0], QUERY_SET, "ss", "key", value);
    for (size_t i = 1; !all[0].refusal; i++) {
        ask(&all[i], QUERY_GET, "s", "key");
        ask(&all[0], QUERY_APPEND, "ss", "key", "more");
    }
    ck_assert_uint_le(table.used, 11 * MIB);
    close_all(all, COUNT_OF(all));
}

TEST(a_full_store_refuses_only_what_would_add_to_it)
{
    struct session all[2];
    AUTO_FREE char *value = filled(1000, 'x');
    table_open();
    join(&all[0], MIB);
    join(&all[1], MIB);
    int stored = 0;
    for (; !all[0].refusal; stored++) {
        AUTO_FREE char *key = xformat("%d", stored);
        ask(&all[0], QUERY_SET, "ss", key, value);
    }
    ck_assert_int_eq(all[0].refusal, REFUSAL_MEMORY);
    ck_assert_int_gt(stored, 700);
    ck_assert_uint_le(table.used - all[0].counted, MIB);
    for (const char *key = "012345"; *key; key++)
        ask(&all[1], QUERY_DELETE_KEY, "s", (char[]){*key, 0});
    ask(&all[1], QUERY_SET, "ss", "room", value);
    ck_assert(!all[1].refusal && table_find((struct span){"room", 4}));
    close_all(all, 2);
}

TEST(clients_that_never_read_a_list_leave_room_for_keys)
{
    static struct session all[200];
    table_open();
    for (size_t i = 0; i < COUNT_OF(all); i++)
        join(&all[i], 16 * MIB);
    for (int i = 0; i < 20000; i++) {
        AUTO_FREE char *key = xformat("%d", i);
        ask(&all[0], QUERY_SET, "ss", key, "");
    }
    for (size_t i = 1; i < COUNT_OF(all); i++)
        ask(&all[i], QUERY_LIST_KEYS, "");
    ask(&all[0], QUERY_SET, "ss", "more", "");
    ck_assert(!all[0].refusal && !all[1].refusal && all[199].refusal == REFUSAL_MEMORY);
    close_all(all, COUNT_OF(all));
}

static const struct {
    enum query query;
    const char *form;
    size_t number;
    enum refusal refusal;
} headers[] = {
    {QUERY_GET, "n", STORE_KEY_MAX, REFUSAL_NONE},
    {QUERY_GET, "n", STORE_KEY_MAX + 1, REFUSAL_KEY},
    {QUERY_GET, "n", SIZE_MAX, REFUSAL_KEY},
    {QUERY_SET, "sn", 100 * MIB, REFUSAL_NONE},
    {QUERY_SET, "sn", STORE_VALUE_MAX, REFUSAL_MEMORY},
    {QUERY_SET, "sn", STORE_VALUE_MAX + 1, REFUSAL_VALUE},
    {QUERY_WAIT, "n", STORE_ITEMS_MAX, REFUSAL_NONE},
    {QUERY_MULTI_SET, "n", STORE_ITEMS_MAX + 1, REFUSAL_ITEMS},
    {QUERY_BARRIER + 1, "n", 0, REFUSAL_UNKNOWN},
};

TABLE_TEST(a_length_is_judged_before_its_bytes_come, headers)
{
    struct session session;
    table_open();
    join(&session, 512 * MIB);
    if (*headers[_i].form == 's')
        ask(&session, headers[_i].query, "sn", "key", headers[_i].number);
    else
        ask(&session, headers[_i].query, "n", headers[_i].number);
    ck_assert_int_eq(session.refusal, headers[_i].refusal);
    ck_assert_uint_lt(table.used, 100);
    close_all(&session, 1);
}
