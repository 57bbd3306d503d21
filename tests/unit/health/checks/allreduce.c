#include "health/checks/checks.h"
#include "tests/unit/unit.h"

/* Published results and pass marks of healthy machines, in GB/s. */
static const struct {
    int gpus, capability, nvlinks, generation;
    double healthy, limit;
} machines[] = {
    {8, 70, 6, 3, 110, 72},   {8, 80, 12, 4, 228, 144},  {4, 80, 0, 4, 25, 6},
    {2, 90, 12, 5, 116, 90},  {8, 90, 18, 5, 460, 216},  {8, 90, 18, 5, 431, 216},
    {4, 90, 18, 5, 363, 216}, {8, 100, 18, 5, 646, 432}, {4, 100, 18, 5, 673, 432},
};

TABLE_TEST(every_published_bandwidth_is_above_the_limit_at_a_launch, machines)
{
    struct gpu cards[8];
    struct rank_result ranks[8] = {0};
    AUTO_GPU_SET struct gpu_set gpus = {0};
    AUTO_STRV struct strv ends = {0};
    for (int link = 0; link < machines[_i].nvlinks; link++)
        strv_add(&ends, "switch");
    for (int i = 0; i < machines[_i].gpus; i++) {
        cards[i] = (struct gpu){.index = i,
                                .bus_id = "",
                                .capability = machines[_i].capability,
                                .nvlink_ends = ends,
                                .nvlink_peers = ends.count ? 0xff : 0,
                                .pcie_max_generation = machines[_i].generation,
                                .pcie_max_width = 16,
                                .pcie_port_width = 16};
        gpu_set_add(&gpus, &cards[i]);
    }
    AUTO_TEXT struct text why = {0};
    double limit = check_least_busbw(
        &gpus, &(struct probe_result){.bytes = PROBE_BYTES, .ranks.items = ranks}, &why);
    ck_assert_double_eq_tol(limit, machines[_i].limit, 0.01);
    ck_assert(limit < 0.8 * machines[_i].healthy); /* most were measured at larger sizes */
}
