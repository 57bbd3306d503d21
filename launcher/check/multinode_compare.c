#include "launcher/check/multinode.h"

#include "base/clock.h"
#include "base/host.h"
#include "health/gpus/nccl_settings.h"
#include "launcher/check/allreduce.h"
#include "launcher/process/file_task.h"

#include <stdlib.h>
#include <string.h>

#define MOST_SHOWN 8

static bool is_each_nodes_own(const char *name)
{
    return starts_with(name, "NCCL_DEBUG") || strcmp(name, "NCCL_HOSTID") == 0 ||
           strcmp(name, "NCCL_SOCKET_IFNAME") == 0;
}

json_t *cluster_facts(const struct cluster *cluster, const struct site *site)
{
    json_t *has = json_pack("{so}", "the driver", encode_text(site->driver));
    if (site->allreduce)
        json_object_set(has, "NCCL", json_object_get(site->allreduce, "nccl_version"));
    AUTO_NCCL_SETTINGS struct nccl_settings settings =
        nccl_settings_read(site->env, file_task_read);
    for (size_t i = 0; i < settings.count; i++)
        if (starts_with(settings.items[i].name, "NCCL_") &&
            !is_each_nodes_own(settings.items[i].name))
            json_object_set_new(has, settings.items[i].name, encode_text(settings.items[i].value));
    /* It may have waited long for the others. */
    size_t gpus = site->plan.gpus.count;
    gpus = gpus && allreduce_gpus_taken(&site->plan) ? 0 : gpus;
    return json_pack("{so so si sb sb sb sb sb sb sf so}", "host", encode_text(host_name()), "has",
                     has, "gpus", (int)gpus, "torch", site->python != NULL, "needs_torch",
                     gpus && site->plan.python, "insists", site->must_pass, "strict", site->strict,
                     "needs_sums", site->needs_sums, "thorough", site->thorough, "floor",
                     cluster->config->check.min_busbw, "faults", encode_text(site->faults));
}

static char *node_name(const json_t *posts, size_t node)
{
    return xformat("node %zu (%.64s)", node, field_text(json_array_get(posts, node), "host"));
}

static const char *value_on(const json_t *posts, size_t node, const char *name)
{
    const char *value = field_text(json_object_get(json_array_get(posts, node), "has"), name);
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

static json_t *differences(const json_t *posts)
{
    json_auto_t *names = json_object();
    for (size_t node = 0; node < json_array_size(posts); node++)
        json_object_update(names, json_object_get(json_array_get(posts, node), "has"));
    AUTO_TEXT struct text text = {0};
    const char *name;
    const json_t *value;
    json_object_foreach (names, name, value)
        compare(&text, posts, name);
    return encode_text(text_get(&text));
}

json_t *cluster_judge_facts(const json_t *posts)
{
    static const char *const if_any[] = {"needs_torch", "insists", "strict", "needs_sums",
                                         "thorough"};
    json_t *answer =
        json_pack("{so s[] sb}", "differences", differences(posts), "gpus", "torch", 1);
    AUTO_TEXT struct text faults = {0};
    AUTO_TEXT struct text lacking = {0};
    double floor = 0;
    for (size_t node = 0; node < json_array_size(posts); node++) {
        const json_t *post = json_array_get(posts, node);
        AUTO_FREE char *name = node_name(posts, node);
        json_array_append_new(json_object_get(answer, "gpus"),
                              json_integer(field_int(post, "gpus")));
        for (size_t i = 0; i < COUNT_OF(if_any); i++)
            if (field_bool(post, if_any[i]))
                json_object_set_new(answer, if_any[i], json_true());
        if (!field_bool(post, "torch"))
            json_object_del(answer, "torch");
        if (field_int(post, "gpus") > 0)
            json_object_set_new(answer, "any_gpus", json_true());
        else if (lacking.length < 200)
            text_item(&lacking, ", ", "%s", name);
        if (*field_text(post, "faults") && faults.length < 4000)
            text_item(&faults, "\n", "%s: %.300s", name, field_text(post, "faults"));
        floor = fmax(floor, field_number(post, "floor"));
    }
    json_object_set_new(answer, "floor", json_real(floor));
    json_object_set_new(answer, "faults", encode_text(text_get(&faults)));
    json_object_set_new(answer, "lacking", encode_text(text_get(&lacking)));
    return answer;
}
