#include "launcher/check/full_facts.h"

#include "health/embedded.h"
#include "launcher/gpus/query.h"
#include "launcher/process/file_task.h"
#include "launcher/process/supervisor.h"
#include "launcher/ranks/environment.h"
#include "rendezvous/interface.h"

#define DNS_TIMEOUT 5

enum topic { LIBRARIES, TORCH, NAME, HOST, SOFTWARE, TOPICS };

struct reading {
    struct full_check_facts *node;
    const struct config *config;
    struct findings *findings;
    struct question questions[TOPICS];
};

/* clang-format off */
static const struct field torch_fields[] = {
    FIELD(torch_facts, problem), FIELD(torch_facts, error), FIELD(torch_facts, architectures),
    FIELD(torch_facts, nccl), {0}};
static const struct field software_fields[] = {
    FIELD(software_facts, problem), FIELD(software_facts, names_in_library),
    FIELD(software_facts, cudart), FIELD(software_facts, cudart_problem),
    FIELD(software_facts, cudart_guessed), FIELD(software_facts, cudart_version),
    FIELD(software_facts, nccl), FIELD(software_facts, nccl_problem),
    FIELD(software_facts, nccl_guessed), FIELD(software_facts, nccl_version),
    FIELD(software_facts, interface), FIELD(software_facts, bootstrap_problem),
    FIELD(software_facts, driver_cuda_version), {0}};
static const struct field host_fields[] = {
    FIELD(host_facts, problem), FIELD(host_facts, kernel_module), FIELD(host_facts, shm_free),
    FIELD(host_facts, memlock), FIELD(host_facts, files), FIELD(host_facts, stack),
    FIELD(host_facts, devices), {0}};
static const struct field port_fields[] = {
    FIELD(ib_port, name), FIELD(ib_port, state), FIELD(ib_port, physical), FIELD(ib_port, layer), {0}};
static const struct field name_fields[] = {FIELD(name_facts, problem), FIELD(name_facts, address), {0}};
/* clang-format on */

static void decode_host(struct host_facts *host, const json_t *answer, const struct gpu_set *gpus)
{
    fields_read(host, host_fields, answer);
    host->denied_devices = decode_texts(json_object_get(answer, "denied_devices"));
    const json_t *ports = json_object_get(answer, "ports");
    for (size_t i = 0; i < json_array_size(ports); i++)
        fields_read(APPEND(host->ports, host->port_count), port_fields, json_array_get(ports, i));
    for (size_t i = 0; i < gpus->count; i++) {
        const json_t *bus =
            json_object_get(json_object_get(answer, "buses"), gpus->gpus[i]->bus_id);
        *APPEND(host->buses, host->bus_count) =
            (struct pci_bus){bus != NULL, field_bool(bus, "acs_read"), field_text(bus, "iommu"),
                             decode_texts(json_object_get(bus, "acs_bridges"))};
    }
}

/* Waits for a helper's answer, which stays owned by node->answers. */
static json_t *finish(struct reading *reading, enum topic topic, enum finding_id timed)
{
    struct error err;
    struct question *question = &reading->questions[topic];
    double timeout = reading->config->check.timeout;
    say_progress("reading: %s", question->name);
    json_t *answer =
        question_finish(question, topic == NAME ? fmin(timeout, DNS_TIMEOUT) : timeout, &err);
    reading->findings->items[timed].seconds = question->seconds;
    if (!answer)
        answer = json_pack("{so}", "problem", encode_text(err.text));
    json_array_append_new(reading->node->answers, answer);
    return answer;
}

static void ask_python(struct reading *reading)
{
    const struct config *config = reading->config;
    struct full_check_facts *node = reading->node;
    if (!node->local.python)
        return;
    query_libraries(&reading->questions[LIBRARIES], node->local.python, config->env);
    AUTO_STRV struct strv no_gpus = strv_copy(config->env);
    env_set(&no_gpus, "CUDA_VISIBLE_DEVICES", "%s", "");
    question_open(&reading->questions[TORCH],
                  &(struct helper_spec){.name = "torch",
                                        .python = node->local.python,
                                        .source = torch_facts_py,
                                        .env = no_gpus.items},
                  NULL);
}

static int choose_gpus(struct reading *reading, struct error *err)
{
    const struct config *config = reading->config;
    struct full_check_facts *node = reading->node;
    say_progress("reading: the GPUs");
    reading->findings->items[FIND_DRIVER_PRESENT].seconds =
        query_gpus(&node->inventory, &(struct gpu_query){.env = config->env,
                                                         .timeout = config->check.timeout,
                                                         .depth = INVENTORY_ALL,
                                                         .in_order = true});
    if (supervisor_check_stop(err) < 0)
        return -1;
    /* With no driver, or a lost GPU among those named, the findings say what is wrong. */
    if (node->inventory.driver == DRIVER_READY &&
        allocation_make(&node->allocation, config, &node->inventory, err) < 0) {
        allocation_free(&node->allocation);
        if (err->exit_code == EXIT_USAGE)
            return -1;
    }
    /* The whole node is every card, in nvidia-smi's order, whichever of them CUDA shows. */
    for (size_t i = 0; node->facts.whole_node && i < node->inventory.count; i++)
        if (!node->inventory.gpus[i].is_slice && !*node->inventory.gpus[i].fault)
            gpu_set_add(&node->gpus, &node->inventory.gpus[i]);
    for (size_t i = 0; !node->facts.whole_node && i < node->allocation.visible.count; i++)
        gpu_set_add(&node->gpus, node->allocation.visible.gpus[i]);
    node->allocation.ranks = 1;
    AUTO_STRV struct strv variables = plan_job_variables(config, &node->allocation, "check");
    local_check_change_env(&node->local, &variables);
    return 0;
}

