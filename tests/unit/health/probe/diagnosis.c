#include "health/probe/diagnosis.h"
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
        mask |= 1U << set->items[i]->index;
    return mask;
}

static struct probe_result run(const struct probe_plan *plan)
{
    bool cured = curable && env_get(plan->env, "NCCL_P2P_DISABLE");
    bool hangs = !cured && (mask_of(&plan->gpus) & bad_together) == bad_together &&
                 (plan->gpus.count > 1 || !needs_partner);
    now += hangs ? plan->timeout : 1 + (double)(random_below(4) * plan->gpus.count);
    return (struct probe_result){.status = hangs ? PROBE_HUNG : PROBE_PASSED};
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
                                      .plan.gpus = all,
                                      .run = run,
                                      .now = read_now,
                                      .plan.settings = &(struct nccl_settings){0},
                                      .deadline = 9.5 * TIMEOUT,
                                      .interfaces = &interfaces};
        AUTO_TEXT struct text story = {0};
        AUTO_GPU_SET struct gpu_set at_fault = diagnosis_narrow(&diagnosis, &all, 0, &story);
        AUTO_FREE char *found =
            workaround_find(&diagnosis, &(struct probe_result){.status = PROBE_HUNG}, &story);
        ck_assert_msg(mask_of(&at_fault) == (bad_together ? bad_together : 0xff), "seed %u: %s",
                      seed, story.data);
        ck_assert_msg(now <= diagnosis.deadline && (found != NULL) == curable, "seed %u: %s", seed,
                      story.data);
    }
}

static struct probe_result always_passes(const struct probe_plan *plan)
{
    (void)plan;
    return (struct probe_result){.status = PROBE_PASSED};
}

static struct probe_result passes_unless_forced(const struct probe_plan *plan)
{
    return (struct probe_result){.status = plan->forced ? PROBE_ERROR : PROBE_PASSED};
}

TEST(the_load_test_is_never_forced_on_a_gpu_that_has_become_busy)
{
    struct diagnosis diagnosis = {
        .plan.forced = true, .run = passes_unless_forced, .now = read_now, .deadline = INFINITY};
    struct gpu_set gpus = {0};
    ck_assert(diagnosis_probe(&diagnosis, &gpus, "", PROBE_DEEP).status == PROBE_ERROR);
    ck_assert(diagnosis_probe(&diagnosis, &gpus, "", PROBE_LOAD).status == PROBE_PASSED);
}

TEST(a_fault_that_does_not_come_back_gets_no_workaround)
{
    const struct gpu_set one = {(const struct gpu *[]){&(struct gpu){.capability = -1}}, 1};
    struct diagnosis diagnosis = {.plan.timeout = TIMEOUT,
                                  .plan.gpus = one,
                                  .run = always_passes,
                                  .now = read_now,
                                  .plan.settings = &(struct nccl_settings){0},
                                  .deadline = 1e9,
                                  .interfaces = &(struct strv){0}};
    AUTO_TEXT struct text fix = {0};
    ck_assert_ptr_null(
        workaround_find(&diagnosis, &(struct probe_result){.status = PROBE_ERROR}, &fix));
    ck_assert_ptr_nonnull(strstr(fix.data, "intermittent"));
}

/* A first all-reduce that takes `slow` seconds unless all of `cure` holds, after `start` seconds.
 */
static struct {
    const char *cure;
    double start, slow;
    double ends; /* when the fault goes away by itself; 0 for never */
} hang;

static struct probe_result run_hang(const struct probe_plan *plan)
{
    AUTO_STRV struct strv cure = strv_split(hang.cure, " ");
    AUTO_STRV struct strv env = strv_copy(plan->env);
    bool cured = true;
    for (size_t i = 0; i < cure.count; i++)
        cured &= strchr(cure.items[i], '=') ? strv_has(&env, cure.items[i])
                                            : !env_get(plan->env, cure.items[i]);
    double needed = cured || (hang.ends > 0 && now >= hang.ends) ? 1 : hang.slow;
    double allowed = fmin(plan->verify_timeout, plan->timeout - hang.start);
    struct probe_result verdict = {.status = needed <= allowed ? PROBE_PASSED : PROBE_HUNG};
    verdict.seconds[STAGE_INIT] = hang.start;
    verdict.seconds[STAGE_VERIFY] = fmin(needed, allowed);
    now += hang.start + verdict.seconds[STAGE_VERIFY];
    return verdict;
}

static char *no_file(const char *path)
{
    (void)path;
    return NULL;
}

