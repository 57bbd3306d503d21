#include "health/probe/diagnosis.h"

#include "health/probe/bisect.h"

#define TIMEOUT_FACTOR 3
#define MIN_TIMEOUT 30

/* Sets the plan's timeout, and returns the longest time that the probe may need. */
static double set_limits(struct probe_plan *plan, const struct diagnosis *diagnosis)
{
    if (plan->verify_timeout > 0) {
        double needed = diagnosis->setup + plan->verify_timeout;
        plan->timeout = fmin(plan->timeout, diagnosis->deadline - diagnosis->now());
        return needed;
    }
    if (diagnosis->slowest_pass > 0 && plan->depth == PROBE_PLAIN)
        plan->timeout =
            fmin(plan->timeout, fmax(MIN_TIMEOUT, TIMEOUT_FACTOR * diagnosis->slowest_pass *
                                                      (double)plan->gpus.count));
    if (plan->depth == PROBE_DEEP)
        plan->timeout *= 2; /* it does the work of several */
    return plan->timeout;
}

struct probe_result diagnosis_probe(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                    const char *variables, enum probe_depth depth)
{
    struct probe_plan plan = diagnosis->plan;
    plan.gpus = *gpus;
    plan.depth = depth;
    /* A probe that is stopped early looks like a hang, so do not start one without enough time. */
    if (diagnosis->now() + set_limits(&plan, diagnosis) > diagnosis->deadline)
        return (struct probe_result){.status = PROBE_INTERRUPTED};
    AUTO_STRV struct strv env = strv_copy(plan.env);
    AUTO_STRV struct strv changes = strv_split(variables, " ");
    AUTO_STRV struct strv without = {0};
    env_merge(&env, &changes);
    for (size_t i = 0; i < changes.count; i++) {
        const struct nccl_setting *own = nccl_settings_find(diagnosis->settings, changes.items[i]);
        if (own && own->files.count && !env_get(env.items, own->name))
            strv_add(&without, own->name);
    }
    plan.env = env.items;
    plan.without = without.items;
    double began = diagnosis->now();
    struct probe_result result = diagnosis->run(&plan);
    if (result.status == PROBE_PASSED && depth == PROBE_PLAIN)
        diagnosis->slowest_pass = fmax(diagnosis->slowest_pass,
                                       fmax(diagnosis->now() - began, 1e-3) / (double)gpus->count);
    diagnosis->reproduced |=
        result.status != PROBE_PASSED && result.status != PROBE_INTERRUPTED && !*variables;
    if (result.status == PROBE_PASSED && !*variables)
        diagnosis->healthy_busbw = fmax(diagnosis->healthy_busbw, result.busbw);
    return result;
}

struct search {
    struct diagnosis *diagnosis;
    const struct gpu_set *all;
    double least_busbw;
    bool unfinished;
};

/* Subsets are masks over search->all. */
static struct gpu_set members(const struct search *search, uint64_t mask)
{
    struct gpu_set set = {0};
    for (size_t i = 0; i < search->all->count; i++)
        if (i >= 64 || (mask >> i & 1))
            gpu_set_add(&set, search->all->gpus[i]);
    return set;
}

static bool is_bad(void *context, uint64_t mask)
{
    struct search *search = context;
    AUTO_GPU_SET struct gpu_set set = members(search, mask);
    if (search->unfinished || set.count < (search->least_busbw > 0 ? 2U : 1U))
        return false;
    AUTO_PROBE_RESULT struct probe_result result =
        diagnosis_probe(search->diagnosis, &set, "", PROBE_PLAIN);
    search->unfinished |= result.status == PROBE_INTERRUPTED;
    return result.status != PROBE_PASSED || result.busbw < search->least_busbw;
}

/* A pair can fail because of one GPU, the link between them, or a fault of all GPUs. */
static uint64_t test_pair_with_third(struct search *search, uint64_t pair)
{
    uint64_t all = subset_first(search->all->count);
    uint64_t others = all & ~pair;
    uint64_t third = others & -others;
    uint64_t first = pair & -pair;
    bool first_bad = is_bad(search, first | third);
    bool second_bad = is_bad(search, (pair ^ first) | third);
    if (first_bad == second_bad)
        return first_bad ? all : pair;
    return first_bad ? first : pair ^ first;
}

struct gpu_set diagnosis_narrow(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                double least_busbw, struct text *report)
{
    struct search search = {diagnosis, gpus, least_busbw, gpus->count > 64};
    if (gpus->count == 1)
        return members(&search, 1);
    uint64_t at_fault = subset_smallest(gpus->count, is_bad, &search);
    if (__builtin_popcountll(at_fault) == 2 && gpus->count > 2)
        at_fault = test_pair_with_third(&search, at_fault);
    /* It is the cause only if the other GPUs pass without it. */
    uint64_t others = subset_first(gpus->count) & ~at_fault;
    bool general = others ? is_bad(&search, others) : gpus->count > 2;
    at_fault = general ? UINT64_MAX : at_fault;
    struct gpu_set set = members(&search, search.unfinished ? UINT64_MAX : at_fault);
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, &set);
    if (search.unfinished)
        text_printf(
            report,
            "\nthe faulty GPU was not found: time ran out, or another job started on a GPU");
    else if (set.count == 2 && !general)
        text_printf(report, "\nthe fault is between %s", which.data);
    else if (set.count < gpus->count)
        text_printf(report, "\nthe fault is in %s", which.data);
    else
        text_printf(report, "\nno single GPU or pair causes the fault");
    return set;
}
