#include "health/diagnosis.h"

#include "base/clock.h"

#include <string.h>

#define LEARNT_FACTOR 3
#define LEAST_LEARNT 30

struct probe_verdict diagnosis_probe(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                     const char *variables, enum probe_depth depth)
{
    struct probe_plan plan = diagnosis->plan;
    if (diagnosis->slowest_pass > 0 && depth == PROBE_PLAIN)
        plan.timeout =
            earlier(plan.timeout, later(LEAST_LEARNT, LEARNT_FACTOR * diagnosis->slowest_pass *
                                                          (double)gpus->count));
    if (depth == PROBE_DEEP)
        plan.timeout *= 2; /* it does the work of several */
    /* A probe cut short would pass for a hang, so it is not begun. */
    if (diagnosis->now() + plan.timeout > diagnosis->deadline)
        return (struct probe_verdict){.status = PROBE_INTERRUPTED};
    AUTO_STRV struct strv env = strv_copy(plan.env);
    AUTO_STRV struct strv changes = strv_split(variables, " ");
    env_merge(&env, &changes);
    plan.env = env.items;
    plan.gpus = *gpus;
    plan.depth = depth;
    double began = diagnosis->now();
    struct probe_verdict verdict = diagnosis->run(&plan);
    if (verdict.status == PROBE_PASSED && depth == PROBE_PLAIN)
        diagnosis->slowest_pass = later(
            diagnosis->slowest_pass, later(diagnosis->now() - began, 1e-3) / (double)gpus->count);
    diagnosis->reproduced |=
        verdict.status != PROBE_PASSED && verdict.status != PROBE_INTERRUPTED && !*variables;
    if (verdict.status == PROBE_PASSED && !*variables)
        diagnosis->healthy_busbw = later(diagnosis->healthy_busbw, verdict.busbw);
    return verdict;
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

static bool is_bad(struct search *search, uint64_t mask)
{
    AUTO_GPU_SET struct gpu_set set = members(search, mask);
    if (set.count < (search->least_busbw > 0 ? 2U : 1U))
        return false;
    AUTO_VERDICT struct probe_verdict verdict =
        diagnosis_probe(search->diagnosis, &set, "", PROBE_PLAIN);
    search->unfinished |= verdict.status == PROBE_INTERRUPTED;
    return verdict.status != PROBE_PASSED || verdict.busbw < search->least_busbw;
}

static uint64_t first_few(size_t count)
{
    return count < 64 ? (UINT64_C(1) << count) - 1 : UINT64_MAX;
}

/* The shortest bad prefix ends in a GPU that is needed; keep it, and search before it again. Each
 * search is binary, and a probe that passes is cheap beside one that hangs. */
static uint64_t smallest_bad_set(struct search *search)
{
    uint64_t needed = 0;
    for (size_t bad = search->all->count; bad > 0 && !search->unfinished; bad--) {
        for (size_t good = 0; good + 1 < bad;) {
            size_t middle = (good + bad) / 2;
            *(is_bad(search, needed | first_few(middle)) ? &bad : &good) = middle;
        }
        needed |= UINT64_C(1) << (bad - 1);
        if (bad > 1 && is_bad(search, needed))
            break;
    }
    return needed;
}

/* A bad pair may be one bad GPU, which takes any partner down, or a sample of a bad whole. */
static uint64_t cross_examine(struct search *search, uint64_t pair)
{
    uint64_t everyone = first_few(search->all->count);
    uint64_t others = everyone & ~pair;
    uint64_t third = others & -others;
    uint64_t first = pair & -pair;
    bool first_bad = is_bad(search, first | third);
    bool second_bad = is_bad(search, (pair ^ first) | third);
    if (first_bad == second_bad)
        return first_bad ? everyone : pair;
    return first_bad ? first : pair ^ first;
}

struct gpu_set diagnosis_narrow(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                double least_busbw, struct text *story)
{
    struct search search = {diagnosis, gpus, least_busbw, gpus->count > 64};
    if (gpus->count == 1)
        return members(&search, 1);
    uint64_t guilty = smallest_bad_set(&search);
    if (__builtin_popcountll(guilty) == 2 && gpus->count > 2)
        guilty = cross_examine(&search, guilty);
    /* It is the culprit only if the others are sound without it. */
    uint64_t others = first_few(gpus->count) & ~guilty;
    bool general = others ? is_bad(&search, others) : gpus->count > 2;
    guilty = general ? UINT64_MAX : guilty;
    struct gpu_set set = members(&search, search.unfinished ? UINT64_MAX : guilty);
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, &set);
    if (search.unfinished)
        text_printf(story, "\nit could not be narrowed down: time ran out, or someone took a GPU");
    else if (set.count == 2 && !general)
        text_printf(story, "\nthe fault is between %s", which.data);
    else if (set.count < gpus->count)
        text_printf(story, "\nthe fault follows %s", which.data);
    else
        text_printf(story, "\nno one GPU or pair is to blame");
    return set;
}

