#include "launcher/checkup.h"

#include "base/clock.h"
#include "base/file.h"
#include "health/judge.h"
#include "health/scripts.h"
#include "health/visible.h"
#include "launcher/allreduce.h"
#include "launcher/cluster_check.h"
#include "launcher/helper.h"
#include "launcher/outlet.h"
#include "launcher/plan.h"
#include "launcher/precheck.h"
#include "launcher/program.h"
#include "launcher/supervisor.h"
#include "launcher/survey.h"
#include "rendezvous/interface.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SECONDS_FOR_A_NAME 5

struct checkup {
    const struct config *config;
    double began;
    char *python;
    struct inventory inventory;
    struct allocation allocation;
    struct strv env;
    struct strv interfaces;
    struct nccl_settings settings;
    struct probe_plan plan;
    json_t *answers; /* by helper */
    struct facts facts;
    struct findings findings;
    struct cluster *cluster; /* NULL on one node */
};

static const json_t *keep(struct checkup *checkup, const char *name, json_t *answer,
                          const struct error *err)
{
    json_object_set_new(checkup->answers, name,
                        answer ? answer : json_pack("{so}", "problem", json_text(err->text)));
    return json_object_get(checkup->answers, name);
}

static const json_t *ask(struct checkup *checkup, struct helper_spec spec, json_t *request,
                         double timeout)
{
    struct error err;
    say_progress("reading: %s", spec.name);
    spec.env = spec.env ? spec.env : checkup->env.items;
    if (supervisor_check_stop(&err) == 0)
        return keep(checkup, spec.name, helper_ask(&spec, request, timeout, &err), &err);
    json_decref(request);
    return NULL;
}

static int choose_gpus(struct checkup *checkup, struct error *err)
{
    const struct config *config = checkup->config;
    say_progress("reading: the GPUs");
    survey_gpus(&checkup->inventory, config->env, config->check.timeout, SURVEY_HEALTH);
    if (supervisor_check_stop(err) < 0)
        return -1;
    /* With no driver, or a lost GPU among those named, the findings say what is wrong. */
    if (checkup->inventory.driver == DRIVER_READY &&
        allocation_make(&checkup->allocation, config, &checkup->inventory, err) < 0) {
        allocation_free(&checkup->allocation);
        if (err->exit_code == EXIT_USAGE)
            return -1;
    }
    checkup->allocation.ranks = 1;
    AUTO_STRV struct strv variables = plan_job_variables(config, &checkup->allocation, "check");
    checkup->env = strv_copy(config->env);
    env_merge(&checkup->env, &variables);
    return 0;
}

static int read_python(struct checkup *checkup, struct error *err)
{
    const struct config *config = checkup->config;
    struct facts *facts = &checkup->facts;
    if (config->program == PROGRAM_NATIVE)
        return 0;
    if (!(checkup->python = program_find_python(config, err)) && config->python)
        return FAIL(err, EXIT_USAGE, "%s", err->text);
    facts->libraries = keep(checkup, "libraries",
                            checkup->python ? survey_libraries(checkup->python, checkup->env.items,
                                                               config->check.timeout, err)
                                            : NULL,
                            err);
    AUTO_STRV struct strv no_gpus = strv_copy(checkup->env.items);
    env_set(&no_gpus, "CUDA_VISIBLE_DEVICES", "%s", "");
    if (*json_get_text(facts->libraries, "torch"))
        facts->torch = ask(checkup,
                           (struct helper_spec){.name = "torch",
                                                .python = checkup->python,
                                                .source = torch_facts_py,
                                                .env = no_gpus.items},
                           NULL, config->check.timeout);
    return 0;
}

