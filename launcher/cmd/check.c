/* `gpulaunch check`: reads the node through helpers, makes the findings, and reports them. The
 * readings that do not depend on each other run side by side. */
#include "base/host.h"
#include "health/checks/checks.h"
#include "health/embedded.h"
#include "launcher/check/multinode.h"
#include "launcher/check/report.h"
#include "launcher/cluster/host_node.h"
#include "launcher/cmd/commands.h"
#include "launcher/console/console.h"
#include "launcher/gpus/query.h"
#include "launcher/hosts/commands.h"
#include "launcher/job/nodes.h"
#include "launcher/process/supervisor.h"
#include "launcher/ranks/plan.h"
#include "rendezvous/net.h"

#define DNS_TIMEOUT 5

enum topic { LIBRARIES, TORCH, HOST, SOFTWARE, TOPICS };

static const char *const topic_names[TOPICS] = {"torch's libraries", "import torch", "the host",
                                                "NCCL and CUDA"};

struct check {
    const struct config *config;
    char *python;        /* whose NCCL is tested, or NULL */
    char *why_no_python; /* if one was looked for */
    struct result_file *junit;
    double began;
    struct question questions[TOPICS];
    struct findings findings;

    struct facts facts; /* which point into the rest */
    struct local_check local;
    struct inventory inventory;
    struct allocation allocation;
    struct gpu_set gpus;
    json_t *answers; /* by the name of each helper; it owns the strings of `facts` */
};

/* Waits for a helper's answer, which stays owned by check->answers. Its time goes to `timed`. */
static json_t *finish(struct check *check, enum topic topic, enum finding_id timed)
{
    struct error err;
    struct question *question = &check->questions[topic];
    const char *name = question->name;
    say_progress("checking %s", topic_names[topic]);
    json_t *answer = question_finish(question, check->config->check.timeout, &err);
    check->findings.items[timed].seconds = question->seconds;
    if (!answer)
        answer = json_pack("{so}", "problem", encode_text(err.text));
    json_object_set_new(check->answers, name, answer);
    return answer;
}

static void ask_python(struct check *check)
{
    query_libraries(&check->questions[LIBRARIES], check->python, check->config->env);
    AUTO_STRV struct strv no_gpus = strv_copy(check->config->env);
    env_set(&no_gpus, "CUDA_VISIBLE_DEVICES", "%s", "");
    question_open(&check->questions[TORCH],
                  &(struct helper_spec){.name = "torch",
                                        .python = check->python,
                                        .source = torch_facts_py,
                                        .env = no_gpus.items},
                  NULL);
}

static int choose_gpus(struct check *check, struct error *err)
{
    const struct config *config = check->config;
    struct inventory *inventory = &check->inventory;
    say_progress("reading the GPUs");
    query_gpus(inventory, &(struct gpu_query){config->env, config->check.timeout, INVENTORY_ALL,
                                              .in_order = true, .keeps_driver = true});
    check->findings.items[FIND_DRIVER_PRESENT].seconds = loop_now() - check->began;
    if (supervisor_check_stop(err) < 0)
        return -1;
    struct allocation *allocation = &check->allocation;
    /* With no driver, or a lost GPU among those named, the findings say what is wrong. */
    if (inventory->driver == DRIVER_READY &&
        allocation_make(allocation, config, NULL, inventory, err) < 0) {
        allocation_free(allocation);
        if (err->exit_code == EXIT_USAGE)
            return -1;
    }
    if (check->facts.whole_node) { /* every card, whichever of them CUDA shows */
        FOR_EACH (gpu, *inventory)
            if (!gpu->is_slice && !*gpu->fault)
                gpu_set_add(&check->gpus, gpu);
    } else {
        check->gpus = allocation->visible;
    }
    allocation->ranks = 1;
    AUTO_STRV struct strv variables = plan_job_variables(config, allocation, "check");
    local_check_set_env(&check->local, config->env, &variables);
    return 0;
}

static void ask_host(struct check *check)
{
    json_t *buses = json_array();
    FOR_EACH (gpu, check->gpus)
        json_array_append_new(buses, encode_text((*gpu)->bus_id));
    question_open(&check->questions[HOST],
                  &(struct helper_spec){.name = "host", .env = check->local.env.items},
                  json_pack("{so}", "buses", buses));
}

static void ask_software(struct check *check)
{
    struct local_check *local = &check->local;
    json_t *names = json_array();
    FOR_EACH (setting, local->settings)
        if (!nccl_name_is_known(setting->name))
            json_array_append_new(names, encode_text(setting->name));
    question_open(&check->questions[SOFTWARE],
                  &(struct helper_spec){.name = "software", .env = local->env.items},
                  json_pack("{so so so}", "nccl", encode_text(local->plan.nccl), "cudart",
                            encode_text(local->plan.cudart), "names", names));
}

