#include "launcher/check/full.h"

#include "launcher/check/allreduce.h"
#include "launcher/check/full_facts.h"
#include "launcher/check/multinode.h"
#include "launcher/console/writer.h"
#include "launcher/process/loop.h"
#include "launcher/process/supervisor.h"
#include "launcher/records/result_file.h"

#include <string.h>
#include <unistd.h>

struct full_check {
    const struct config *config;
    double began;
    struct full_check_facts node;
    struct probe_plan plan;
    struct findings findings;
    struct cluster *cluster; /* NULL on one node */
};

static int gather(struct full_check *full_check, struct error *err)
{
    const struct config *config = full_check->config;
    if (full_check_facts_read(&full_check->node, config, &full_check->findings, err) < 0)
        return -1;
    if (config->meeting.rdzv.most > 1 &&
        !(full_check->cluster = cluster_open(config, "check", 1, err)))
        return -1;
    full_check->plan = (struct probe_plan){.forced = config->check.forced,
                                           .env = full_check->node.env.items,
                                           .timeout = config->check.timeout,
                                           .depth = PROBE_TABLE};
    return 0;
}

/* The failed finding that leaves an all-reduce no chance, or NULL. */
static const char *obstacle(const struct findings *findings)
{
    static const enum finding_id needed[] = {
        FIND_DRIVER_PRESENT, FIND_DRIVER_MATCH,    FIND_DRIVER_RUNTIME,
        FIND_DRIVER_DEVICES, FIND_DRIVER_FABRIC,   FIND_SOFTWARE_CUDART,
        FIND_SOFTWARE_NCCL,  FIND_SOFTWARE_SHADOW, FIND_SETTINGS_INTERFACE};
    for (size_t i = 0; i < COUNT_OF(needed); i++)
        if (findings->items[needed[i]].status == STATUS_FAIL)
            return finding_ids[needed[i]];
    return NULL;
}

/* Gives the reason if none was run. */
static char *run_allreduce(struct full_check *full_check)
{
    const struct check_config *config = &full_check->config->check;
    struct findings *findings = &full_check->findings;
    struct probe_plan *plan = &full_check->plan;
    const struct full_check_facts *node = &full_check->node;
    if (obstacle(findings))
        return xformat("see %s", obstacle(findings));
    for (size_t i = 0; i < node->gpus.count; i++) {
        const struct gpu *gpu = node->gpus.gpus[i];
        /* A slice has no number in CUDA's order, and neither has a card that CUDA does not show. */
        if ((plan->forced || !gpu_is_busy(gpu)) && gpu->pci_ordinal >= 0 && !gpu->mig_enabled &&
            !findings_fail_gpu(findings, gpu))
            gpu_set_add(&plan->gpus, gpu);
    }
    if (!plan->gpus.count)
        return xstrdup("no GPU is both sound and idle");
    if (allreduce_gpus_taken(plan))
        return xstrdup("someone has just started to use a GPU");
    bool torch_works = findings->items[FIND_SOFTWARE_IMPORT].status == STATUS_PASS;
    const char *python = torch_works ? node->python : NULL;
    double began = loop_now();
    AUTO_PROBE_RESULT struct probe_result verdict =
        allreduce_run(plan, config, node->facts.libraries, python);
    allreduce_ask_torch(plan, node->facts.libraries, python, &verdict);
    if (verdict.status == PROBE_NO_LIBRARY || verdict.status == PROBE_INTERRUPTED)
        return xstrdup(verdict.failure ? verdict.failure : "interrupted");
    findings->probed = true;
    if (verdict.status == PROBE_PASSED)
        findings->allreduce = probe_summary(plan, &verdict);
    struct diagnosis diagnosis =
        allreduce_diagnosis(plan, &node->interfaces, &node->settings, full_check->began);
    check_allreduce(findings, &diagnosis, &plan->gpus, &verdict, config->min_busbw);
    findings->items[FIND_ALLREDUCE_SUMS].seconds = loop_now() - began;
    if (config->deep && verdict.status == PROBE_PASSED) {
        began = loop_now();
        check_deep(findings, &diagnosis, &plan->gpus);
        findings->items[FIND_DEEP_PAIRS].seconds = loop_now() - began;
    }
    return NULL;
}

