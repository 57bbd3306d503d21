/* The findings on each GPU, as a table of rules over the readings of nvml_health.c. */
#include "health/judge.h"
#include "health/nvml.h"

#include <string.h>

#define RESET "have the administrator run: sudo nvidia-smi --gpu-reset -i N"
#define COOLING                                                                                    \
    "check the fans, the airflow and the power supply: nvidia-smi -q -d "                          \
    "PERFORMANCE,TEMPERATURE,POWER"

enum test { ABOVE_ZERO, EQUALS, HAS_BITS };

/* Failures come first: a GPU on which one has failed is left out of the rest. */
static const struct rule {
    enum finding_id id;
    const char *reading;
    enum test test;
    long long value;
    enum status status;
    const char *seen, *fix, *otherwise;
} rules[] = {
    {FIND_DRIVER_FABRIC, "fabric_unready", ABOVE_ZERO, 0, STATUS_FAIL,
     "the fabric manager has not set it up", FABRIC_FIX, "the NVSwitch fabric is ready"},
    {FIND_GPU_ECC, "ecc_uncorrected", ABOVE_ZERO, 0, STATUS_FAIL,
     "uncorrected memory errors since the driver was loaded", RESET, "no uncorrected memory error"},
    {FIND_GPU_REMAP, "remap_failed", ABOVE_ZERO, 0, STATUS_FAIL,
     "a bad memory row could not be remapped",
     "have the card replaced: nvidia-smi -q -d ROW_REMAPPER", "no memory row waits for remapping"},
    {FIND_GPU_RECOVERY, "recovery", EQUALS, 2, STATUS_FAIL, "the driver asks for a reboot",
     "sudo reboot", "the driver asks for no recovery"},
    {FIND_GPU_RECOVERY, "recovery", ABOVE_ZERO, 0, STATUS_FAIL,
     "the driver asks for its work to be drained and a reset", RESET,
     "the driver asks for no recovery"},
    {FIND_GPU_COMPUTE_MODE, "compute_mode", EQUALS, NV_MODE_PROHIBITED, STATUS_FAIL,
     "compute is prohibited", "sudo nvidia-smi -c DEFAULT -i N", "default"},
    {FIND_GPU_COMPUTE_MODE, "compute_mode", ABOVE_ZERO, 0, STATUS_WARN,
     "exclusive, so a second process on it will fail", "sudo nvidia-smi -c DEFAULT -i N",
     "default"},
    {FIND_GPU_REMAP, "remap_pending", ABOVE_ZERO, 0, STATUS_WARN,
     "a memory row will be remapped at the next reset", RESET, "no memory row waits for remapping"},
    {FIND_DRIVER_PERSISTENCE, "persistence", EQUALS, 0, STATUS_WARN,
     "persistence mode is off, which adds seconds to every start", "sudo nvidia-smi -pm 1",
     "persistence mode is on"},
    {FIND_GPU_SLOWDOWN, "slowdown", HAS_BITS, NV_SLOWED_BY_HEAT, STATUS_WARN, "slowed down by heat",
     COOLING, "no thermal or power-brake slowdown"},
    {FIND_GPU_SLOWDOWN, "slowdown", HAS_BITS, NV_SLOWED_BY_BRAKE, STATUS_WARN,
     "slowed down by the power brake", COOLING, "no thermal or power-brake slowdown"},
};

static void list_gpu(struct finding *finding, enum status status, const struct gpu *gpu)
{
    if (finding->status == status && gpu_set_position(&finding->gpus, gpu) < 0)
        gpu_set_add(&finding->gpus, gpu);
}

static bool strikes(const struct rule *rule, json_int_t value)
{
    if (rule->test == HAS_BITS)
        return (value & rule->value) != 0;
    return rule->test == EQUALS ? value == rule->value : value > 0;
}

/* `ranks`, if not NULL, holds a probe's readings for each GPU. */
static void apply(struct findings *findings, const struct rule *rule, const struct gpu_set *gpus,
                  const json_t *ranks)
{
    AUTO_GPU_SET struct gpu_set struck = {0};
    for (size_t i = 0; i < gpus->count; i++) {
        const struct gpu *gpu = gpus->gpus[i];
        json_int_t value =
            json_get_int(ranks ? json_object_get(json_array_get(ranks, i), "load") : gpu->readings,
                         rule->reading);
        if (value < 0 || findings_condemn(findings, gpu))
            continue;
        if (strikes(rule, value))
            gpu_set_add(&struck, gpu);
        else
            finding_note(findings, rule->id, STATUS_PASS, NULL, "%s", rule->otherwise);
    }
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, &struck);
    for (size_t i = 0; i < struck.count; i++) {
        const char *number = strstr(rule->fix, "-i N");
        AUTO_FREE char *fix = number ? xformat("%.*s-i %d", (int)(number - rule->fix), rule->fix,
                                               struck.gpus[i]->index)
                                     : xstrdup(rule->fix);
        list_gpu(
            finding_note(findings, rule->id, rule->status, fix, "%s: %s", which.data, rule->seen),
            rule->status, struck.gpus[i]);
    }
}

