/* `gpulaunch check`: reads the node through helpers, makes the findings, and reports them. */
#include "launcher/check/full_facts.h"
#include "launcher/check/multinode.h"
#include "launcher/cmd/commands.h"
#include "launcher/console/writer.h"
#include "launcher/job/nodes.h"
#include "launcher/process/supervisor.h"
#include "launcher/ranks/interpreter.h"

struct full_check {
    const struct config *config;
    char *python;        /* whose NCCL is tested, or NULL */
    char *why_no_python; /* if one was looked for */
    struct result_file *junit;
    double began;
    struct full_check_facts node;
    struct findings findings;
    struct cluster *cluster; /* NULL on one node */
};

/* The failed finding that makes an all-reduce impossible, or NULL. */
static const char *blocking_finding(const struct findings *findings)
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
static char *run_allreduce(struct full_check *check)
{
    const struct check_config *config = &check->config->check;
    struct findings *findings = &check->findings;
    struct full_check_facts *node = &check->node;
    struct local_check *local = &node->local;
    struct probe_plan *plan = &local->plan;
    if (blocking_finding(findings))
        return xformat("see %s", blocking_finding(findings));
    for (size_t i = 0; i < node->gpus.count; i++) {
        const struct gpu *gpu = node->gpus.gpus[i];
        if (gpu->pci_ordinal >= 0 && !findings_fail_gpu(findings, gpu)) /* CUDA shows it */
            local_check_add_gpu(local, gpu);
    }
    if (!plan->gpus.count)
        return xstrdup("no GPU is both healthy and idle");
    if (allreduce_gpus_taken(plan))
        return xstrdup("someone has just started to use a GPU");
    if (findings->items[FIND_SOFTWARE_IMPORT].status != STATUS_PASS)
        local->python = NULL;
    plan->depth = PROBE_TABLE;
    double began = loop_now();
    AUTO_PROBE_RESULT struct probe_result result = local_check_allreduce(local);
    local_check_ask_torch(local, &result);
    if (result.status == PROBE_NO_LIBRARY || result.status == PROBE_INTERRUPTED)
        return xstrdup(result.failure ? result.failure : "interrupted");
    findings->probed = true;
    if (result.status == PROBE_PASSED)
        findings->allreduce = json_incref(local->summary = probe_summary(plan, &result));
    struct diagnosis diagnosis =
        allreduce_diagnosis(plan, &node->interfaces, &node->settings, check->began);
    check_allreduce(findings, &diagnosis, &plan->gpus, &result, config->min_busbw);
    findings->items[FIND_ALLREDUCE_SUMS].seconds = loop_now() - began;
    if (config->deep && result.status == PROBE_PASSED) {
        began = loop_now();
        check_deep(findings, &diagnosis, &plan->gpus);
        findings->items[FIND_DEEP_PAIRS].seconds = loop_now() - began;
    }
    return NULL;
}

/* A CI run must not pass untested. */
static void require_test(struct findings *findings, enum finding_id id, const char *option)
{
    struct finding *finding = &findings->items[id];
    if (!option || finding->status != STATUS_SKIP || findings_count(findings, STATUS_FAIL))
        return;
    finding->status = STATUS_FAIL;
    text_printf(&finding->summary, "\nso it was not tested, which %s does not allow", option);
    text_printf(&finding->fix, "run the check on idle GPUs, in an environment that has NCCL");
}

static void apply_strictness(struct findings *findings, const struct check_config *config)
{
    for (int id = 0; fatal_option(config, false) && id < FINDING_COUNT; id++)
        if (findings->items[id].status == STATUS_WARN)
            findings->items[id].status = STATUS_FAIL;
    require_test(findings, FIND_ALLREDUCE_SUMS, fatal_option(config, true));
    require_test(findings, FIND_CLUSTER_SUMS, fatal_option(config, true));
    if (config->min_busbw > 0 && findings->items[FIND_CLUSTER_SUMS].status == STATUS_NONE)
        require_test(findings, FIND_ALLREDUCE_BANDWIDTH, "--min-busbw");
}

