#include "health/probe/workaround.h"

#include "health/probe/bisect.h"

#define SECONDS_IN_ALL 90
#define SECONDS_FOR_A_TRY 8
#define LEAST_FOR_A_TRY 3 /* once one has passed, and shown how long that takes */
#define MOST_INTERFACES 3

/* The cheapest first. */
enum { MNNVL, NVLS, CUMEM_HOST, CUMEM, IB, P2P, SHM, WORKAROUNDS };

static const struct {
    const char *variable, *cure;
} workarounds[WORKAROUNDS] = {
    [MNNVL] = {"NCCL_MNNVL_ENABLE=0", "set up IMEX: run nvidia-imex, and give the job a channel "
                                      "in /dev/nvidia-caps-imex-channels"},
    [NVLS] = {"NCCL_NVLS_ENABLE=0", "restart the fabric manager, or reboot the node"},
    [CUMEM_HOST] = {"NCCL_CUMEM_HOST_ENABLE=0", "give the container working NUMA (--cap-add "
                                                "SYS_NICE), or use NCCL 2.26.5 or later"},
    [CUMEM] = {"NCCL_CUMEM_ENABLE=0", "upgrade the driver"},
    [IB] = {"NCCL_IB_DISABLE=1",
            "mend the InfiniBand set-up; see host.infiniband and host.memlock"},
    [P2P] = {"NCCL_P2P_DISABLE=1",
             "turn off ACS and the IOMMU's translation, or upgrade the driver"},
    [SHM] = {"NCCL_SHM_DISABLE=1", "enlarge /dev/shm (docker run --shm-size=1g)"},
};

struct search {
    struct diagnosis *diagnosis;
    const struct gpu_set *gpus;
    const struct strv *group; /* the changes that are being narrowed down */
    char *found;              /* the last that passed */
    double busbw;             /* with those */
    enum probe_status last;
    double end; /* of the search and the run that follows it, unchanged; 0 if there is no hurry */
    bool unfinished;
};

static bool passes(struct search *search, const char *variables)
{
    struct diagnosis *diagnosis = search->diagnosis;
    if (search->unfinished)
        return false;
    AUTO_PROBE_RESULT struct probe_result verdict =
        diagnosis_probe(diagnosis, search->gpus, variables, PROBE_PLAIN);
    search->last = verdict.status;
    search->unfinished = verdict.status == PROBE_INTERRUPTED;
    if (verdict.status != PROBE_PASSED)
        return false;
    diagnosis->plan.patience =
        fmin(diagnosis->plan.patience, fmax(LEAST_FOR_A_TRY, 3 * verdict.seconds[STAGE_VERIFY]));
    if (search->end > 0)
        diagnosis->deadline = search->end - diagnosis->setup - diagnosis->plan.patience;
    free_at(&search->found);
    search->found = xstrdup(variables);
    search->busbw = verdict.busbw;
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

/* All together first, since each try that does not cure a hang costs a wait. */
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
    static const char *const harmless[] = {"NCCL_DEBUG", "NCCL_VERSION", "NCCL_CONF_FILE",
                                           "NCCL_COMM_ID"};
    const struct nccl_settings *settings = search->diagnosis->settings;
    AUTO_STRV struct strv names = {0};
    for (size_t i = 0; i < settings->count; i++) {
        const struct nccl_setting *setting = &settings->items[i];
        bool suspect = starts_with(setting->name, "NCCL_") && !strchr(setting->name, ' ') &&
                       (in_files_too || !setting->files.count);
        for (size_t j = 0; j < COUNT_OF(harmless); j++)
            suspect &= !starts_with(setting->name, harmless[j]);
        if (suspect)
            strv_add(&names, setting->name);
    }
    return try_group(search, &names);
}

/* Those from `first` to `last` that can change anything on these GPUs. */
static struct strv workarounds_between(const struct search *search, int first, int last)
{
    const struct gpu *gpu = search->gpus->gpus[0];

    bool lacks_nvswitch =
        gpu->capability >= 0 && (gpu->capability < 90 || gpu->nvlinks_active <= 0);
    struct strv variables = {0};
    for (int i = first; i <= last; i++)
        if (!lacks_nvswitch || (i != MNNVL && i != NVLS))
            strv_add(&variables, workarounds[i].variable);
    return variables;
}

static bool try_together(struct search *search, int first, int last)
{
    AUTO_STRV struct strv group = workarounds_between(search, first, last);
    return try_group(search, &group);
}

