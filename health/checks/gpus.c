/* The findings on each GPU, as a table of rules over the readings of nvml_health.c. */
#include "health/checks/checks.h"
#include "health/gpus/nvml.h"

#define RESET "have the administrator run: sudo nvidia-smi --gpu-reset -i N"
#define COOLING                                                                                    \
    "check the fans, the airflow and the power supply: nvidia-smi -q -d "                          \
    "PERFORMANCE,TEMPERATURE,POWER"

#define ECC_PASS "no uncorrected memory error"
#define FABRIC_PASS "the NVSwitch fabric is ready"
#define RECOVERY_PASS "the driver asks for no recovery"
#define REMAP_PASS "no bad memory is waiting to be replaced"

enum test { ABOVE, EQUALS, HAS_BITS, NOT_CONTAINED, EXCLUSIVE };

#define READING(member) offsetof(struct gpu, member)

/* Failures come first, because later rules skip a GPU that has already failed. */
static const struct rule {
    enum finding_id id;
    size_t reading;
    enum test test;
    long long value;
    enum status status;
    const char *seen, *fix, *otherwise;
} rules[] = {
    {FIND_DRIVER_FABRIC, READING(fabric_state), EQUALS, NV_FABRIC_NOT_STARTED, STATUS_FAIL,
     "the fabric manager has not set it up", FABRIC_FIX, FABRIC_PASS},
    {FIND_GPU_ECC, READING(ecc_uncorrected), NOT_CONTAINED, 0, STATUS_FAIL,
     "uncorrected memory errors since the driver was loaded", RESET, ECC_PASS},
    {FIND_GPU_REMAP, READING(remap_failed), ABOVE, 0, STATUS_FAIL,
     "a bad memory row could not be remapped",
     "have the card replaced: nvidia-smi -q -d ROW_REMAPPER", REMAP_PASS},
    {FIND_GPU_RECOVERY, READING(recovery), EQUALS, NV_ACTION_RESET, STATUS_FAIL,
     "the driver asks for a reset", RESET, RECOVERY_PASS},
    {FIND_GPU_RECOVERY, READING(recovery), EQUALS, NV_ACTION_REBOOT, STATUS_FAIL,
     "the driver asks for a reboot", "sudo reboot", RECOVERY_PASS},
    {FIND_GPU_RECOVERY, READING(recovery), EQUALS, NV_ACTION_DRAIN_AND_RESET, STATUS_FAIL,
     "the driver asks for its work to be drained and a reset", RESET, RECOVERY_PASS},
    {FIND_GPU_RECOVERY, READING(recovery), ABOVE, NV_ACTION_RECOVER_IMEX, STATUS_FAIL,
     "the driver asks for a recovery action", "see 'GPU Recovery Action' in: nvidia-smi -q -i N",
     RECOVERY_PASS},
    {FIND_GPU_COMPUTE_MODE, READING(compute_mode), EQUALS, NV_MODE_PROHIBITED, STATUS_FAIL,
     "compute is prohibited", "sudo nvidia-smi -c DEFAULT -i N", "several processes may use each"},
    {FIND_DRIVER_FABRIC, READING(fabric_state), EQUALS, NV_FABRIC_IN_PROGRESS, STATUS_WARN,
     "the fabric manager is still setting it up",
     "just after a boot, wait a minute; else " FABRIC_FIX, FABRIC_PASS},
    {FIND_DRIVER_FABRIC, READING(fabric_error), ABOVE, 0, STATUS_WARN,
     "the fabric manager reported an error for it, so NVLink may not work", FABRIC_FIX,
     FABRIC_PASS},
    {FIND_DRIVER_FABRIC, READING(fabric_health), HAS_BITS, NV_FABRIC_DEGRADED, STATUS_WARN,
     "its fabric has less bandwidth than it should, or an unhealthy route",
     "see 'Fabric' in: nvidia-smi -q -i N", FABRIC_PASS},
    {FIND_GPU_ECC, READING(ecc_uncorrected), ABOVE, 0, STATUS_WARN,
     "uncorrected memory errors since the driver was loaded, which the driver has contained",
     "new jobs can use it; if the count grows, have the card checked: nvidia-smi -q -d ECC -i N",
     ECC_PASS},
    {FIND_GPU_REMAP, READING(remap_pending), ABOVE, 0, STATUS_WARN,
     "a memory row will be remapped at the next reset", RESET, REMAP_PASS},
    {FIND_GPU_REMAP, READING(retirement_pending), ABOVE, 0, STATUS_WARN,
     "a bad memory page stays in use until it is retired at the next reset", RESET, REMAP_PASS},
    {FIND_GPU_RECOVERY, READING(recovery), EQUALS, NV_ACTION_DRAIN_P2P, STATUS_WARN,
     "the driver asks for its P2P traffic to be drained",
     "let the jobs that use it with other GPUs end, then check again", RECOVERY_PASS},
    {FIND_GPU_RECOVERY, READING(recovery), EQUALS, NV_ACTION_RECOVER_IMEX, STATUS_WARN,
     "the driver asks for its IMEX domain to be recovered",
     "have the administrator look at it: nvidia-imex-ctl -N", RECOVERY_PASS},
    {FIND_GPU_COMPUTE_MODE, READING(compute_mode), EXCLUSIVE, 0, STATUS_WARN,
     "exclusive, so a second process on it will fail", "sudo nvidia-smi -c DEFAULT -i N",
     "several processes may use each"},
    {FIND_DRIVER_PERSISTENCE, READING(persistence), EQUALS, 0, STATUS_WARN,
     "persistence mode is off, which adds seconds to every start", "sudo nvidia-smi -pm 1",
     "persistence mode is on"},
    {FIND_GPU_SLOWDOWN, READING(slowdown), HAS_BITS, NV_SLOWED_BY_HEAT, STATUS_WARN,
     "slowed down by heat", COOLING, "no thermal or power-brake slowdown"},
    {FIND_GPU_SLOWDOWN, READING(slowdown), HAS_BITS, NV_SLOWED_BY_BRAKE, STATUS_WARN,
     "slowed down by the power brake", COOLING, "no thermal or power-brake slowdown"},
};