static void judge_presence(struct findings *findings, const struct facts *facts)
{
    int lost = 0;
    for (const struct gpu *gpu = facts->inventory->gpus;
         gpu < facts->inventory->gpus + facts->inventory->count; gpu++) {
        /* A card that a cgroup keeps from us is someone else's, and not lost. */
        if (!*gpu->fault || json_get_int(gpu->readings, "fault_code") == NV_NO_PERMISSION)
            continue;
        enum status status = facts->whole_node || !facts->gpus->count ? STATUS_FAIL : STATUS_WARN;
        list_gpu(finding_note(findings, FIND_GPU_LOST, status, LOST_FIX, "%s: %s",
                              gpu_label(gpu).text, gpu->fault),
                 status, gpu);
        lost += status == STATUS_FAIL;
    }
    PASS(findings, GPU_LOST, "every GPU answers");
    int count = (int)facts->gpus->count;
    int wanted = facts->expected_gpus ? facts->expected_gpus : 1;
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, facts->gpus);
    if (count >= wanted)
        PASS(findings, GPU_COUNT, "%s (%s)", which.data, facts->gpus->gpus[0]->name);
    else if (count + lost >= wanted)
        SKIP(findings, GPU_COUNT, "see gpu.lost");
    else
        FAULT(findings, GPU_COUNT, "nvidia-smi -L; echo $CUDA_VISIBLE_DEVICES; lspci -d 10de:",
              "%d GPU%s visible, but %s %d", count, plural((size_t)count),
              facts->expected_gpus ? "--expect-gpus is" : "NCCL needs at least", wanted);
}

static void judge_nvlink(struct findings *findings, const struct gpu_set *gpus,
                         const struct gpu *gpu)
{
    json_int_t active = json_get_int(gpu->readings, "nvlinks_active");
    json_int_t usual =
        0; /* some models leave links unused, so only a twin shows how many to expect */
    for (size_t i = 0; i < gpus->count; i++)
        if (strcmp(gpus->gpus[i]->name, gpu->name) == 0 &&
            json_get_int(gpus->gpus[i]->readings, "nvlinks_active") > usual)
            usual = json_get_int(gpus->gpus[i]->readings, "nvlinks_active");
    if (active >= 0 && active < usual)
        list_gpu(WARN(findings, GPU_NVLINK,
                      "nvidia-smi nvlink --status; then have the GPU reset, or its bridge reseated",
                      "%s: %lld of %lld NVLinks are up", gpu_label(gpu).text, active, usual),
                 STATUS_WARN, gpu);
    else if (active > 0)
        PASS(findings, GPU_NVLINK, "%lld NVLinks are up on each", usual);
}

static void judge_use(struct findings *findings, const struct gpu *gpu)
{
    AUTO_FREE char *mig_off =
        xformat("for NCCL, have MIG turned off: sudo nvidia-smi -mig 0 -i %d", gpu->index);
    if (gpu->is_slice || gpu->mig_enabled)
        list_gpu(WARN(findings, GPU_MIG, mig_off, "GPU %d is in MIG mode, so it is not probed",
                      gpu->index),
                 STATUS_WARN, gpu);
    PASS(findings, GPU_MIG, "MIG is off");
    AUTO_TEXT struct text users = {0};
    if (gpu_is_busy(gpu)) {
        gpu_describe_users(&users, gpu);
        list_gpu(WARN(findings, GPU_USERS,
                      "check again when it is idle, or choose others with --gpus",
                      "%s is in use by %s, so it is read but not loaded", gpu_label(gpu).text,
                      users.data),
                 STATUS_WARN, gpu);
    } else if (gpu->processes || gpu->memory_used >= 0) {
        PASS(findings, GPU_USERS, "nobody is using them");
    }
}

void judge_gpus(struct findings *findings, const struct facts *facts)
{
    if (facts->inventory->driver != DRIVER_READY)
        return;
    judge_presence(findings, facts);
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        apply(findings, &rules[i], facts->gpus, NULL);
    for (size_t i = 0; i < facts->gpus->count; i++) {
        judge_nvlink(findings, facts->gpus, facts->gpus->gpus[i]);
        judge_use(findings, facts->gpus->gpus[i]);
    }
}

void judge_gpus_under_load(struct findings *findings, const struct gpu_set *gpus,
                           const json_t *ranks)
{
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (rules[i].id == FIND_GPU_SLOWDOWN)
            apply(findings, &rules[i], gpus, ranks);
    /* An idle GPU narrows its link to save power. */
    for (size_t i = 0; i < gpus->count; i++) {
        const json_t *load = json_object_get(json_array_get(ranks, i), "load");
        json_int_t width = json_get_int(load, "pcie_width");
        json_int_t most = json_get_int(load, "pcie_max_width");
        if (width > 0 && width < most)
            list_gpu(WARN(findings, GPU_PCIE,
                          "reseat the card or its riser, or move it to a full-width slot",
                          "%s: the link is x%lld under load, of x%lld",
                          gpu_label(gpus->gpus[i]).text, width, most),
                     STATUS_WARN, gpus->gpus[i]);
        else if (width > 0 && most > 0)
            PASS(findings, GPU_PCIE, "the links have their full width under load");
    }
}
