/* What other users, and damaged records, can put before `ps`, `show` and `--gpus auto`. */
#include "launcher/cmd/ps_jobs.h"
#include "launcher/cmd/show_screen.h"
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
    json_decref(ps_queue_make(&snapshot, &(struct inventory){0}));
}

TARGET(records)
{
    json_auto_t *objects = fuzz_objects(text);
    AUTO_RECORDS struct records records = {0};
    for (size_t i = 0; i < json_array_size(objects); i++) {
        struct record *job = records_keep(&records, &(struct record){0});
        record_from_json(job, json_array_get(objects, i));
        json_decref(record_to_json(job));
        json_decref(record_to_listed(job));
        AUTO_FREE char *screen = show_screen(job, (struct screen){size % 200, 24});
        REQUIRE(!strpbrk(screen, "\033\r\a"));
        json_auto_t *shown = record_to_shown(job);
        json_auto_t *usages = json_pack("[O]", json_object_get(shown, "usage"));
        json_decref(bottleneck_find(usages));
    }
    AUTO_TEXT struct text table = {0};
    ps_jobs_print(&table, records.all, NULL, (struct screen){size % 200, size % 30});
    REQUIRE(!strpbrk(text_get(&table), "\033\r\a"));
    json_decref(record_parse_start(text, NULL));
}