static int read_facts(struct check *check, struct error *err)
{
    const struct config *config = check->config;
    struct local_check *local = &check->local;
    struct facts *facts = &check->facts;
    *facts = (struct facts){
        .env = config->env,
        .inventory = &check->inventory,
        .gpus = &check->gpus,
        .whole_node = local->is_whole,
        .is_alone = local->is_alone,
        .forced = config->check.forced,
        .expected_gpus = config->check.expected_gpus,
        .libraries = &local->libraries,
        .settings = &local->settings,
        .interfaces = interface_list(),
        .why_no_address = "the name server does not answer",
    };
    if (check->python)
        ask_python(check);
    if (choose_gpus(check, err) < 0)
        return -1;
    result_file_begin(check->junit); /* the command line is now known to be good */
    facts->predicted_interface = interface_nccl_choice(
        nccl_settings_get(&local->settings, "NCCL_SOCKET_IFNAME"), &facts->interfaces);
    ask_host(check);
    struct resolver *resolver = resolver_start(host_name());
    facts->ports = local->ports = rdma_ports_await();
    if (check->python)
        local_check_set_libraries(local,
                                  json_incref(finish(check, LIBRARIES, FIND_SOFTWARE_TORCH)));
    ask_software(check);
    finish(check, SOFTWARE, FIND_SOFTWARE_NCCL);
    finish(check, HOST, FIND_HOST_SHM);
    if (blocking_await(&resolver->call, fmin(config->check.timeout, DNS_TIMEOUT))) {
        facts->address = address_text(resolver->result.addresses);
        facts->why_no_address = resolver->result.problem;
    }
    resolver_drop(&resolver);
    if (*local->libraries.torch)
        finish(check, TORCH, FIND_SOFTWARE_IMPORT);
    fields_read(facts, facts_fields, check->answers);
    return supervisor_check_stop(err);
}

/* If one of these fails, no all-reduce is possible. */
#define NEEDED_FINDINGS "driver.* software.cudart software.nccl* settings.interface"

/* Returns the reason if none was run. */
static char *run_allreduce(struct check *check)
{
    const struct check_config *config = check->local.options;
    struct findings *findings = &check->findings;
    struct local_check *local = &check->local;
    struct probe_plan *plan = &local->plan;
    for (int id = 0; id < FINDING_COUNT; id++)
        if (findings->items[id].status == STATUS_FAIL &&
            is_one_of(finding_ids[id], NEEDED_FINDINGS))
            return xformat("see %s", finding_ids[id]);
    FOR_EACH (gpu, check->gpus)
        if ((*gpu)->pci_ordinal >= 0 && !findings_fail_gpu(findings, *gpu)) /* CUDA shows it */
            local_check_add_gpu(local, *gpu);
    if (!plan->gpus.count)
        return xstrdup("no GPU is both healthy and idle");
    if (findings->items[FIND_SOFTWARE_IMPORT].status != STATUS_PASS)
        local->python = plan->python = NULL;
    plan->depth = PROBE_TABLE;
    double began = loop_now();
    AUTO_PROBE_RESULT struct probe_result result = allreduce_run_again(plan);
    local_check_ask_torch(local, &result);
    if (result.status == PROBE_NO_LIBRARY || result.status == PROBE_INTERRUPTED)
        return xstrdup(text_or(result.failure, "interrupted"));
    struct diagnosis diagnosis = allreduce_diagnosis(plan, &check->facts.interfaces, check->began);
    check_allreduce(findings, &diagnosis, &result, config->min_busbw);
    local->summary = json_incref(findings->allreduce);
    findings->items[FIND_ALLREDUCE_SUMS].seconds = loop_now() - began;
    if (config->deep && result.status == PROBE_PASSED) {
        began = loop_now();
        check_deep(findings, &diagnosis, local->ports);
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

static void make_findings(struct check *check)
{
    const struct check_config *config = &check->config->check;
    struct findings *findings = &check->findings;
    const struct facts *facts = &check->facts;
    check_driver(findings, facts);
    check_gpus(findings, facts);
    check_software(findings, facts);
    check_host(findings, facts);
    check_settings(findings, facts);
    AUTO_FREE char *skipped = run_allreduce(check);
    if (skipped)
        findings_skip(findings, "allreduce.", skipped);
    findings_skip(findings, "software.nccl-diagnostics", "needs an all-reduce");
    if (config->deep)
        findings_skip(findings, "deep.", "needs two GPUs that pass the all-reduce without PyTorch");
    findings_skip(findings, "gpu.pcie", "could not be read under load");
    findings_skip(findings, "driver. gpu.", "these GPUs do not report it");
    check->local.plan.depth = PROBE_PLAIN;
    multinode_check_full(&check->local, findings);
    apply_strictness(findings, config);
    findings->seconds = loop_now() - check->began;
}

static int supervise(void *context, struct error *err)
{
    struct check *check = context;
    if (check->config->hosts.count)
        return check_on_hosts(check->config, check->python, check->junit, err);
    check->began = loop_now();
    check->answers = json_object();
    local_check_open(&check->local, check->config, &check->inventory, check->python);
    if (check->why_no_python)
        local_check_set_libraries(&check->local,
                                  json_pack("{so}", "problem", encode_text(check->why_no_python)));
    int result = read_facts(check, err);
    for (enum topic topic = 0; topic < TOPICS; topic++)
        question_close(&check->questions[topic]);
    if (result == 0) {
        struct rdzv_settings rdzv = check->config->meeting.rdzv;
        host_node_meet(check->config, &rdzv, 0);
        cluster_open(&rdzv, NULL, nodes_reduce);
        cluster_connect(&rdzv);
        make_findings(check);
        result = supervisor_check_stop(err);
        if (result == 0)
            result = check_report(check->config, &check->findings, check->junit, err);
        cluster_disconnect();
    }
    query_release_driver();
    return result; /* the supervisor exits now, so `check` is not freed */
}

static int find_files(struct check *check, struct error *err)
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
    bool is_here = !config->hosts.count; /* or else the files need not be on this machine */
    if (is_here && program_check_libraries(&config->check, err) < 0)
        return -1;
    if (program_find_python_to_check(config, &check->python, &check->why_no_python, err) < 0 &&
        is_here)
        return FAIL(err, EXIT_USAGE, "%s", err->text);
    return 0;
}

int command_check(const struct config *config, struct error *err)
{
    struct check check = {.config = config};
    int result = find_files(&check, err) < 0 ? -1 : command_supervise(config, supervise, &check);
    free(check.python);
    free(check.why_no_python);
    return result;
}
