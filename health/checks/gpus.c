/* The driver.* and gpu.* findings. */
#include "health/checks/checks.h"
#include "health/gpus/nvidia.h"
#include "health/machine_facts.h"

#include <fnmatch.h>

/* The driver */

/* Returns whether a file is denied. */
static bool check_devices(struct findings *findings, const struct facts *facts)
{
    char *const *known = facts->host.machine.items;
    const char *denied = text_or(env_get(known, "blocked-device"), env_get(known, "denied-device"));
    if (denied) {
        AUTO_ADVICE struct advice advice = driver_advice_on_file(denied);
        FAULT(findings, DRIVER_DEVICES, advice.next_step, "%s", advice.cause);
        /* NVML's own words are kept, since people search for them. */
        FAULT(findings, DRIVER_DEVICES, NULL, "%s", facts->inventory->failure);
    }
    if (facts->host.has_devices)
        PASS(findings, DRIVER_DEVICES, "the device files can be opened");
    SKIP(findings, DRIVER_DEVICES, "there is no /dev/nvidia* here");
    return denied;
}

struct label show_cuda_version(int version)
{
    return make_label("%d.%d", version / 1000, version % 1000 / 10);
}

static void check_runtime(struct findings *findings, const struct facts *facts)
{
    int runtime = facts->software.cudart_version;
    /* The runtime's own view counts a forward-compatibility package too. */
    int driver = facts->software.driver_cuda_version;
    if (driver <= 0)
        driver = facts->inventory->cuda_version;
    if (runtime <= 0 || driver <= 0) {
        SKIP(findings, DRIVER_RUNTIME, "no CUDA runtime to compare the driver with");
        return;
    }
    enum status status = STATUS_PASS;
    if (driver / 1000 < runtime / 1000)
        status = facts->software.cudart.is_named ? STATUS_FAIL : STATUS_WARN;
    AUTO_FREE char *fix =
        xformat("install a torch built for CUDA %d, or have the driver upgraded", driver / 1000);
    finding_note(findings, FIND_DRIVER_RUNTIME, status, fix,
                 "the driver supports CUDA %s, and the runtime is %s",
                 show_cuda_version(driver).text, show_cuda_version(runtime).text);
}

void check_driver(struct findings *findings, const struct facts *facts)
{
    const struct inventory *inventory = facts->inventory;
    bool is_denied = check_devices(findings, facts);
    if (inventory->driver == DRIVER_READY) {
        PASS(findings, DRIVER_PRESENT, "NVIDIA driver %s", inventory->driver_version);
        PASS(findings, DRIVER_MATCH, "its library and kernel module match");
        check_runtime(findings, facts);
        return;
    }
    AUTO_ADVICE struct advice advice = driver_advice(inventory->failure, inventory->library);
    AUTO_FREE char *summary =
        xformat("%s%s%s", inventory->failure, *advice.cause ? "\n" : "", advice.cause);
    if (inventory->code == NV_VERSION_MISMATCH)
        FAULT(findings, DRIVER_MATCH, advice.next_step, "%s\nkernel module: %s\nlibrary: %s",
              summary, or_empty(env_get(facts->host.machine.items, "module-version")),
              inventory->library);
    else if (!is_denied)
        FAULT(findings, DRIVER_PRESENT, advice.next_step, "%s", summary);
    findings_skip(findings, "driver. gpu.", "needs a working driver");
}

/* NVLink */

/* A module on a board, whose NVLinks are wired. A PCIe card has them only through a bridge. */
static bool is_sxm(const struct gpu *gpu)
{
    if (strcasestr(gpu->name, "PCIe") || strstr(gpu->name, "NVL"))
        return false;
    if (fnmatch("*@(SXM|HBM3| H20| H800|B200|B300)*", gpu->name, FNM_EXTMATCH) == 0)
        return true;
    return gpu->fabric_state > 0 && !strstr(gpu->name, "GH200");
}