static void make_findings(struct full_check *check)
{
    const struct check_config *config = &check->config->check;
    struct findings *findings = &check->findings;
    check_driver(findings, &check->node.facts);
    check_gpus(findings, &check->node.facts);
    check_software(findings, &check->node.facts);
    check_host(findings, &check->node.facts);
    check_settings(findings, &check->node.facts);
    AUTO_FREE char *skipped = run_allreduce(check);
    if (skipped)
        findings_skip(findings, "allreduce.", skipped);
    if (config->deep)
        findings_skip(findings, "deep.", "needs two GPUs on which our own probe passes");
    findings_skip(findings, "gpu.pcie", "could not be read under load");
    findings_skip(findings, "driver. gpu.", "these GPUs do not report it");
    if (check->cluster)
        multinode_check_full(check->cluster, &check->node.local, findings);
    apply_strictness(findings, config);
    findings->seconds = loop_now() - check->began;
}

static int report(const struct full_check *check, struct error *err)
{
    const struct config *config = check->config;
    const char *plain = env_get(config->env, "NO_COLOR");
    const char *terminal = env_get(config->env, "TERM");
    bool colour =
        isatty(STDOUT_FILENO) && !(plain && *plain) && !(terminal && strcmp(terminal, "dumb") == 0);
    AUTO_FREE char *text = config->check.json ? findings_as_json(&check->findings)
                                              : findings_for_terminal(&check->findings, colour);
    writer_write(STDOUT_FILENO, &(struct source){.prefix = ""}, text, strlen(text), WRITE_OWN_LINE);
    supervisor_flush_output();
    AUTO_FREE char *junit = findings_as_junit(&check->findings);
    if (check->junit && result_file_write(check->junit, junit, err) < 0)
        return FAIL(err, EXIT_USAGE, "%s", err->text);
    return findings_count(&check->findings, STATUS_FAIL) > 0;
}

static int run(struct full_check *check, struct error *err)
{
    const struct config *config = check->config;
    if (full_check_facts_read(&check->node, &check->findings, check->junit, err) < 0)
        return -1;
    if (config->meeting.rdzv.most > 1 &&
        !(check->cluster = cluster_open(config, 1, nodes_reduce, err)))
        return -1;
    make_findings(check);
    return supervisor_check_stop(err) < 0 ? -1 : report(check, err);
}

static int supervise(void *context, struct error *err)
{
    struct full_check *check = context;
    struct local_check *local = &check->node.local;
    check->began = loop_now();
    *local = local_check_new(check->config, &check->node.inventory, check->python);
    if (check->why_no_python)
        local->libraries =
            libraries_from_json(json_pack("{so}", "problem", encode_text(check->why_no_python)));
    messages_show_progress(isatty(STDERR_FILENO));
    int exit_code = run(check, err);
    cluster_close(&check->cluster);
    findings_free(&check->findings);
    full_check_facts_free(&check->node);
    return exit_code;
}

static int find_files(struct full_check *check, struct error *err)
{
    const struct config *config = check->config;
    if (config->command.count)
        return FAIL(err, EXIT_USAGE,
                    "check takes no script, but was given '%s'; to launch a script named check, "
                    "write ./check",
                    config->command.items[0]);
    if (config->check.junit &&
        !(check->junit = result_file_check("--junit", config->check.junit, config->env, err)))
        return -1;
    if (program_check_libraries(&config->check, err) < 0)
        return -1;
    if (program_find_python_to_check(config, &check->python, &check->why_no_python, err) < 0)
        return FAIL(err, EXIT_USAGE, "%s", err->text);
    return 0;
}

int command_check(const struct config *config, struct error *err)
{
    struct full_check check = {.config = config};
    int result = find_files(&check, err) < 0 ? -1 : command_supervise(config, supervise, &check);
    free(check.python);
    free(check.why_no_python);
    result_file_free(&check.junit);
    return result;
}