static int64_t reading_of(const struct rule *rule, const struct gpu *gpu)
{
    return *(const int64_t *)((const char *)gpu + rule->reading);
}

static bool rule_matches(const struct rule *rule, int64_t value, const struct gpu *gpu)
{
    switch (rule->test) {
    case EQUALS:
        return value == rule->value;
    case HAS_BITS:
        return value > 0 && (value & rule->value) != 0;
    case NOT_CONTAINED: /* a driver that has recovery actions knows whether they were contained */
        return value > 0 && gpu->recovery != 0;
    case EXCLUSIVE:
        return gpu_is_exclusive(gpu);
    case ABOVE:
        break;
    }
    return value > rule->value;
}

static char *fix_for(const struct rule *rule, const struct gpu *gpu)
{
    const char *number = strstr(rule->fix, "-i N");
    return number ? xformat("%.*s-i %d", (int)(number - rule->fix), rule->fix, gpu->index)
                  : xstrdup(rule->fix);
}

const char *check_describe_faults(struct text *text, const struct gpu *gpu)
{
    const char *failed = NULL;
    bool named[FINDING_COUNT] = {0};
    for (const struct rule *rule = rules; rule < rules + COUNT_OF(rules); rule++) {
        bool is_fault = rule->id == FIND_GPU_ECC || rule->id == FIND_GPU_REMAP ||
                        rule->id == FIND_GPU_RECOVERY || rule->id == FIND_DRIVER_FABRIC;
        if (!is_fault || named[rule->id] || !rule_matches(rule, reading_of(rule, gpu), gpu))
            continue;
        named[rule->id] = true;
        AUTO_FREE char *fix = fix_for(rule, gpu);
        text_item(text, "\n", "%s: %s (%s)\nnext: %s", gpu_label(gpu).text, rule->seen,
                  finding_ids[rule->id], fix);
        /* Without recovery actions, an old error that was contained looks the same. */
        bool certain = rule->test != NOT_CONTAINED || gpu->recovery > 0;
        if (!failed && certain && rule->status == STATUS_FAIL && rule->id != FIND_DRIVER_FABRIC)
            failed = finding_ids[rule->id];
    }
    return failed;
}

/* `ranks`, if not NULL, holds a probe's readings for each GPU. */
static void apply(struct findings *findings, const struct rule *rule, const struct gpu_set *gpus,
                  const struct rank_result *ranks)
{
    AUTO_GPU_SET struct gpu_set affected = {0};
    for (size_t i = 0; i < gpus->count; i++) {
        const struct gpu *gpu = gpus->gpus[i];
        int64_t value = ranks ? ranks[i].slowdown : reading_of(rule, gpu);
        if (value < 0 || findings_fail_gpu(findings, gpu))
            continue;
        if (rule_matches(rule, value, gpu))
            gpu_set_add(&affected, gpu);
        else
            finding_note(findings, rule->id, STATUS_PASS, NULL, "%s", rule->otherwise);
    }
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, &affected);
    for (size_t i = 0; i < affected.count; i++) {
        AUTO_FREE char *fix = fix_for(rule, affected.gpus[i]);
        finding_list_gpu(
            finding_note(findings, rule->id, rule->status, fix, "%s: %s", which.data, rule->seen),
            rule->status, affected.gpus[i]);
    }
}

