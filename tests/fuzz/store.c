/* What the store's clients send. */
#include "rendezvous/store/session.h"
#include "tests/fuzz/fuzz.h"
#include "tests/unit/rendezvous/store/table_close.h"

static void serve(struct session *session, struct span bytes, bool reads)
{
    while (session_run(session, bytes) && reads) {
        text_free(&session->output);
        bytes.length = 0;
    }
    REQUIRE(session->output.length <= 3 * SESSION_OUTPUT_MAX);
}

/* Three clients take turns. A piece starts with a byte that says whose it is, and how long. The
 * first never reads, and the last has not sent the magic number. */
TARGET(store)
{
    enum { LIMIT = 6000 };
    struct session sessions[3];
    struct first_group group = {.world_size = 3};
    table_open();
    for (int i = 0; i < 3; i++)
        sessions[i] = (struct session){.memory_limit = LIMIT, .validated = i < 2};
    for (size_t at = 0, length; at < size; at += length) {
        unsigned char choice = (unsigned char)text[at++];
        struct session *session = &sessions[choice % 3];
        length = choice / 3U < size - at ? choice / 3U : size - at;
        serve(session, (struct span){text + at, length}, session != sessions);
        if (first_group_note_wait(&group, &session->waiter))
            json_decref(first_group_absent(&group));
        for (struct session *woken; (woken = session_next_woken());)
            serve(woken, (struct span){0}, woken != sessions);
        if (session->refusal) {
            session_close(session);
            *session = (struct session){.memory_limit = LIMIT, .validated = true};
        }
        REQUIRE(table.used <= LIMIT + (2 * size));
    }
    for (int i = 0; i < 3; i++)
        session_close(&sessions[i]);
    table_close();
    REQUIRE(table.used == 0 && table.values == 0);
}
