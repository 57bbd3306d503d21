/* What other users, and damaged records, can put before `ps`, `show` and `--gpus auto`. */
#include "health/performance/bottleneck.h"
#include "launcher/cmd/ps_table.h"
#include "launcher/cmd/show_screen.h"
#include "launcher/records/show.h"
#include "tests/fuzz/fuzz.h"

TARGET(reservations)
{
    AUTO_STRV struct strv names = strv_split(text, "\n");
    AUTO_STRV struct strv env = strv_split("GPULAUNCH_JOB_ID=5c1e07aa", " ");
    AUTO_RESERVATIONS struct reservations all = reservations_parse(&names, env.items);
    REQUIRE(all.count <= names.count);
    for (size_t i = 0; i < all.count; i++) {
        AUTO_TEXT struct text words = {0};
        reservation_describe(&words, &all.items[i]);
        REQUIRE(all.items[i].slot >= 0 && all.items[i].age >= 0);
    }
}

TARGET(tickets)
{
    AUTO_STRV struct strv names = strv_split(text, "\n");
    AUTO_SNAPSHOT struct snapshot snapshot = {.tickets = tickets_parse(&names, 1),
                                              .facts = {.now = 1.8e9, .idle = size}};
    AUTO_FREE struct queue_standing *standings = queue_decide(&snapshot.tickets, &snapshot.facts);
    for (size_t i = 0; i < snapshot.tickets.count; i++)
        REQUIRE(standings[i].turn != TURN_NOW ||
                count_gpus(standings[i].allowed) >= snapshot.tickets.items[i].count);
    struct ps_queue queue = ps_queue_make(&snapshot, &(struct inventory){0});
    ps_queue_free(&queue);
}

TARGET(records)
{
    json_auto_t *objects = fuzz_objects(text);
    struct ps_view view = {.problem = ""};
    for (size_t i = 0; i < json_array_size(objects); i++) {
        struct record *record = APPEND(view.jobs.items, view.jobs.count);
        record_from_json(record, json_array_get(objects, i));
        json_decref(record_to_json(record));
        json_auto_t *job = show_to_json(record);
        AUTO_FREE char *shown = show_screen(job, size % 200, 1e9);
        REQUIRE(!strpbrk(shown, "\033\r\a"));
        json_auto_t *usages = json_pack("[O]", json_object_get(job, "usage"));
        json_decref(bottleneck_find(usages));
    }
    AUTO_FREE char *screen = ps_table(&view, size % 200);
    records_free(&view.jobs);
    REQUIRE(!strpbrk(screen, "\033\r\a"));
}