static void check_presence(struct findings *findings, const struct facts *facts)
{
    int lost = 0;
    for (const struct gpu *gpu = facts->inventory->gpus;
         gpu < facts->inventory->gpus + facts->inventory->count; gpu++) {
        /* A card that a cgroup denies us belongs to another job. It is not lost. */
        if (!*gpu->fault || gpu->fault_code == NV_NO_PERMISSION)
            continue;
        enum status status = facts->whole_node || !facts->gpus->count ? STATUS_FAIL : STATUS_WARN;
        finding_list_gpu(finding_note(findings, FIND_GPU_LOST, status, LOST_FIX, "%s: %s",
                                      gpu_label(gpu).text, gpu->fault),
                         status, gpu);
        lost += status == STATUS_FAIL;
    }
    AUTO_GPU_SET struct gpu_set shown = {0};
    for (size_t i = 0; i < facts->gpus->count; i++) {
        const struct gpu *gpu = facts->gpus->gpus[i];
        if (gpu->pci_ordinal >= 0 || gpu->is_slice || gpu->mig_enabled)
            gpu_set_add(&shown, gpu);
        else
            finding_list_gpu(
                WARN(findings, GPU_LOST,
                     gpu->mps ? "to use it, start the MPS daemon with it in CUDA_VISIBLE_DEVICES"
                              : LOST_FIX,
                     "%s: nvidia-smi shows it, but CUDA does not", gpu_label(gpu).text),
                STATUS_WARN, gpu);
    }
    PASS(findings, GPU_LOST, "every GPU answers");
    int count = (int)shown.count;
    int wanted = facts->expected_gpus ? facts->expected_gpus : 1;
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, &shown);
    if (count && count >= wanted)
        PASS(findings, GPU_COUNT, "%s (%s)", which.data, shown.gpus[0]->name);
    else if (count + lost >= wanted)
        SKIP(findings, GPU_COUNT, "see gpu.lost");
    else
        FAULT(findings, GPU_COUNT, "nvidia-smi -L; echo $CUDA_VISIBLE_DEVICES; lspci -d 10de:",
              "%d GPU%s visible, but %s %d", count, plural((size_t)count),
              facts->expected_gpus ? "--expect-gpus is" : "NCCL needs at least", wanted);
}

static void check_use(struct findings *findings, const struct gpu *gpu, bool forced)
{
    AUTO_FREE char *mig_off =
        xformat("for NCCL, have MIG turned off: sudo nvidia-smi -mig 0 -i %d", gpu->index);
    if (gpu->is_slice || gpu->mig_enabled)
        finding_list_gpu(WARN(findings, GPU_MIG, mig_off,
                              "GPU %d is in MIG mode, so no test runs on it", gpu->index),
                         STATUS_WARN, gpu);
    PASS(findings, GPU_MIG, "MIG is off");
    AUTO_TEXT struct text users = {0};
    if (forced && gpu_is_busy(gpu) && !gpu->processes.count) {
        SKIP(findings, GPU_USERS, "%s looks busy, but lists no job and --force-check is given",
             gpu_label(gpu).text);
    } else if (gpu_is_busy(gpu)) {
        gpu_describe_users(&users, gpu);
        finding_list_gpu(WARN(findings, GPU_USERS,
                              forced ? "check again when it is idle"
                                     : "check again when it is idle, choose others with --gpus, or "
                                       "give --force-check",
                              "%s is in use by %s, so %s", gpu_label(gpu).text, users.data,
                              forced ? "the bandwidth may be too low"
                                     : "its status is checked, but no test runs on it"),
                         STATUS_WARN, gpu);
    } else if (gpu->processes.known || gpu->memory_used >= 0) {
        PASS(findings, GPU_USERS, "nobody is using them");
    }
}

void check_gpus(struct findings *findings, const struct facts *facts)
{
    if (facts->inventory->driver != DRIVER_READY)
        return;
    check_presence(findings, facts);
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        apply(findings, &rules[i], facts->gpus, NULL);
    for (size_t i = 0; i < facts->gpus->count; i++) {
        check_use(findings, facts->gpus->gpus[i], facts->forced);
        check_nvlink(findings, facts->inventory, facts->gpus->gpus[i]);
    }
}

void check_gpus_under_load(struct findings *findings, const struct gpu_set *gpus,
                           const struct rank_result *ranks)
{
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (rules[i].id == FIND_GPU_SLOWDOWN)
            apply(findings, &rules[i], gpus, ranks);
    check_pcie(findings, gpus, ranks);
}
