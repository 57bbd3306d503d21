#include "launcher/process/loop.h"
#include "launcher/watch/misuse_warnings.h"
#include "tests/unit/unit.h"

TEST(nccl_timeout_has_five_minutes_from_the_ranks_start_to_reach_them)
{
    struct slips slips = {0};
    struct watch_state watch = {
        .plan = &(struct plan){.config = &(struct config){.nccl_timeout = 60, .hook = true}},
        .began = loop_now() - 299};
    slips_review_ranks(&slips, &watch, false);
    ck_assert(!slips.timeout_settled);
    watch.began -= 2;
    slips_review_ranks(&slips, &watch, false);
    ck_assert(slips.timeout_settled);
}