static void check_nvlink(struct findings *findings, const struct inventory *inventory,
                         const struct gpu *gpu)
{
    json_int_t active = gpu->nvlinks_active;
    if (active < 0 || gpu->mig_enabled) /* MIG turns the links off */
        return;
    /* Some models leave links unused, so compare with the other GPUs of this model. */
    json_int_t usual = 0;
    int same_model = 0;
    FOR_EACH (other, *inventory) {
        if (other->nvlinks_active >= 0 && !other->mig_enabled &&
            same_text(other->name, gpu->name)) {
            usual = MAX(usual, other->nvlinks_active);
            same_model++;
        }
    }
    if (active == 0 && !is_sxm(gpu))
        SKIP(findings, GPU_NVLINK, "no NVLink is up, as on any PCIe card without a bridge");
    else if (active < usual)
        ON_GPU(WARN, findings, GPU_NVLINK, gpu,
               "nvidia-smi nvlink --status; then have the GPU reset, or its bridge reseated",
               "%lld of %lld NVLinks are up", active, usual);
    else if (active == 0 && same_model > 1)
        finding_list_gpu(
            WARN(findings, GPU_NVLINK, "nvidia-smi nvlink --status; " FABRIC_FIX,
                 "no NVLink is up on any of these SXM GPUs, so they communicate through PCIe"),
            gpu);
    else if (active > 0)
        PASS(findings, GPU_NVLINK, "%lld NVLinks are up on each%s", usual,
             is_sxm(gpu) ? "" : " that has a bridge");
}

/* The readings of each GPU */

#define RESET "have the administrator run: sudo nvidia-smi --gpu-reset -i N"
#define COOLING                                                                                    \
    "check the fans, the airflow and the power supply: nvidia-smi -q -d "                          \
    "PERFORMANCE,TEMPERATURE,POWER"

struct rule {
    enum finding_id id;
    enum status status;
    bool applies;
    const char *seen, *fix; /* "-i N" in a fix gets the GPU's index */
};

enum { RULES = 18 };

/* Failures come first, because later rules skip a GPU that has already failed. */
static struct rule rule_for(const struct gpu *gpu, int number)
{
    int64_t recovery = gpu->recovery;
    const struct rule rules[RULES] = {
        {FIND_DRIVER_FABRIC, STATUS_FAIL, gpu->fabric_state == NV_FABRIC_NOT_STARTED,
         "the fabric manager has not set it up", FABRIC_FIX},
        /* Contained errors need no recovery action. */
        {FIND_GPU_ECC, STATUS_FAIL, gpu->ecc_uncorrected > 0 && recovery != 0,
         "uncorrected memory errors since the driver was loaded", RESET},
        {FIND_GPU_REMAP, STATUS_FAIL, gpu->remap_failed > 0,
         "a bad memory row could not be remapped",
         "have the card replaced: nvidia-smi -q -d ROW_REMAPPER"},
        {FIND_GPU_RECOVERY, STATUS_FAIL, recovery == NV_ACTION_RESET, "the driver asks for a reset",
         RESET},
        {FIND_GPU_RECOVERY, STATUS_FAIL, recovery == NV_ACTION_REBOOT,
         "the driver asks for a reboot", "sudo reboot"},
        {FIND_GPU_RECOVERY, STATUS_FAIL, recovery == NV_ACTION_DRAIN_AND_RESET,
         "the driver asks for its work to be drained and a reset", RESET},
        {FIND_GPU_RECOVERY, STATUS_FAIL, recovery > NV_ACTION_RECOVER_IMEX,
         "the driver asks for a recovery action",
         "see 'GPU Recovery Action' in: nvidia-smi -q -i N"},
        {FIND_GPU_COMPUTE_MODE, STATUS_FAIL, gpu->compute_mode == NV_MODE_PROHIBITED,
         "compute is prohibited", "sudo nvidia-smi -c DEFAULT -i N"},
        {FIND_DRIVER_FABRIC, STATUS_WARN, gpu->fabric_state == NV_FABRIC_IN_PROGRESS,
         "the fabric manager is still setting it up",
         "just after a boot, wait a minute; else " FABRIC_FIX},
        {FIND_DRIVER_FABRIC, STATUS_WARN, gpu->fabric_error > 0,
         "the fabric manager reported an error for it, so NVLink may not work", FABRIC_FIX},
        {FIND_DRIVER_FABRIC, STATUS_WARN, MAX(gpu->fabric_health, 0) & NV_FABRIC_DEGRADED,
         "its fabric has less bandwidth than it should, or an unhealthy route",
         "see 'Fabric' in: nvidia-smi -q -i N"},
        {FIND_GPU_ECC, STATUS_WARN, gpu->ecc_uncorrected > 0,
         "uncorrected memory errors since the driver was loaded, which the driver has contained",
         "new jobs can use it; if the count grows, have the card checked: nvidia-smi -q -d ECC -i "
         "N"},
        {FIND_GPU_REMAP, STATUS_WARN, gpu->remap_pending > 0,
         "a memory row will be remapped at the next reset", RESET},
        {FIND_GPU_REMAP, STATUS_WARN, gpu->retirement_pending > 0,
         "a bad memory page stays in use until it is retired at the next reset", RESET},
        {FIND_GPU_RECOVERY, STATUS_WARN, recovery == NV_ACTION_DRAIN_P2P,
         "the driver asks for its P2P traffic to be drained",
         "let the jobs that use it with other GPUs end, then check again"},
        {FIND_GPU_RECOVERY, STATUS_WARN, recovery == NV_ACTION_RECOVER_IMEX,
         "the driver asks for its IMEX domain to be recovered",
         "have the administrator look at it: nvidia-imex-ctl -N"},
        {FIND_GPU_COMPUTE_MODE, STATUS_WARN, gpu_is_exclusive(gpu),
         "exclusive, so a second process on it will fail", "sudo nvidia-smi -c DEFAULT -i N"},
        {FIND_DRIVER_PERSISTENCE, STATUS_WARN, gpu->persistence == 0,
         "persistence mode is off, which adds seconds to every start", "sudo nvidia-smi -pm 1"},
    };
    return rules[number];
}

