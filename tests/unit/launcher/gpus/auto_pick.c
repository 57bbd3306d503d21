#include "launcher/gpus/allocation.h"
#include "tests/unit/unit.h"

/* Two NVLink islands, of the even and the odd cards. `busy` has a bit for each card. */
static struct inventory islands(unsigned busy)
{
    json_t *gpus = json_array();
    for (int i = 0; i < 8; i++) {
        AUTO_FREE char *uuid = xformat("GPU-%d", i);
        json_array_append_new(gpus, json_pack("{si si si ss si si}", "index", i, "pci_ordinal", i,
                                              "default_ordinal", i, "uuid", uuid, "nvlink_peers",
                                              0x55 << (i % 2), "memory_used",
                                              (int)(busy >> i & 1) << 30));
    }
    struct inventory inventory;
    inventory_from_json(&inventory, json_pack("{ss so}", "driver", "ready", "gpus", gpus));
    return inventory;
}

TEST(auto_takes_only_free_gpus_and_one_island_where_one_is_enough)
{
    FOR_SEEDS (500) {
        unsigned busy = random_below(256);
        busy &= random_below(256);
        AUTO_INVENTORY struct inventory inventory = islands(busy);
        struct reservation other = {.uuid = "GPU-2", .job = "0badc0de"};
        int count = 1 + (int)random_below(6);
        struct config config = {.env = (char *[]){NULL}, .sharing.auto_count = count};
        AUTO_GPU_SET struct gpu_set picked = {0};
        struct error err;
        AUTO_GPU_SURVEY struct gpu_survey survey = {0};
        enum pick pick =
            gpu_survey(&survey, &config, &inventory, NULL, &(struct reservations){&other, 1}, &err);
        if (pick == PICKED)
            gpu_pick_closest(&picked, &survey.available, survey.needed);
        unsigned available = ~(busy | 1U << 2) & 0xff;
        ck_assert_int_eq(pick, __builtin_popcount(available) >= count ? PICKED : PICK_LATER);
        unsigned taken = 0;
        for (size_t i = 0; i < picked.count; i++)
            taken |= 1U << picked.items[i]->index;
        ck_assert(!(taken & ~available) && __builtin_popcount(taken) == (pick ? 0 : count));
        if (__builtin_popcount(available & 0x55) >= count ||
            __builtin_popcount(available & 0xaa) >= count)
            ck_assert(!(taken & 0x55) || !(taken & 0xaa));
    }
}

TEST(gpus_that_cannot_be_told_apart_each_get_a_slot)
{
    struct label uuid = make_label("GPU-test-%d", getpid());
    struct gpu gpu = {.uuid = uuid.text};
    struct reserved_gpus held = {0};
    reservation_join(&held, &(struct gpu_set){(const struct gpu *[]){&gpu, &gpu}, 2}, "1a2b3c4d");
    ck_assert_uint_eq(held.count, 4);
    reservation_release(&held);
    free(held.items);
}
