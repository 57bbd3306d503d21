#include "health/diagnosis.h"
#include "tests/unit/unit.h"

/* An imaginary node of eight GPUs, where a probe that hangs costs its whole timeout. */
#define GPUS 8
#define TIMEOUT 120
static unsigned bad_together;
static bool needs_partner;
static bool curable;
static double now;

static double read_now(void)
{
    return now;
}

static unsigned mask_of(const struct gpu_set *set)
{
    unsigned mask = 0;
    for (size_t i = 0; i < set->count; i++)
        mask |= 1U << set->gpus[i]->index;
    return mask;
}

static struct probe_verdict run(const struct probe_plan *plan)
{
    bool cured = curable && env_get(plan->env, "NCCL_P2P_DISABLE");
    bool hangs = !cured && (mask_of(&plan->gpus) & bad_together) == bad_together &&
                 (plan->gpus.count > 1 || !needs_partner);
    now += hangs ? plan->timeout : 1 + (double)(random_below(4) * plan->gpus.count);
    return (struct probe_verdict){.status = hangs ? PROBE_HUNG : PROBE_PASSED};
}

TEST(any_bad_gpu_or_pair_is_found_within_the_budget)
{
    struct gpu cards[GPUS];
    AUTO_GPU_SET struct gpu_set all = {0};
    AUTO_STRV struct strv interfaces = strv_split("lo eth0", " ");
    for (int i = 0; i < GPUS; i++) {
        cards[i] = (struct gpu){.index = i};
        gpu_set_add(&all, &cards[i]);
    }
    FOR_SEEDS (2000) {
        unsigned one = 1U << random_below(GPUS);
        bad_together = random_below(8) ? one | 1U << random_below(GPUS) : 0;
        needs_partner = random_below(2);
        curable = random_below(2);
        now = TIMEOUT;
        struct diagnosis diagnosis = {.plan.timeout = TIMEOUT,
                                      .run = run,
                                      .now = read_now,
                                      .deadline = 9.5 * TIMEOUT,
                                      .interfaces = &interfaces};
        AUTO_TEXT struct text story = {0};
        AUTO_GPU_SET struct gpu_set guilty = diagnosis_narrow(&diagnosis, &all, 0, &story);
        AUTO_FREE char *found = diagnosis_find_workaround(
            &diagnosis, &all, &(struct probe_verdict){.status = PROBE_HUNG}, &story);
        ck_assert_msg(mask_of(&guilty) == (bad_together ? bad_together : 0xff), "seed %u: %s", seed,
                      story.data);
        ck_assert_msg(now <= diagnosis.deadline && (found != NULL) == curable, "seed %u: %s", seed,
                      story.data);
    }
}

static struct probe_verdict always_passes(const struct probe_plan *plan)
{
    (void)plan;
    return (struct probe_verdict){.status = PROBE_PASSED};
}

TEST(a_fault_that_does_not_come_back_gets_no_workaround)
{
    const struct gpu_set one = {(const struct gpu *[]){&(struct gpu){0}}, 1};
    struct diagnosis diagnosis = {.plan.timeout = TIMEOUT,
                                  .run = always_passes,
                                  .now = read_now,
                                  .deadline = 1e9,
                                  .interfaces = &(struct strv){0}};
    AUTO_TEXT struct text fix = {0};
    ck_assert_ptr_null(diagnosis_find_workaround(
        &diagnosis, &one, &(struct probe_verdict){.status = PROBE_ERROR}, &fix));
    ck_assert_ptr_nonnull(strstr(fix.data, "comes and goes"));
}