static char *fix_for(struct rule rule, const struct gpu *gpu)
{
    const char *number = strstr(rule.fix, "-i N");
    if (!number)
        return xstrdup(rule.fix);
    return xformat("%.*s-i %d", (int)(number - rule.fix), rule.fix, gpu->index);
}

const char *check_describe_faults(struct text *text, const struct gpu *gpu)
{
    const char *failed = NULL;
    /* The modes are no faults. */
    bool named[FINDING_COUNT] = {[FIND_GPU_COMPUTE_MODE] = true, [FIND_DRIVER_PERSISTENCE] = true};
    for (int number = 0; number < RULES; number++) {
        struct rule rule = rule_for(gpu, number);
        if (!rule.applies || named[rule.id])
            continue;
        named[rule.id] = true;
        AUTO_FREE char *fix = fix_for(rule, gpu);
        text_item(text, "\n", "%s: %s (%s)\nnext: %s", gpu_label(gpu).text, rule.seen,
                  finding_ids[rule.id], fix);
        /* Without recovery actions, an old error that was contained looks the same. */
        bool certain = rule.id != FIND_GPU_ECC || gpu->recovery > 0;
        if (!failed && certain && rule.status == STATUS_FAIL && rule.id != FIND_DRIVER_FABRIC)
            failed = finding_ids[rule.id];
    }
    return failed;
}

/* All GPUs to which it applies share one line. */
static void apply_rule(struct findings *findings, const struct gpu_set *gpus, int number)
{
    AUTO_GPU_SET struct gpu_set affected = {0};
    FOR_EACH (gpu, *gpus)
        if (rule_for(*gpu, number).applies && !findings_fail_gpu(findings, *gpu))
            gpu_set_add(&affected, *gpu);
    FOR_EACH (gpu, affected) {
        struct rule rule = rule_for(*gpu, number);
        AUTO_FREE char *fix = fix_for(rule, *gpu);
        finding_list_gpu(finding_note(findings, rule.id, rule.status, fix, "%s: %s",
                                      gpu_set_label(&affected).text, rule.seen),
                         *gpu);
    }
}

void check_slowdown(struct findings *findings, const struct gpu *gpu, int64_t reasons)
{
    if (reasons < 0)
        return;
    if (reasons & NV_SLOWED_BY_HEAT)
        ON_GPU(WARN, findings, GPU_SLOWDOWN, gpu, COOLING, "slowed down by heat");
    if (reasons & NV_SLOWED_BY_BRAKE)
        ON_GPU(WARN, findings, GPU_SLOWDOWN, gpu, COOLING, "slowed down by the power brake");
    PASS(findings, GPU_SLOWDOWN, "no thermal or power-brake slowdown");
}