static bool try_one_by_one(struct search *search)
{
    AUTO_STRV struct strv each = workarounds_between(search, 0, WORKAROUNDS - 1);
    for (size_t i = 0; i < each.count; i++)
        if (passes(search, each.items[i]))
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

static bool try_cures_of_hangs(struct search *search, bool in_files_too)
{
    /* The likeliest; but it costs much bandwidth, and hides faults that have a cheaper cure. */
    bool without_p2p = try_together(search, P2P, P2P);
    if (try_without_own_settings(search, in_files_too))
        return true;
    if (without_p2p) {
        try_together(search, MNNVL, CUMEM);
        return true;
    }
    /* Together they leave only sockets. If that fails and does not hang, one alone may still do. */
    return try_together(search, 0, WORKAROUNDS - 1) ||
           (search->last != PROBE_HUNG && try_one_by_one(search));
}

static void try_all(struct search *search, const struct probe_result *failed)
{
    bool files_last = search->diagnosis->files_last;
    bool cured = failed->status == PROBE_HUNG
                     ? try_cures_of_hangs(search, !files_last)
                     : try_without_own_settings(search, !files_last) || try_one_by_one(search);
    if (!cured && !try_interfaces(search) && files_last)
        try_without_own_settings(search, true);
}

static void advise_on_own_setting(struct text *fix, struct text *cure,
                                  const struct nccl_setting *setting)
{
    if (setting->in_environment)
        text_item(fix, "\n", "unset %s", setting->name);
    for (size_t i = 0; i < setting->files.count; i++)
        text_item(fix, "\n", "remove the line that sets %s from %s", setting->name,
                  setting->files.items[i]);
    text_item(cure, "\n", "the setting at fault is %s=%s, from %s", setting->name, setting->value,
              setting->source);
}

static void advise(const struct search *search, struct text *fix)
{
    AUTO_STRV struct strv each = strv_split(search->found, " ");
    AUTO_TEXT struct text cure = {0};
    for (size_t i = 0; i < each.count; i++) {
        const struct nccl_setting *own =
            nccl_settings_find(search->diagnosis->settings, each.items[i]);
        if (own) {
            advise_on_own_setting(fix, &cure, own);
            continue;
        }
        const char *quote = strstr(each.items[i], "==") ? "'" : ""; /* zsh expands a bare =word */
        text_printf(fix, "%s %s%s%s", i ? "" : "export", quote, each.items[i], quote);
        const char *lasting = "name the right interface in /etc/nccl.conf";
        for (int j = 0; j < WORKAROUNDS; j++)
            lasting =
                strcmp(each.items[i], workarounds[j].variable) ? lasting : workarounds[j].cure;
        text_printf(&cure, "%s%s", i ? "; and " : "the lasting cure: ", lasting);
    }
    text_printf(fix, "\nverified: with that the all-reduce passes");
    if (search->gpus->count > 1)
        text_printf(fix, ", at %.2f GB/s", search->busbw);
    if (search->gpus->count > 1 && search->diagnosis->healthy_busbw > 0)
        text_printf(fix, " (the healthy GPUs give %.2f GB/s without it)",
                    search->diagnosis->healthy_busbw);
    text_printf(fix, "\n%s", text_get(&cure));
}

/* A fault that does not come back would be credited to whatever was tried first. */
static bool passes_unchanged(const struct search *search)
{
    AUTO_PROBE_RESULT struct probe_result control =
        diagnosis_probe(search->diagnosis, search->gpus, "", PROBE_PLAIN);
    return control.status == PROBE_PASSED;
}

static char *conclude(struct search *search, bool intermittent, struct text *fix)
{
    if (intermittent) {
        text_printf(fix, "it passed when it was run again unchanged, so the fault comes and goes");
        free_at(&search->found);
    } else if (search->found) {
        advise(search, fix);
    } else {
        text_printf(fix, "%s",
                    search->unfinished ? "no workaround helped, of those that could be tried"
                                       : "no known workaround helped");
    }
    return search->found;
}

char *workaround_find(struct diagnosis *diagnosis, const struct gpu_set *gpus,
                      const struct probe_result *failed, struct text *fix)
{
    struct search search = {.diagnosis = diagnosis, .gpus = gpus};
    try_all(&search, failed);
    return conclude(&search, search.found && !diagnosis->reproduced && passes_unchanged(&search),
                    fix);
}

char *workaround_find_quickly(struct diagnosis *diagnosis, const struct probe_result *hung,
                              struct text *fix)
{
    struct search search = {.diagnosis = diagnosis, .gpus = &diagnosis->plan.gpus};
    struct probe_plan *plan = &diagnosis->plan;
    diagnosis->deadline =
        fmin(diagnosis->deadline, diagnosis->now() - hung->seconds[STAGE_VERIFY] + SECONDS_IN_ALL);
    search.end = diagnosis->deadline;
    for (enum probe_stage stage = STAGE_START; stage < STAGE_VERIFY; stage++)
        diagnosis->setup += hung->seconds[stage];
    plan->patience = fmin(SECONDS_FOR_A_TRY, plan->timeout);
    try_all(&search, hung);
    /* The all-reduce may be only slow, and quicker with the change; so it gets all that is left. */
    plan->patience = fmax(plan->patience, search.end - diagnosis->now() - diagnosis->setup - 1);
    diagnosis->deadline = INFINITY; /* a healthy job must not be refused to save time */
    return conclude(&search, search.found && passes_unchanged(&search), fix);
}
