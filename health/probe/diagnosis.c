#include "health/probe/diagnosis.h"

#include "health/known_errors.h"
#include "health/machine_facts.h"

/* Once a probe has passed, later ones get this many times as long, but MIN_TIMEOUT at least. */
#define TIMEOUT_FACTOR 3
#define MIN_TIMEOUT 30
/* The search for a setting while a job waits. */
#define TOTAL_SECONDS 90
#define SECONDS_PER_TRY 8
#define MIN_SECONDS_PER_TRY 3 /* once one has passed, and shown how long that takes */
#define MOST_INTERFACES 3

/* A subset is a bit mask. This one has the first `count` items. */
static uint64_t subset_first(size_t count)
{
    return count < 64 ? (UINT64_C(1) << count) - 1 : UINT64_MAX;
}

/* Returns a small subset for which `holds` is true. It must be true for all `count` items, and stay
 * true when items are added to a subset. Earlier items are preferred. Above 64 items it returns
 * all.
 *
 * A binary search finds the shortest prefix for which `holds` is true. Its last item is needed.
 * Keep that item, and repeat with the items before it. */
static uint64_t subset_smallest(size_t count, bool (*holds)(void *context, uint64_t subset),
                                void *context)
{
    if (count > 64)
        return UINT64_MAX;
    uint64_t needed = 0;
    for (size_t enough = count; enough > 0; enough--) {
        for (size_t too_few = 0; too_few + 1 < enough;) {
            size_t middle = (too_few + enough) / 2;
            if (holds(context, needed | subset_first(middle)))
                enough = middle;
            else
                too_few = middle;
        }
        needed |= subset_first(enough) ^ subset_first(enough - 1);
        if (enough > 1 && holds(context, needed))
            break;
    }
    return needed;
}

int narrow_nodes(int nodes, bool (*is_bad)(void *context, struct node_set set), void *context)
{
    if (nodes < 3)
        return -1;
    /* The shortest bad prefix ends in the faulty node. One node alone cannot be tested. */
    int bad = nodes;
    for (int good = 1; good + 1 < bad;) {
        int middle = (good + bad) / 2;
        if (is_bad(context, (struct node_set){0, middle, -1}))
            bad = middle;
        else
            good = middle;
    }
    int suspect = bad == 2 && is_bad(context, (struct node_set){0, 3, 1}) ? 0 : bad - 1;
    return is_bad(context, (struct node_set){0, nodes, suspect}) ? -1 : suspect;
}

struct probe_result diagnosis_probe(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                    const char *variables, enum probe_depth depth)
{
    struct probe_plan plan = diagnosis->plan;
    plan.gpus = *gpus;
    plan.depth = depth;
    if (depth == PROBE_LOAD) {
        plan.python = NULL;  /* it needs no NCCL, which may be built into torch */
        plan.forced = false; /* it would slow another job for long */
    }
    double began = diagnosis->now();
    double left = diagnosis->deadline - began;
    double needed = diagnosis->setup + plan.verify_timeout;
    if (plan.verify_timeout > 0) {
        plan.timeout = fmin(plan.timeout, left);
    } else {
        double usual = diagnosis->slowest_pass * (double)gpus->count;
        if (usual > 0 && depth == PROBE_PLAIN)
            plan.timeout = fmin(plan.timeout, fmax(MIN_TIMEOUT, TIMEOUT_FACTOR * usual));
        if (depth == PROBE_DEEP)
            plan.timeout *= 2; /* it does the work of several */
        needed = plan.timeout;
    }
    /* A probe that is stopped early looks like a hang, so do not start one without enough time. */
    if (needed > left)
        return (struct probe_result){.status = PROBE_INTERRUPTED};
    AUTO_STRV struct strv env = strv_copy(plan.env);
    AUTO_STRV struct strv changes = strv_split(variables, " ");
    env_merge(&env, &changes);
    FOR_EACH (change, changes) {
        const struct nccl_setting *own = nccl_settings_find(plan.settings, *change);
        if (own && own->files.count && !env_get(env.items, own->name))
            strv_add(&plan.without, own->name);
    }
    plan.env = env.items;
    struct probe_result result = diagnosis->run(&plan);
    strv_free(&plan.without);
    bool passed = result.status == PROBE_PASSED;
    if (passed && depth == PROBE_PLAIN)
        diagnosis->slowest_pass = fmax(diagnosis->slowest_pass,
                                       fmax(diagnosis->now() - began, 1e-3) / (double)gpus->count);
    if (*variables)
        return result;
    if (passed)
        diagnosis->healthy_busbw = fmax(diagnosis->healthy_busbw, result.busbw);
    else if (result.status != PROBE_INTERRUPTED)
        diagnosis->reproduced = true;
    return result;
}

