/* What other users, and damaged records, can put before `ps` and `--gpus auto`. */
#include "launcher/cmd/ps_data.h"
#include "launcher/gpus/reservation.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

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

TARGET(records)
{
    json_auto_t *objects = fuzz_objects(text);
    json_auto_t *overview = json_pack("{sO sO}", "jobs", objects, "gpus", objects);
    AUTO_FREE char *screen = overview_screen(overview, size % 200);
    REQUIRE(!strpbrk(screen, "\033\r\a"));
}