/* Gives the cure that a launch finds. `now` then counts from the end of NCCL's start. */
static char *cure_at_a_launch(bool with_own_settings)
{
    AUTO_STRV struct strv interfaces = strv_split("lo eth0", " ");
    AUTO_STRV struct strv env = strv_split(
        with_own_settings ? "NCCL_ALGO=Ring NCCL_P2P_LEVEL=SYS NCCL_PROTO=LL NCCL_IB_TC=1" : "A=1",
        " ");
    AUTO_NCCL_SETTINGS struct nccl_settings settings = nccl_settings_read(env.items, no_file);
    struct diagnosis diagnosis = {
        .plan = {.gpus = {(const struct gpu *[]){&(struct gpu){.capability = -1}}, 1},
                 .env = env.items,
                 .settings = &settings,
                 .timeout = TIMEOUT,
                 .verify_timeout = FIRST_ALLREDUCE_TIMEOUT},
        .run = run_hang,
        .now = read_now,
        .deadline = 9.5 * TIMEOUT,
        .interfaces = &interfaces};
    now = -hang.start;
    struct probe_result hung = run_hang(&diagnosis.plan);
    AUTO_TEXT struct text fix = {0};
    return workaround_find_quickly(&diagnosis, &hung, &fix);
}

static const char *const cures[] = {
    "NCCL_P2P_DISABLE=1",       "NCCL_NVLS_ENABLE=0",     "NCCL_MNNVL_ENABLE=0",
    "NCCL_CUMEM_ENABLE=0",      "NCCL_IB_DISABLE=1",      "NCCL_SHM_DISABLE=1",
    "NCCL_CUMEM_HOST_ENABLE=0", "NCCL_SOCKET_IFNAME==lo", "NCCL_P2P_LEVEL",
};

TABLE_TEST(a_launch_names_the_cure_of_a_hang_within_100_seconds, cures)
{
    for (int start = 0; start <= 4; start++) {
        for (int own = !strchr(cures[_i], '='); own <= 1; own++) {
            hang = (__typeof__(hang)){cures[_i], start, INFINITY, 0};
            AUTO_FREE char *found = cure_at_a_launch(own);
            ck_assert_msg(found && strcmp(found, cures[_i]) == 0 && now < 100,
                          "start %d, own %d: %s at %g", start, own, found, now);
        }
    }
}

TEST(where_nccl_starts_slowly_the_cure_may_have_more_settings_than_it_needs)
{
    hang = (__typeof__(hang)){"NCCL_SHM_DISABLE=1", 15, INFINITY, 0};
    AUTO_FREE char *found = cure_at_a_launch(false);
    ck_assert(found && strstr(found, hang.cure) && now < 100);
}

TEST(an_all_reduce_that_is_only_slow_is_not_cured)
{
    hang = (__typeof__(hang)){"NCCL_P2P_DISABLE=1", 3, 50, 0};
    ck_assert_ptr_null(cure_at_a_launch(false));
}

TEST(a_hang_that_ends_by_itself_is_credited_to_no_setting)
{
    for (int start = 0; start <= 20; start++) {
        for (int ends = 20; ends <= 100; ends++) {
            hang = (__typeof__(hang)){"NEVER=1", start, INFINITY, ends};
            AUTO_FREE char *found = cure_at_a_launch(true);
            ck_assert_msg(!found, "start %d, ends at %d: %s", start, ends, found);
        }
    }
}

TEST(turning_p2p_off_is_found_in_time_also_where_nccl_starts_slowly)
{
    for (int start = 0; start <= 35; start++) {
        hang = (__typeof__(hang)){"NCCL_P2P_DISABLE=1", start, INFINITY, 0};
        AUTO_FREE char *found = cure_at_a_launch(true);
        ck_assert_msg(found && now < 100, "start %d: %s at %g", start, found, now);
    }
}

/* After a first probe that passed at 10 GB/s. */
static const struct {
    struct probe_result again;
    bool must_pass;
    enum probe_status status;
    double busbw;
} seconds[] = {
    {{.busbw = 20}, false, PROBE_PASSED, 20},
    {{.busbw = 5}, true, PROBE_PASSED, 10},
    {{.status = PROBE_WRONG_SUM}, false, PROBE_WRONG_SUM, 0},
    {{.status = PROBE_HUNG}, false, PROBE_PASSED, 10},
    {{.status = PROBE_HUNG}, true, PROBE_HUNG, 0},
};

TABLE_TEST(of_two_measurements_the_faster_counts_unless_sums_are_wrong, seconds)
{
    struct probe_result result = {.busbw = 10};
    probe_confirm(&result, seconds[_i].again, seconds[_i].must_pass);
    ck_assert(result.status == seconds[_i].status && result.busbw == seconds[_i].busbw);
}