struct search {
    struct diagnosis *diagnosis;
    const struct gpu_set *gpus;
    bool unfinished;    /* time ran out, or another job took a GPU */
    double least_busbw; /* for the GPU at fault */

    /* For a workaround. */
    const struct strv *group; /* the changes that are being narrowed down */
    char *found;              /* the last that passed */
    double busbw;             /* with those */
    enum probe_status last;
    double end; /* deadline of the search and of the last run without changes; 0 for none */
};

/* Subsets are masks over search->gpus. */
static struct gpu_set members(const struct search *search, uint64_t mask)
{
    struct gpu_set set = {0};
    for (size_t i = 0; i < search->gpus->count; i++)
        if (i >= 64 || (mask >> i & 1))
            gpu_set_add(&set, search->gpus->items[i]);
    return set;
}

static bool subset_fails(void *context, uint64_t mask)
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
    uint64_t all = subset_first(search->gpus->count);
    uint64_t others = all & ~pair;
    uint64_t third = others & -others;
    uint64_t first = pair & -pair;
    bool first_bad = subset_fails(search, first | third);
    bool second_bad = subset_fails(search, (pair ^ first) | third);
    if (first_bad == second_bad)
        return first_bad ? all : pair;
    return first_bad ? first : pair ^ first;
}

struct gpu_set diagnosis_narrow(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                                double least_busbw, struct text *report)
{
    struct search search = {diagnosis, gpus, gpus->count > 64, .least_busbw = least_busbw};
    if (gpus->count == 1)
        return members(&search, 1);
    uint64_t at_fault = subset_smallest(gpus->count, subset_fails, &search);
    if (__builtin_popcountll(at_fault) == 2 && gpus->count > 2)
        at_fault = test_pair_with_third(&search, at_fault);
    /* It is the cause only if the other GPUs pass without it. */
    uint64_t others = subset_first(gpus->count) & ~at_fault;
    bool general = others ? subset_fails(&search, others) : gpus->count > 2;
    if (general || search.unfinished)
        at_fault = UINT64_MAX;
    struct gpu_set set = members(&search, at_fault);
    if (search.unfinished)
        text_printf(
            report,
            "\nthe faulty GPU was not found: time ran out, or another job started on a GPU");
    else if (set.count == 2 && !general)
        text_printf(report, "\nthe fault is between %s", gpu_set_label(&set).text);
    else if (set.count < gpus->count)
        text_printf(report, "\nthe fault is in %s", gpu_set_label(&set).text);
    else
        text_printf(report, "\nno single GPU or pair causes the fault");
    return set;
}

struct strv probe_facts(const struct probe_plan *plan)
{
    struct strv facts = strv_copy(plan->env);
    env_unset(&facts, "CUDA_VISIBLE_DEVICES"); /* the probe has its own */
    FOR_EACH (setting, *plan->settings)        /* the plan's variables may be newer */
        if (!env_get(plan->env, setting->name))
            env_set(&facts, setting->name, "%s", setting->value);
    machine_facts_add(&facts);
    env_set(&facts, "gpu-count", "%zu", plan->gpus.count);
    fact_set_if(&facts, "one-host", !plan->span);
    fact_set_if(&facts, "in-probe", true);
    FOR_EACH (gpu, plan->gpus)
        if (gpu_is_exclusive(*gpu))
            env_set(&facts, "exclusive-gpu", "%s", gpu_label(*gpu).text);
    return facts;
}

struct advice probe_advice(const struct probe_plan *plan, const char *failure)
{
    const struct known_error *known_error = known_error_find(failure);
    if (!known_error || known_error->secondary)
        return (struct advice){xstrdup(""), xstrdup("")};
    AUTO_STRV struct strv facts = probe_facts(plan);
    return advice_choose(known_error->rules, &facts);
}

/* In the order of how much bandwidth each costs, the cheapest first. */
enum { MNNVL, NVLS, CUMEM_HOST, CUMEM, IB, P2P, SHM, WORKAROUNDS };

static const struct {
    const char *variable, *permanent_fix; /* the latter for advice_fill */
} workarounds[WORKAROUNDS] = {
    [MNNVL] = {"NCCL_MNNVL_ENABLE=0", IMEX_FIX},
    [NVLS] = {"NCCL_NVLS_ENABLE=0", "restart the fabric manager, or reboot the node"},
    [CUMEM_HOST] = {"NCCL_CUMEM_HOST_ENABLE=0",
                    "in a container, make NUMA work (--cap-add SYS_NICE); if NCCL is older than "
                    "2.26.5, an upgrade helps too"},
    [CUMEM] = {"NCCL_CUMEM_ENABLE=0", "upgrade the driver"},
    [IB] = {"NCCL_IB_DISABLE=1", "fix the InfiniBand setup; see host.infiniband and host.memlock"},
    [P2P] = {"NCCL_P2P_DISABLE=1",
             "[!direct-p2p] turn off ACS and the IOMMU's translation, or upgrade the driver; "
             "[direct-p2p] upgrade the driver"},
    [SHM] = {"NCCL_SHM_DISABLE=1", "[shm-small] enlarge /dev/shm (docker run --shm-size=1g); "
                                   "[shm-full] remove what other jobs have left in /dev/shm"},
};