static void read_settings(struct full_check_facts *node)
{
    node->interfaces = interface_list();
    node->settings = nccl_settings_read(node->local.env.items, file_task_read);
    const struct nccl_setting *pattern = nccl_settings_find(&node->settings, "NCCL_SOCKET_IFNAME");
    node->facts.predicted_interface =
        interface_nccl_choice(pattern ? pattern->value : "", &node->interfaces);
}

static void ask_host(struct reading *reading)
{
    const struct full_check_facts *node = reading->node;
    json_t *gpus = json_array();
    for (size_t i = 0; i < node->gpus.count; i++)
        json_array_append_new(gpus, json_pack("{ss sI}", "bus_id", node->gpus.gpus[i]->bus_id,
                                              "minor", (json_int_t)node->gpus.gpus[i]->minor));
    question_open(&reading->questions[HOST],
                  &(struct helper_spec){.name = "host", .env = node->local.env.items},
                  json_pack("{so}", "gpus", gpus));
}

static void ask_software(struct reading *reading)
{
    struct full_check_facts *node = reading->node;
    json_t *names = json_array();
    for (size_t i = 0; i < node->settings.count; i++)
        if (!nccl_name_is_known(node->settings.items[i].name))
            json_array_append_new(names, encode_text(node->settings.items[i].name));
    local_check_choose_libraries(&node->local);
    question_open(&reading->questions[SOFTWARE],
                  &(struct helper_spec){.name = "software", .env = node->local.env.items},
                  json_pack("{so so so}", "nccl", encode_text(node->local.plan.nccl), "cudart",
                            encode_text(node->local.plan.cudart), "names", names));
}

static int read_all(struct reading *reading, struct result_file *junit, struct error *err)
{
    struct full_check_facts *node = reading->node;
    struct facts *facts = &node->facts;
    ask_python(reading);
    question_open(&reading->questions[NAME],
                  &(struct helper_spec){.name = "name", .env = reading->config->env}, NULL);
    if (choose_gpus(reading, err) < 0)
        return -1;
    result_file_begin(junit);
    read_settings(node);
    ask_host(reading);
    if (node->local.python)
        node->local.libraries =
            libraries_from_json(json_incref(finish(reading, LIBRARIES, FIND_SOFTWARE_TORCH)));
    ask_software(reading);
    fields_read(&facts->software, software_fields, finish(reading, SOFTWARE, FIND_SOFTWARE_NCCL));
    decode_host(&facts->host, finish(reading, HOST, FIND_HOST_SHM), &node->gpus);
    fields_read(&facts->name, name_fields, finish(reading, NAME, FIND_HOST_NAME));
    if (*node->local.libraries.torch)
        fields_read(&facts->torch, torch_fields, finish(reading, TORCH, FIND_SOFTWARE_IMPORT));
    return supervisor_check_stop(err);
}

int full_check_facts_read(struct full_check_facts *node, struct findings *findings,
                          struct result_file *junit, struct error *err)
{
    const struct config *config = node->local.config;
    node->answers = json_array();
    node->facts = (struct facts){
        .env = config->env,
        .inventory = &node->inventory,
        .gpus = &node->gpus,
        .whole_node = !config->gpus && !env_get(config->env, "CUDA_VISIBLE_DEVICES"),
        .forced = config->check.forced,
        .expected_gpus = config->check.expected_gpus,
        .libraries = &node->local.libraries,
        .settings = &node->settings,
        .interfaces = &node->interfaces,
    };
    struct reading reading = {.node = node, .config = config, .findings = findings};
    int result = read_all(&reading, junit, err);
    for (enum topic topic = 0; topic < TOPICS; topic++)
        question_close(&reading.questions[topic]);
    return result;
}

void full_check_facts_free(struct full_check_facts *node)
{
    struct host_facts *host = &node->facts.host;
    for (size_t i = 0; i < host->bus_count; i++)
        strv_free(&host->buses[i].acs_bridges);
    free(host->buses);
    free(host->ports);
    strv_free(&host->denied_devices);
    json_decref(node->answers);
    nccl_settings_free(&node->settings);
    strv_free(&node->interfaces);
    local_check_free(&node->local);
    gpu_set_free(&node->gpus);
    allocation_free(&node->allocation);
    inventory_free(&node->inventory);
}