static void read_node(struct checkup *checkup)
{
    struct facts *facts = &checkup->facts;
    double timeout = checkup->config->check.timeout;
    json_t *names = json_array();
    for (size_t i = 0; i < checkup->settings.count; i++)
        if (!nccl_name_is_known(checkup->settings.items[i].name))
            json_array_append_new(names, json_text(checkup->settings.items[i].name));
    json_t *gpus = json_array();
    for (size_t i = 0; i < facts->gpus->count; i++)
        json_array_append_new(gpus,
                              json_pack("{ss sI}", "bus_id", facts->gpus->gpus[i]->bus_id, "minor",
                                        json_get_int(facts->gpus->gpus[i]->readings, "minor")));
    allreduce_choose_libraries(&checkup->plan, &checkup->config->check, facts->libraries);
    facts->software = ask(checkup, (struct helper_spec){.name = "software"},
                          json_pack("{so so so}", "nccl", json_text(checkup->plan.nccl), "cudart",
                                    json_text(checkup->plan.cudart), "names", names),
                          timeout);
    facts->host = ask(checkup, (struct helper_spec){.name = "host"},
                      json_pack("{so}", "gpus", gpus), timeout);
    facts->name = ask(checkup, (struct helper_spec){.name = "name"}, NULL,
                      earlier(timeout, SECONDS_FOR_A_NAME));
}