static bool passes(struct search *search, const char *variables)
{
    struct diagnosis *diagnosis = search->diagnosis;
    if (search->unfinished)
        return false;
    AUTO_PROBE_RESULT struct probe_result result =
        diagnosis_probe(diagnosis, search->gpus, variables, PROBE_PLAIN);
    search->last = result.status;
    search->unfinished = result.status == PROBE_INTERRUPTED;
    if (result.status != PROBE_PASSED)
        return false;
    diagnosis->plan.verify_timeout =
        fmin(diagnosis->plan.verify_timeout,
             fmax(MIN_SECONDS_PER_TRY, 3 * result.seconds[STAGE_VERIFY]));
    if (search->end > 0)
        diagnosis->deadline = search->end - diagnosis->setup - diagnosis->plan.verify_timeout;
    set_text(&search->found, variables);
    search->busbw = result.busbw;
    return true;
}

static bool subset_passes(void *context, uint64_t subset)
{
    struct search *search = context;
    AUTO_TEXT struct text variables = {0};
    for (size_t i = 0; i < search->group->count; i++)
        if (i >= 64 || (subset >> i & 1))
            text_item(&variables, " ", "%s", search->group->items[i]);
    return passes(search, variables.data);
}

/* All together first, since each try that does not fix a hang costs a wait. */
static bool try_group(struct search *search, const struct strv *group)
{
    search->group = group;
    if (!group->count || !subset_passes(search, UINT64_MAX))
        return false;
    subset_smallest(group->count, subset_passes, search);
    return true;
}

static bool try_without_own_settings(struct search *search, bool in_files_too)
{
    const struct nccl_settings *settings = search->diagnosis->plan.settings;
    AUTO_STRV struct strv names = {0};
    FOR_EACH (setting, *settings) {
        const char *name = setting->name;
        bool is_read = starts_with(name, "NCCL_") && !strchr(name, ' ');
        bool stays = same_text(name, search->diagnosis->fixed_setting) ||
                     is_one_of(name, "NCCL_DEBUG* NCCL_VERSION* NCCL_CONF_FILE* NCCL_COMM_ID*");
        bool can_remove = in_files_too || !setting->files.count;
        if (is_read && !stays && can_remove)
            strv_add(&names, name);
    }
    return try_group(search, &names);
}

/* Those from `first` to `last` that can change anything on these GPUs. */
static bool try_together(struct search *search, int first, int last)
{
    const struct gpu *gpu = search->gpus->items[0];
    if (gpu->capability >= 0 && (gpu->capability < 90 || gpu->nvlinks_active <= 0))
        first = MAX(first, NVLS + 1); /* they have no NVSwitch */
    AUTO_STRV struct strv group = {0};
    for (int i = first; i <= last; i++)
        strv_add(&group, workarounds[i].variable);
    return try_group(search, &group);
}

static bool try_one_by_one(struct search *search)
{
    for (int i = 0; i < WORKAROUNDS; i++)
        if (try_together(search, i, i))
            return true;
    return passes(search, "NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1");
}

static bool try_interfaces(struct search *search)
{
    const struct strv *names = search->diagnosis->interfaces;
    /* Loopback, which comes first in the list, is tried last. */
    for (size_t i = 1; i <= names->count && i <= MOST_INTERFACES; i++) {
        AUTO_FREE char *variables = xformat(
            "NCCL_SOCKET_IFNAME==%s", names->items[i == MOST_INTERFACES ? 0 : i % names->count]);
        if (passes(search, variables))
            return true;
    }
    return false;
}

static bool try_fixes_for_hang(struct search *search, bool in_files_too)
{
    /* The most likely fix, but it costs much bandwidth and hides faults with a cheaper fix. */
    bool without_p2p = try_together(search, P2P, P2P);
    if (try_without_own_settings(search, in_files_too))
        return true;
    if (without_p2p) {
        try_together(search, MNNVL, CUMEM);
        return true;
    }
    /* Together they leave only sockets. If that fails without a hang, one alone may work. */
    return try_together(search, 0, WORKAROUNDS - 1) ||
           (search->last != PROBE_HUNG && try_one_by_one(search));
}

