/* Exchanges the nodes' facts, and finds the versions and NCCL settings in which they differ. */
#include "base/host.h"
#include "launcher/check/multinode_steps.h"
#include "launcher/process/file_task.h"

#define MOST_SHOWN 8

static bool may_differ_by_node(const char *name)
{
    return starts_with(name, "NCCL_DEBUG") || strcmp(name, "NCCL_HOSTID") == 0 ||
           strcmp(name, "NCCL_SOCKET_IFNAME") == 0;
}

#define FACT(member) FIELD(node_facts, member)
static const struct field fields[] = {FACT(host),          FACT(versions),    FACT(gpus),
                                      FACT(torch),         FACT(needs_torch), FACT(must_pass),
                                      FACT(must_be_right), FACT(strict),      FACT(needs_sums),
                                      FACT(thorough),      FACT(min_busbw),   FACT(faults),
                                      FACT(gpu_counts),    FACT(differences), FACT(lacking),
                                      FACT(host_numbers),  FACT(hosts),       {0}};

int multinode_compare(struct multinode_check *check)
{
    const struct local_check *local = check->local;
    json_auto_t *versions =
        json_pack("{so sO*}", "the driver", encode_text(local->inventory->driver_version), "NCCL",
                  json_object_get(local->summary, "nccl_version"));
    AUTO_NCCL_SETTINGS struct nccl_settings settings =
        nccl_settings_read(local->env.items, file_task_read);
    for (size_t i = 0; i < settings.count; i++)
        if (starts_with(settings.items[i].name, "NCCL_") &&
            !may_differ_by_node(settings.items[i].name))
            json_object_set_new(versions, settings.items[i].name,
                                encode_text(settings.items[i].value));
    struct node_facts own = check->facts;
    own.host = host_name();
    own.versions = versions;
    /* It may have waited long for the others. */
    own.gpus =
        local->summary && !allreduce_gpus_taken(&local->plan) ? (int)local->plan.gpus.count : 0;
    own.torch = local_check_torch(local) != NULL;
    own.needs_torch = own.gpus && local->plan.python;
    own.min_busbw = local->config->check.min_busbw;
    check->answer = cluster_agree(check->cluster, "facts", fields_write(&own, fields), check->err);
    fields_read(&check->facts, fields, check->answer);
    return check->answer ? 0 : -1;
}

static char *node_name(const json_t *posts, size_t node)
{
    return xformat("node %zu (%.64s)", node, field_text(json_array_get(posts, node), "host"));
}

static const char *value_on(const json_t *posts, size_t node, const char *name)
{
    const char *value = field_text(json_object_get(json_array_get(posts, node), "versions"), name);
    return *value ? value : (starts_with(name, "NCCL_") ? "unset" : "");
}

/* Adds "the driver: 550.1 on nodes 0-2, 580.0 on node 3 (gpu07)", if there are several values. */
static void compare(struct text *text, const json_t *posts, const char *name)
{
    size_t nodes = json_array_size(posts);
    AUTO_FREE int *numbers = xcalloc(nodes, sizeof *numbers);
    AUTO_STRV struct strv values = {0};
    AUTO_TEXT struct text line = {0};
    for (size_t node = 0; node < nodes && values.count < MOST_SHOWN; node++) {
        const char *value = value_on(posts, node, name);
        if (!*value || strv_has(&values, value))
            continue;
        strv_add(&values, value);
        size_t count = 0;
        for (size_t other = node; other < nodes; other++)
            if (strcmp(value, value_on(posts, other, name)) == 0)
                numbers[count++] = (int)other;
        AUTO_FREE char *alone = node_name(posts, node);
        text_item(&line, ", ", "%.100s on %s", value, count == 1 ? alone : "nodes ");
        if (count > 1)
            text_add_numbers(&line, numbers, count);
    }
    if (values.count > 1 && text->length < 4000)
        text_item(text, "\n", "%.100s differs: %s", name, line.data);
}

static char *differences(const json_t *posts)
{
    json_auto_t *names = json_object();
    for (size_t node = 0; node < json_array_size(posts); node++)
        json_object_update(names, json_object_get(json_array_get(posts, node), "versions"));
    struct text text = {0};
    const char *name;
    const json_t *value;
    json_object_foreach (names, name, value)
        compare(&text, posts, name);
    return text_take(&text);
}

/* Two launchers on one host pass together without its network, so the search for a fault takes them
 * as one. If there is only one host, it goes by launcher. Gives the count. */
static int number_hosts(const json_t *posts, json_t *numbers)
{
    json_auto_t *by_name = json_object();
    for (size_t node = 0; node < json_array_size(posts); node++) {
        const char *name = field_text(json_array_get(posts, node), "host");
        if (!json_object_get(by_name, name))
            json_object_set_new(by_name, name, json_integer((json_int_t)json_object_size(by_name)));
        json_array_append(numbers, json_object_get(by_name, name));
    }
    if (json_object_size(by_name) > 1)
        return (int)json_object_size(by_name);
    for (size_t node = 0; node < json_array_size(posts); node++)
        json_array_set_new(numbers, node, json_integer((json_int_t)node));
    return (int)json_array_size(posts);
}

int multinode_host_of(const struct multinode_check *check, int node)
{
    return (int)json_integer_value(json_array_get(check->facts.host_numbers, (size_t)node));
}

json_t *multinode_reduce_facts(const json_t *posts)
{
    json_auto_t *numbers = json_array();
    json_auto_t *counts = json_array();
    struct node_facts all = {.torch = true, .gpu_counts = counts, .host_numbers = numbers};
    all.hosts = number_hosts(posts, numbers);
    AUTO_TEXT struct text faults = {0};
    AUTO_TEXT struct text lacking = {0};
    for (size_t node = 0; node < json_array_size(posts); node++) {
        struct node_facts own;
        fields_read(&own, fields, json_array_get(posts, node));
        AUTO_FREE char *name = node_name(posts, node);
        json_array_append_new(counts, json_integer(own.gpus));
        all.torch &= own.torch;
        all.needs_torch |= own.needs_torch;
        all.must_pass |= own.must_pass;
        all.must_be_right |= own.must_be_right;
        all.strict |= own.strict;
        all.needs_sums |= own.needs_sums;
        all.thorough |= own.thorough;
        all.min_busbw = fmax(all.min_busbw, own.min_busbw);
        if (own.gpus <= 0 && lacking.length < 200)
            text_item(&lacking, ", ", "%s", name);
        if (*own.faults && faults.length < 4000)
            text_item(&faults, "\n", "%s: %.300s", name, own.faults);
    }
    AUTO_FREE char *different = differences(posts);
    all.differences = different;
    all.faults = faults.data;
    all.lacking = lacking.data;
    return fields_write(&all, fields);
}