static int gather(struct checkup *checkup, struct error *err)
{
    const struct config *config = checkup->config;
    if (config->check.junit && file_check_writable(config->check.junit) < 0)
        return FAIL(err, EXIT_USAGE,
                    "--junit '%s': %s; name a file in a folder that you can write to",
                    config->check.junit, strerror(errno));
    if (config->check.junit)
        file_discard(config->check.junit);
    if (precheck_library_files(&config->check, err) < 0 || choose_gpus(checkup, err) < 0)
        return -1;
    if (config->meeting.terms.most > 1 &&
        !(checkup->cluster = cluster_open(config, "check", 1, err)))
        return -1;
    checkup->interfaces = interface_list();
    checkup->settings = nccl_settings_read(checkup->env.items);
    const struct nccl_setting *pattern =
        nccl_settings_find(&checkup->settings, "NCCL_SOCKET_IFNAME");
    checkup->plan = (struct probe_plan){.visible = &checkup->allocation.visible,
                                        .env = checkup->env.items,
                                        .timeout = config->check.timeout,
                                        .depth = PROBE_TABLE};
    checkup->facts = (struct facts){
        .env = config->env,
        .inventory = &checkup->inventory,
        .gpus = &checkup->allocation.visible,
        .whole_node = !config->gpus && !env_get(config->env, "CUDA_VISIBLE_DEVICES"),
        .expected_gpus = config->check.expected_gpus,
        .settings = &checkup->settings,
        .interfaces = &checkup->interfaces,
        .predicted_interface =
            interface_nccl_choice(pattern ? pattern->value : "", &checkup->interfaces),
    };
    if (read_python(checkup, err) < 0)
        return -1;
    read_node(checkup);
    return supervisor_check_stop(err);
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
static char *run_allreduce(struct checkup *checkup)
{
    const struct check_config *config = &checkup->config->check;
    struct findings *findings = &checkup->findings;
    struct probe_plan *plan = &checkup->plan;
    if (obstacle(findings))
        return xformat("see %s", obstacle(findings));
    for (size_t i = 0; i < plan->visible->count; i++) {
        const struct gpu *gpu = plan->visible->gpus[i];
        if (!gpu_is_busy(gpu) && !gpu->is_slice && !gpu->mig_enabled &&
            !findings_condemn(findings, gpu))
            gpu_set_add(&plan->gpus, gpu);
    }
    if (!plan->gpus.count)
        return xstrdup("no GPU is both sound and idle");
    if (allreduce_gpus_taken(plan))
        return xstrdup("someone has just started to use a GPU");
    bool torch_works = findings->items[FIND_SOFTWARE_IMPORT].status == STATUS_PASS;
    AUTO_VERDICT struct probe_verdict verdict =
        allreduce_run(plan, config, checkup->facts.libraries, torch_works ? checkup->python : NULL);
    if (verdict.status == PROBE_NO_LIBRARY || verdict.status == PROBE_INTERRUPTED)
        return xstrdup(verdict.failure ? verdict.failure : "interrupted");
    if (verdict.status == PROBE_PASSED)
        findings->allreduce = probe_summary(plan, &verdict);
    struct diagnosis diagnosis = allreduce_diagnosis(plan, &checkup->interfaces, checkup->began);
    judge_allreduce(findings, &diagnosis, &plan->gpus, &verdict, config->min_busbw);
    if (config->deep && verdict.status == PROBE_PASSED)
        judge_deep(findings, &diagnosis, &plan->gpus);
    return NULL;
}

static void check_cluster(struct checkup *checkup)
{
    struct findings *findings = &checkup->findings;
    AUTO_TEXT struct text faults = {0};
    for (int id = 0; id < FINDING_COUNT; id++)
        if (findings->items[id].status == STATUS_FAIL)
            text_item(&faults, ", ", "%s", finding_ids[id]);
    struct site site = {
        .plan = checkup->plan,
        .env = checkup->env.items,
        .driver = json_get_text(checkup->inventory.document, "driver_version"),
        .allreduce = findings->allreduce,
        .python = allreduce_torch_has_nccl(checkup->facts.libraries) ? checkup->python : NULL,
        .insists = true,
        .thorough = true,
        .faults = text_get(&faults),
    };
    site.plan.gpus.count = findings->allreduce ? site.plan.gpus.count : 0;
    cluster_diagnose(checkup->cluster, &site, findings);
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

static void judge(struct checkup *checkup)
{
    const struct check_config *config = &checkup->config->check;
    struct findings *findings = &checkup->findings;
    judge_driver(findings, &checkup->facts);
    judge_gpus(findings, &checkup->facts);
    judge_software(findings, &checkup->facts);
    judge_host(findings, &checkup->facts);
    judge_settings(findings, &checkup->facts);
    AUTO_FREE char *skipped = run_allreduce(checkup);
    if (skipped)
        findings_skip(findings, FIND_ALLREDUCE_SUMS, FIND_ALLREDUCE_BANDWIDTH, skipped);
    if (config->deep)
        findings_skip(findings, FIND_DEEP_PAIRS, FIND_DEEP_SUSTAINED,
                      "needs two GPUs on which our own probe passes");
    findings_skip(findings, FIND_GPU_PCIE, FIND_GPU_PCIE, "could not be read under load");
    findings_skip(findings, FIND_DRIVER_PRESENT, FIND_GPU_USERS, "these GPUs do not report it");
    if (checkup->cluster)
        check_cluster(checkup);
    apply_strictness(findings, config);
}

static int report(const struct checkup *checkup, struct error *err)
{
    const struct config *config = checkup->config;
    const char *plain = env_get(config->env, "NO_COLOR");
    const char *terminal = env_get(config->env, "TERM");
    bool colour =
        isatty(STDOUT_FILENO) && !(plain && *plain) && !(terminal && strcmp(terminal, "dumb") == 0);
    AUTO_FREE char *text = config->check.json ? findings_as_json(&checkup->findings)
                                              : findings_for_terminal(&checkup->findings, colour);
    outlet_write(STDOUT_FILENO, &(struct source){.prefix = ""}, text, strlen(text), OUTLET_RESERVE);
    outlet_flush(5);
    AUTO_FREE char *junit = findings_as_junit(&checkup->findings);
    if (config->check.junit && file_replace(config->check.junit, junit) < 0)
        return FAIL(err, EXIT_USAGE, "--junit '%s': %s", config->check.junit, strerror(errno));
    return findings_count(&checkup->findings, STATUS_FAIL) > 0;
}

int checkup_run(const struct config *config)
{
    struct checkup checkup = {.config = config, .began = loop_now(), .answers = json_object()};
    struct error err;
    console_show_progress(isatty(STDERR_FILENO));
    int exit_code = gather(&checkup, &err);
    if (exit_code == 0) {
        judge(&checkup);
        exit_code = supervisor_check_stop(&err) < 0 ? -1 : report(&checkup, &err);
    }
    if (exit_code < 0)
        say_always("%s", err.text);
    cluster_close(&checkup.cluster);
    findings_free(&checkup.findings);
    json_decref(checkup.answers);
    gpu_set_free(&checkup.plan.gpus);
    nccl_settings_free(&checkup.settings);
    strv_free(&checkup.interfaces);
    strv_free(&checkup.env);
    allocation_free(&checkup.allocation);
    inventory_free(&checkup.inventory);
    free(checkup.python);
    return exit_code < 0 ? err.exit_code : exit_code;
}