static void check_cluster(struct full_check *full_check)
{
    struct findings *findings = &full_check->findings;
    AUTO_TEXT struct text faults = {0};
    for (int id = 0; id < FINDING_COUNT; id++)
        if (findings->items[id].status == STATUS_FAIL)
            text_item(&faults, ", ", "%s", finding_ids[id]);
    struct site site = {
        .plan = full_check->plan,
        .env = full_check->node.env.items,
        .driver = field_text(full_check->node.inventory.document, "driver_version"),
        .allreduce = findings->allreduce,
        .python = allreduce_torch_has_nccl(full_check->node.facts.libraries)
                      ? full_check->node.python
                      : NULL,
        .must_pass = true,
        .thorough = true,
        .faults = text_get(&faults),
    };
    site.plan.gpus.count = findings->allreduce ? site.plan.gpus.count : 0;
    cluster_diagnose(full_check->cluster, &site, findings);
}

/* A CI run must not pass untested. */
static void apply_strictness(struct findings *findings, const struct check_config *config)
{
    struct finding *needed[] = {
        config->strict || config->min_busbw > 0 ? &findings->items[FIND_ALLREDUCE_SUMS] : NULL,
        config->strict || config->min_busbw > 0 ? &findings->items[FIND_CLUSTER_SUMS] : NULL,
        config->min_busbw > 0 && findings->items[FIND_CLUSTER_SUMS].status == STATUS_NONE
            ? &findings->items[FIND_ALLREDUCE_BANDWIDTH]
            : NULL};
    for (int id = 0; config->strict && id < FINDING_COUNT; id++)
        if (findings->items[id].status == STATUS_WARN)
            findings->items[id].status = STATUS_FAIL;
    for (size_t i = 0; i < COUNT_OF(needed); i++) {
        if (needed[i] && needed[i]->status == STATUS_SKIP &&
            !findings_count(findings, STATUS_FAIL)) {
            needed[i]->status = STATUS_FAIL;
            text_printf(&needed[i]->summary, "\nso it was not tested, which %s does not allow",
                        config->strict && i < 2 ? "--strict" : "--min-busbw");
            text_printf(&needed[i]->fix,
                        "run the check on idle GPUs, in an environment that has NCCL");
        }
    }
}

static void judge(struct full_check *full_check)
{
    const struct check_config *config = &full_check->config->check;
    struct findings *findings = &full_check->findings;
    check_driver(findings, &full_check->node.facts);
    check_gpus(findings, &full_check->node.facts);
    check_software(findings, &full_check->node.facts);
    check_host(findings, &full_check->node.facts);
    check_settings(findings, &full_check->node.facts);
    AUTO_FREE char *skipped = run_allreduce(full_check);
    if (skipped)
        findings_skip(findings, FIND_ALLREDUCE_SUMS, FIND_ALLREDUCE_BANDWIDTH, skipped);
    if (config->deep)
        findings_skip(findings, FIND_DEEP_PAIRS, FIND_DEEP_SUSTAINED,
                      "needs two GPUs on which our own probe passes");
    findings_skip(findings, FIND_GPU_PCIE, FIND_GPU_PCIE, "could not be read under load");
    findings_skip(findings, FIND_DRIVER_PRESENT, FIND_GPU_USERS, "these GPUs do not report it");
    if (full_check->cluster)
        check_cluster(full_check);
    apply_strictness(findings, config);
    findings->seconds = loop_now() - full_check->began;
}

static int report(const struct full_check *full_check, struct error *err)
{
    const struct config *config = full_check->config;
    const char *plain = env_get(config->env, "NO_COLOR");
    const char *terminal = env_get(config->env, "TERM");
    bool colour =
        isatty(STDOUT_FILENO) && !(plain && *plain) && !(terminal && strcmp(terminal, "dumb") == 0);
    AUTO_FREE char *text = config->check.json
                               ? findings_as_json(&full_check->findings)
                               : findings_for_terminal(&full_check->findings, colour);
    writer_write(STDOUT_FILENO, &(struct source){.prefix = ""}, text, strlen(text), WRITE_OWN_LINE);
    supervisor_flush_output();
    AUTO_FREE char *junit = findings_as_junit(&full_check->findings);
    if (config->files.result && result_file_write(config->files.result, junit, err) < 0)
        return FAIL(err, EXIT_USAGE, "%s", err->text);
    return findings_count(&full_check->findings, STATUS_FAIL) > 0;
}

int full_check_run(const struct config *config)
{
    struct full_check full_check = {.config = config, .began = loop_now()};
    struct error err;
    messages_show_progress(isatty(STDERR_FILENO));
    int exit_code = gather(&full_check, &err);
    if (exit_code == 0) {
        judge(&full_check);
        exit_code = supervisor_check_stop(&err) < 0 ? -1 : report(&full_check, &err);
    }
    if (exit_code < 0)
        say_always("%s", err.text);
    cluster_close(&full_check.cluster);
    findings_free(&full_check.findings);
    gpu_set_free(&full_check.plan.gpus);
    full_check_facts_free(&full_check.node);
    return exit_code < 0 ? err.exit_code : exit_code;
}