static void try_all(struct search *search, const struct probe_result *failed)
{
    bool files_last = search->diagnosis->files_last;
    bool fixed;
    if (failed->status == PROBE_HUNG)
        fixed = try_fixes_for_hang(search, !files_last);
    else
        fixed = try_without_own_settings(search, !files_last) || try_one_by_one(search);
    if (!fixed && !try_interfaces(search) && files_last)
        try_without_own_settings(search, true);
}

/* "" if the facts leave none. */
static char *permanent_fix_for(const struct diagnosis *diagnosis, const char *variable)
{
    AUTO_STRV struct strv facts = probe_facts(&diagnosis->plan);
    fact_set_if(&facts, "direct-p2p", diagnosis->direct_p2p);
    FOR_ARRAY (workaround, workarounds, WORKAROUNDS)
        if (same_text(variable, workaround->variable))
            return advice_fill(workaround->permanent_fix, &facts);
    return xstrdup("set the right interface in /etc/nccl.conf");
}

static void advise(const struct search *search, struct text *fix)
{
    AUTO_STRV struct strv each = strv_split(search->found, " ");
    AUTO_TEXT struct text permanent_fix = {0};
    FOR_EACH (change, each) {
        const struct nccl_setting *own =
            nccl_settings_find(search->diagnosis->plan.settings, *change);
        if (own) {
            if (own->in_environment)
                text_item(fix, "\n", "unset %s", own->name);
            FOR_EACH (path, own->files)
                text_item(fix, "\n", "remove the line that sets %s from %s", own->name, *path);
            text_item(&permanent_fix, "\n", "the setting at fault is %s=%s, from %s", own->name,
                      own->value, own->source);
            continue;
        }
        const char *quote = strstr(*change, "==") ? "'" : ""; /* zsh expands a bare =word */
        text_printf(fix, "%s %s%s%s", change == each.items ? "export" : "", quote, *change, quote);
        AUTO_FREE char *advice = permanent_fix_for(search->diagnosis, *change);
        if (*advice)
            text_printf(&permanent_fix, "%s%s",
                        permanent_fix.length ? "; and " : "permanent fix: ", advice);
    }
    text_printf(fix, "\nverified: with that the all-reduce passes");
    if (search->gpus->count > 1) {
        double healthy = search->diagnosis->healthy_busbw;
        text_printf(fix, ", at %.2f GB/s", search->busbw);
        if (healthy > 0)
            text_printf(fix, " (the healthy GPUs give %.2f GB/s without it)", healthy);
    }
    if (permanent_fix.length)
        text_printf(fix, "\n%s", permanent_fix.data);
}

/* With `confirm`, it first runs once more unchanged. Without that run, the first setting tried
 * would seem to fix an intermittent fault. */
static char *conclude(struct search *search, bool confirm, struct text *fix)
{
    if (!search->found) {
        text_printf(fix, search->unfinished ? "no workaround helped, but not all could be tried"
                                            : "no known workaround helped");
        return NULL;
    }
    search->unfinished = false;
    if (confirm && passes(search, "")) {
        text_printf(fix, "it passed when it was run again unchanged, so the fault is intermittent");
        free(search->found);
        return NULL;
    }
    advise(search, fix);
    return search->found;
}

char *workaround_find(struct diagnosis *diagnosis, const struct probe_result *failed,
                      struct text *fix)
{
    struct search search = {.diagnosis = diagnosis, .gpus = &diagnosis->plan.gpus};
    try_all(&search, failed);
    return conclude(&search, !diagnosis->reproduced, fix);
}

char *workaround_find_quickly(struct diagnosis *diagnosis, const struct probe_result *hung,
                              struct text *fix)
{
    struct search search = {.diagnosis = diagnosis, .gpus = &diagnosis->plan.gpus};
    struct probe_plan *plan = &diagnosis->plan;
    diagnosis->deadline =
        fmin(diagnosis->deadline, diagnosis->now() - hung->seconds[STAGE_VERIFY] + TOTAL_SECONDS);
    search.end = diagnosis->deadline;
    for (enum probe_stage stage = STAGE_START; stage < STAGE_VERIFY; stage++)
        diagnosis->setup += hung->seconds[stage];
    plan->verify_timeout = fmin(SECONDS_PER_TRY, plan->timeout);
    try_all(&search, hung);
    /* An all-reduce that is only slow, and quicker with the change, must not be refused. So the run
     * without the change gets all the remaining time. */
    plan->verify_timeout =
        fmax(plan->verify_timeout, search.end - diagnosis->now() - diagnosis->setup - 1);
    diagnosis->deadline = INFINITY; /* a healthy job must not be refused to save time */
    return conclude(&search, true, fix);
}