/* The cheapest first, so that the first to pass costs least. */
static const struct workaround {
    const char *variables;
    bool cures_hangs;
    const char *cure;
} workarounds[] = {
    {"NCCL_NVLS_ENABLE=0", true, "restart the fabric manager, or reboot the node"},
    {"NCCL_CUMEM_HOST_ENABLE=0", false,
     "give the container working NUMA (--cap-add SYS_NICE), or use NCCL 2.26.5 or later"},
    {"NCCL_CUMEM_ENABLE=0", false, "upgrade the driver"},
    {"NCCL_IB_DISABLE=1", false,
     "mend the InfiniBand set-up; see host.infiniband and host.memlock"},
    {"NCCL_P2P_DISABLE=1", true, "turn off ACS and the IOMMU's translation, or upgrade the driver"},
    {NULL, false, "name the right interface in /etc/nccl.conf"}, /* each interface in turn */
    {"NCCL_SHM_DISABLE=1", false, "enlarge /dev/shm (docker run --shm-size=1g)"},
    {"NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1", false,
     "turn off ACS and the IOMMU's translation, and enlarge /dev/shm"},
};

struct trial {
    struct diagnosis *diagnosis;
    const struct gpu_set *gpus;
    struct text *fix;
    bool unfinished;
    bool intermittent;
};

/* A fault that does not come back would be credited to whatever was tried first. */
static bool failure_repeats(const struct trial *trial)
{
    if (trial->diagnosis->reproduced)
        return true;
    AUTO_VERDICT struct probe_verdict control =
        diagnosis_probe(trial->diagnosis, trial->gpus, "", PROBE_PLAIN);
    return control.status != PROBE_PASSED;
}

static char *try_variables(struct trial *trial, const char *variables, const char *cure)
{
    AUTO_VERDICT struct probe_verdict verdict =
        diagnosis_probe(trial->diagnosis, trial->gpus, variables, PROBE_PLAIN);
    trial->unfinished |= verdict.status == PROBE_INTERRUPTED;
    if (verdict.status != PROBE_PASSED)
        return NULL;
    if (!failure_repeats(trial)) {
        trial->intermittent = true;
        return NULL;
    }
    text_printf(trial->fix, "export");
    AUTO_STRV struct strv each = strv_split(variables, " ");
    for (size_t i = 0; i < each.count; i++) /* zsh expands an unquoted =word */
        text_printf(trial->fix, strstr(each.items[i], "==") ? " '%s'" : " %s", each.items[i]);
    text_printf(trial->fix, "\nverified: with that the all-reduce passes");
    if (trial->gpus->count > 1)
        text_printf(trial->fix, ", at %.2f GB/s", verdict.busbw);
    if (trial->gpus->count > 1 && trial->diagnosis->healthy_busbw > 0)
        text_printf(trial->fix, " (the healthy GPUs give %.2f GB/s without it)",
                    trial->diagnosis->healthy_busbw);
    text_printf(trial->fix, "\nthe lasting cure: %s", cure);
    return xstrdup(variables);
}

static char *try_workaround(struct trial *trial, const struct workaround *workaround)
{
    enum { MOST_INTERFACES = 3 };
    json_int_t capability = json_get_int(trial->gpus->gpus[0]->readings, "capability");
    bool lacks_nvls =
        capability >= 0 &&
        (capability < 90 || json_get_int(trial->gpus->gpus[0]->readings, "nvlinks_active") <= 0);
    if (trial->intermittent || (workaround == workarounds && lacks_nvls))
        return NULL;
    if (workaround->variables)
        return try_variables(trial, workaround->variables, workaround->cure);
    const struct strv *names = trial->diagnosis->interfaces;
    char *found = NULL;
    /* Loopback, which comes first in the list, is tried last. */
    for (size_t i = 1; !found && i <= names->count && i <= MOST_INTERFACES; i++) {
        AUTO_FREE char *variables = xformat(
            "NCCL_SOCKET_IFNAME==%s", names->items[i == MOST_INTERFACES ? 0 : i % names->count]);
        found = try_variables(trial, variables, workaround->cure);
    }
    return found;
}

char *diagnosis_find_workaround(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                const struct probe_verdict *failed, struct text *fix)
{
    struct trial trial = {.diagnosis = diagnosis, .gpus = gpus, .fix = fix};
    /* Each try that does not cure a hang costs a timeout, so there the likely ones go first. */
    for (int likely = failed->status == PROBE_HUNG; likely >= 0; likely--) {
        for (const struct workaround *workaround = workarounds;
             workaround < workarounds + COUNT_OF(workarounds); workaround++) {
            bool its_turn = failed->status != PROBE_HUNG || workaround->cures_hangs == likely;
            char *found = its_turn ? try_workaround(&trial, workaround) : NULL;
            if (found)
                return found;
        }
    }
    if (trial.intermittent)
        text_printf(fix, "it passed when it was run again unchanged, so the fault comes and goes");
    else
        text_printf(fix, "%s",
                    trial.unfinished ? "no workaround helped, of those that could be tried"
                                     : "no known workaround helped");
    return NULL;
}