/* Passes what the GPU reports, unless a rule has applied. */
static void pass_readings(struct findings *findings, const struct gpu *gpu)
{
    if (gpu->fabric_state >= 0)
        PASS(findings, DRIVER_FABRIC, "the NVSwitch fabric is ready");
    if (gpu->persistence >= 0)
        PASS(findings, DRIVER_PERSISTENCE, "persistence mode is on");
    if (gpu->ecc_uncorrected >= 0)
        PASS(findings, GPU_ECC, "no uncorrected memory error");
    if (gpu->remap_pending >= 0 || gpu->retirement_pending >= 0)
        PASS(findings, GPU_REMAP, "no bad memory is waiting to be replaced");
    if (gpu->recovery >= 0)
        PASS(findings, GPU_RECOVERY, "the driver asks for no recovery");
    if (gpu->compute_mode >= 0)
        PASS(findings, GPU_COMPUTE_MODE, "several processes may use each");
    check_slowdown(findings, gpu, gpu->slowdown);
}

static void check_presence(struct findings *findings, const struct facts *facts)
{
    int lost = 0;
    FOR_EACH (gpu, *facts->inventory) {
        if (!gpu_is_lost(gpu))
            continue;
        enum status status = facts->whole_node || !facts->gpus->count ? STATUS_FAIL : STATUS_WARN;
        finding_note_gpu(findings, FIND_GPU_LOST, status, gpu, LOST_FIX, "%s", gpu->fault);
        lost += status == STATUS_FAIL;
    }
    AUTO_GPU_SET struct gpu_set shown = {0};
    FOR_EACH (item, *facts->gpus) {
        const struct gpu *gpu = *item;
        if (gpu->pci_ordinal >= 0 || gpu_has_mig(gpu))
            gpu_set_add(&shown, gpu);
        else
            ON_GPU(WARN, findings, GPU_LOST, gpu,
                   gpu->mps ? "to use it, start the MPS daemon with it in CUDA_VISIBLE_DEVICES"
                            : LOST_FIX,
                   "nvidia-smi shows it, but CUDA does not");
    }
    PASS(findings, GPU_LOST, "every GPU answers");
    int count = (int)shown.count;
    int wanted = MAX(facts->expected_gpus, 1);
    if (count >= wanted)
        PASS(findings, GPU_COUNT, "%s (%s)", gpu_set_label(&shown).text, shown.items[0]->name);
    else if (count + lost >= wanted)
        SKIP(findings, GPU_COUNT, "see gpu.lost");
    else
        FAULT(findings, GPU_COUNT, "nvidia-smi -L; echo $CUDA_VISIBLE_DEVICES; lspci -d 10de:",
              "%d GPU%s visible, but %s %d", count, plural((size_t)count),
              facts->expected_gpus ? "--expect-gpus is" : "NCCL needs at least", wanted);
}

static void check_use(struct findings *findings, const struct gpu *gpu, bool forced)
{
    if (gpu_has_mig(gpu))
        ON_GPU(WARN, findings, GPU_MIG, gpu,
               make_label("for NCCL, have MIG turned off: sudo nvidia-smi -mig 0 -i %d", gpu->index)
                   .text,
               "in MIG mode, so no test runs on it");
    PASS(findings, GPU_MIG, "MIG is off");
    if (!gpu_is_busy(gpu)) {
        if (gpu->processes.known || gpu->memory_used >= 0)
            PASS(findings, GPU_USERS, "nobody is using them");
        return;
    }
    if (forced && !gpu->processes.count) {
        SKIP(findings, GPU_USERS, "%s looks busy, but lists no job and --force-check is given",
             gpu_label(gpu).text);
        return;
    }
    AUTO_TEXT struct text users = {0};
    gpu_describe_users(&users, gpu);
    const char *fix =
        "check again when it is idle, choose others with --gpus, or give --force-check";
    const char *effect = "its status is checked, but no test runs on it";
    if (forced) {
        fix = "check again when it is idle";
        effect = "the bandwidth may be too low";
    }
    finding_list_gpu(WARN(findings, GPU_USERS, fix, "%s is in use by %s, so %s",
                          gpu_label(gpu).text, users.data, effect),
                     gpu);
}

void check_gpus(struct findings *findings, const struct facts *facts)
{
    if (facts->inventory->driver != DRIVER_READY)
        return;
    check_presence(findings, facts);
    for (int number = 0; number < RULES; number++)
        apply_rule(findings, facts->gpus, number);
    FOR_EACH (gpu, *facts->gpus) {
        if (!findings_fail_gpu(findings, *gpu))
            pass_readings(findings, *gpu);
        check_use(findings, *gpu, facts->forced);
        check_nvlink(findings, facts->inventory, *gpu);
    }
}
