#include "launcher/check/multinode.h"

#include "base/blocking.h"
#include "base/host.h"
#include "health/checks/node_table.h"
#include "health/checks/transport.h"
#include "health/probe/diagnosis.h"
#include "launcher/check/bad_nodes.h"
#include "launcher/check/preflight.h"
#include "launcher/console/console.h"
#include "launcher/process/supervisor.h"

#define SLOW_FACTOR 3  /* two nodes can be twice as fast as many, with no fault */
#define FASTER_BY 1.5  /* a set of nodes that is this much faster than all has no slow node */
#define VALUES_SHOWN 8 /* of one setting that differs */
#define LONGEST_LIST 4000
#define LONGEST_NAMES 200
#define THOROUGH_BYTES (1LL << 30) /* across nodes, 256 MiB reaches only 60 % of the peak */

/* One node's; and in the answer, those of all nodes together. */
struct node_facts {
    const char *host;
    json_t *versions; /* and NCCL settings, by name */
    int gpus;         /* that have passed the node's own all-reduce, or are due for it */
    bool is_due;
    bool has_changed; /* since the first all-reduce across the nodes, so that another may pass */
    bool torch, needs_torch;
    bool must_pass;     /* a failed all-reduce prevents the launch */
    bool must_be_right; /* wrong sums do */
    bool strict;        /* a warning does */
    bool needs_sums;    /* an all-reduce that could not be run does */
    bool thorough;      /* `gpulaunch check`: it lists faults, and always looks for a slow node */
    double min_busbw;
    const char *faults; /* the ids of failed findings */
    /* Only in the answer. */
    json_t *gpu_counts;
    json_t *host_numbers; /* for each node, from 0; srun's tasks on one host are several nodes */
    int hosts;
    const char *differences;
    const char *lacking; /* the nodes without such GPUs */
};

#define FACT(member) FIELD(node_facts, member)
static const struct field fields[] = {
    FACT(host),         FACT(versions),      FACT(gpus),       FACT(torch),       FACT(needs_torch),
    FACT(must_pass),    FACT(must_be_right), FACT(strict),     FACT(needs_sums),  FACT(thorough),
    FACT(min_busbw),    FACT(faults),        FACT(gpu_counts), FACT(differences), FACT(lacking),
    FACT(host_numbers), FACT(hosts),         FACT(is_due),     FACT(has_changed), {0}};

struct check {
    struct probe_span span; /* first, so that the probe's callbacks find the check */
    struct cluster *cluster;
    const struct local_check *local;
    struct findings *findings;
    struct strv *interfaces; /* the variables that we chose */
    struct error *err;
    struct multinode *launch; /* NULL for `gpulaunch check` */
    struct node_facts own;    /* the caller fills in this node's requirements */
    struct node_facts facts;
    json_t *answer;            /* owns the facts */
    int exchanges;             /* of the facts */
    struct label nccl_version; /* as this node's part of an all-reduce has found it */
    int nodes, node;           /* how many there are, and which this is */

    bool through_torch;
    bool wrong_sums;
    double least_busbw; /* while a slow node is looked for */
    int at_fault;       /* a host's number, or -1 */

    /* The present all-reduce. */
    int probe; /* its number */
    int probe_nodes;
    int offers; /* how often they have been exchanged */
};

/* Comparing the nodes. */

/* The node may have waited for long since it read its GPUs. */
static void count_gpus(struct check *check)
{
    const struct local_check *local = check->local;
    bool has_gpus = (local->summary || local->is_due) && !allreduce_gpus_taken(&local->plan);
    check->own.gpus = has_gpus ? (int)local->plan.gpus.count : 0;
}

static int exchange_facts(struct check *check)
{
    const struct local_check *local = check->local;
    const struct nccl_settings *settings = &local->settings;
    json_auto_t *versions = json_pack(
        "{so so}", "the driver", encode_text(local->inventory->driver_version), "NCCL",
        encode_text(text_or(field_text(local->summary, "nccl_version"), check->nccl_version.text)));
    FOR_EACH (setting, *settings) {
        const char *name = setting->name;
        bool may_differ = is_one_of(name, "NCCL_DEBUG* NCCL_HOSTID NCCL_SOCKET_IFNAME");
        if (starts_with(name, "NCCL_") && !may_differ)
            json_object_set_new(versions, name, encode_text(setting->value));
    }
    struct node_facts own = check->own;
    own.host = host_name();
    own.versions = versions;
    own.is_due = local->is_due;
    own.torch = local_check_torch(local);
    own.needs_torch = own.gpus && local->plan.python;
    own.min_busbw = local->config->check.min_busbw;
    json_decref(check->answer);
    check->answer = cluster_agree(check->cluster, cluster_key("facts", check->exchanges++).text,
                                  fields_write(&own, fields), check->err);
    fields_read(&check->facts, fields, check->answer);
    return check->answer ? 0 : -1;
}

static const char *value_on(const json_t *posts, size_t node, const char *name)
{
    const char *value = field_text(json_object_get(json_array_get(posts, node), "versions"), name);
    return !*value && starts_with(name, "NCCL_") ? "unset" : value;
}

/* Adds "the driver: 550.1 on nodes 0-2, 580.0 on node 3 (gpu07)", if there are several values. */
static void compare(struct text *text, const json_t *posts, const char *name)
{
    size_t nodes = json_array_size(posts);
    AUTO_STRV struct strv values = {0};
    AUTO_TEXT struct text line = {0};
    for (size_t node = 0; node < nodes && values.count < VALUES_SHOWN; node++) {
        const char *value = value_on(posts, node, name);
        if (!*value || strv_has(&values, value))
            continue;
        strv_add(&values, value);
        AUTO_NUMBERS struct numbers same = {0};
        for (size_t other = node; other < nodes; other++)
            if (same_text(value, value_on(posts, other, name)))
                numbers_add(&same, (int)other);
        text_item(&line, ", ", "%.100s on ", value);
        text_add_list(&line, "node", &same);
        if (same.count == 1)
            text_printf(&line, " (%.64s)", field_text(json_array_get(posts, node), "host"));
    }
    if (values.count > 1 && text->length < LONGEST_LIST)
        text_item(text, "\n", "%.100s differs: %s", name, line.data);
}

/* Two launchers on one host pass together without its network, so the search for a fault takes them
 * as one. If there is only one host, it goes by launcher. Returns the count. */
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

json_t *multinode_reduce_facts(const json_t *posts)
{
    json_auto_t *numbers = json_array();
    json_auto_t *counts = json_array();
    json_auto_t *versions = json_object();
    struct node_facts all = {.torch = true, .hosts = number_hosts(posts, numbers)};
    AUTO_TEXT struct text faults = {0};
    AUTO_TEXT struct text lacking = {0};
    for (size_t node = 0; node < json_array_size(posts); node++) {
        struct node_facts own = {0};
        fields_read(&own, fields, json_array_get(posts, node));
        AUTO_FREE char *name = xformat("node %zu (%.64s)", node, own.host);
        json_array_append_new(counts, json_integer(own.gpus));
        json_object_update(versions, own.versions);
        all.is_due |= own.is_due;
        all.has_changed |= own.has_changed;
        all.torch &= own.torch;
        all.needs_torch |= own.needs_torch;
        all.must_pass |= own.must_pass;
        all.must_be_right |= own.must_be_right;
        all.strict |= own.strict;
        all.needs_sums |= own.needs_sums;
        all.thorough |= own.thorough;
        all.min_busbw = fmax(all.min_busbw, own.min_busbw);
        if (own.gpus <= 0 && lacking.length < LONGEST_NAMES)
            text_item(&lacking, ", ", "%s", name);
        if (*own.faults && faults.length < LONGEST_LIST)
            text_item(&faults, "\n", "%s: %.300s", name, own.faults);
    }
    AUTO_TEXT struct text differences = {0};
    const char *name;
    const json_t *value;
    json_object_foreach (versions, name, value)
        compare(&differences, posts, name);
    /* These two grow with the job, and every node gets them. Only an all-reduce needs them. */
    if (!lacking.length) {
        all.gpu_counts = counts;
        all.host_numbers = numbers;
    }
    all.differences = differences.data;
    all.faults = faults.data;
    all.lacking = lacking.data;
    return fields_write(&all, fields);
}

/* One all-reduce on the GPUs of some hosts. The probe's offers go through the rendezvous. */

static int number_at(const json_t *numbers, int node)
{
    return (int)json_integer_value(json_array_get(numbers, (size_t)node));
}

static struct label offers_key(const struct check *check)
{
    return make_label("offers/%d/%d", check->probe, check->offers);
}

static struct label result_key(const struct check *check)
{
    return cluster_key("probe", check->probe);
}

static void post_offers(struct probe_span *span, json_t *offers)
{
    const struct check *check = (struct check *)span;
    cluster_post(check->cluster, offers_key(check).text, json_pack("{so}", "offers", offers),
                 check->probe_nodes);
}

static json_t *take_offers(struct probe_span *span)
{
    struct check *check = (struct check *)span;
    json_auto_t *answer = cluster_take(check->cluster, offers_key(check).text);
    if (answer)
        check->offers++;
    return json_incref(json_object_get(answer, "offers"));
}

static bool is_cancelled(struct probe_span *span)
{
    const struct check *check = (struct check *)span;
    return cluster_is_stopping(check->cluster) ||
           cluster_has_answer(check->cluster, result_key(check).text);
}

json_t *multinode_reduce_offers(const json_t *posts)
{
    json_auto_t *offers = json_array();
    for (size_t node = 0; node < json_array_size(posts); node++)
        json_array_extend(offers, json_object_get(json_array_get(posts, node), "offers"));
    return json_pack("{so}", "offers", probe_digest(offers));
}

json_t *multinode_reduce_probe(const json_t *posts)
{
    double ranks = 0;
    double seconds = 0;
    json_int_t bytes = 0;
    for (size_t node = 0; node < json_array_size(posts); node++) {
        json_t *post = json_array_get(posts, node);
        if (json_object_get(post, "failure"))
            return json_incref(post);
        ranks += field_number(post, "ranks");
        seconds += field_number(post, "seconds") * field_number(post, "ranks");
        bytes = MAX(bytes, field_int(post, "bytes"));
    }
    json_t *answer = transport_reduce(posts);
    fields_add(answer, json_pack("{sI sf sf}", "bytes", bytes, "ranks", ranks, "seconds",
                                 seconds / fmax(1, ranks)));
    return answer;
}

static void post_pass(struct check *check, const struct probe_result *result)
{
    AUTO_FREE struct rdma_ports *ports = transport_is_tcp(result) ? rdma_ports_await() : NULL;
    struct rdma_use use = rdma_ports_use(ports, &check->local->settings);
    double seconds = result->algbw > 0 ? (double)result->bytes / result->algbw / 1e9 : 0;
    json_t *post = transport_describe(result, &use);
    fields_add(post, json_pack("{sI si sf}", "bytes", (json_int_t)result->bytes, "ranks",
                               (int)check->local->plan.gpus.count, "seconds", seconds));
    cluster_post(check->cluster, result_key(check).text, post, check->probe_nodes);
}

static void take_part(struct check *check)
{
    AUTO_STRV struct strv env = strv_copy(check->local->env.items);
    env_merge(&env, check->interfaces);
    struct probe_plan plan = check->local->plan;
    plan.depth = PROBE_PLAIN;
    plan.env = env.items;
    plan.python = check->through_torch ? local_check_torch(check->local) : NULL;
    plan.span = &check->span;
    plan.bytes = check->facts.thorough ? THOROUGH_BYTES : 0;
    /* A node's own all-reduce finds the cause of such a hang much sooner. */
    if (check->facts.is_due && check->probe == 1 && plan.timeout > FIRST_ALLREDUCE_TIMEOUT)
        plan.verify_timeout = FIRST_ALLREDUCE_TIMEOUT;
    AUTO_PROBE_RESULT struct probe_result result = probe_run(&plan);
    if (is_cancelled(&check->span))
        return;
    check->own.has_changed |= plan.verify_timeout > 0 && probe_hung_in_first_allreduce(&result);
    if (result.status == PROBE_PASSED) {
        check->nccl_version = make_label("%s", result.ranks[0].nccl_version);
        post_pass(check, &result);
        return;
    }
    allreduce_add_advice(&plan, &result); /* only this node knows its facts */
    AUTO_FREE char *failure =
        xformat("on node %d (%s), %s", check->node, host_name(), or_empty(result.failure));
    /* The first failure is answered at once, which ends the others' wait. */
    cluster_post(check->cluster, result_key(check).text,
                 json_pack("{si so}", "status", result.status, "failure", encode_text(failure)), 1);
}

static struct probe_result probe(struct check *check, struct node_set hosts)
{
    struct label address = cluster_own_address(check->cluster);
    check->span = (struct probe_span){.first_rank = -1,
                                      .host = address.text,
                                      .post = post_offers,
                                      .take = take_offers,
                                      .is_cancelled = is_cancelled};
    check->probe++;
    check->probe_nodes = check->offers = 0;
    for (int node = 0; node < check->nodes; node++) {
        if (!node_set_has(hosts, number_at(check->facts.host_numbers, node)))
            continue;
        if (node == check->node)
            check->span.first_rank = check->span.ranks;
        check->span.ranks += number_at(check->facts.gpu_counts, node);
        check->probe_nodes++;
    }
    if (check->span.first_rank >= 0)
        take_part(check);
    check->span.host = NULL;
    json_auto_t *answer = cluster_await(check->cluster, result_key(check).text, check->err);
    struct probe_result result = {.status = PROBE_INTERRUPTED};
    if (json_object_get(answer, "failure")) {
        result.status = (enum probe_status)field_int(answer, "status");
        result.failure = xstrdup(field_text(answer, "failure"));
    } else if (answer) {
        result.status = PROBE_PASSED;
        result.documents = json_incref(answer);
        result.bytes = field_int(answer, "bytes");
        probe_rate(&result, field_number(answer, "seconds"), field_number(answer, "ranks"));
    }
    return result;
}

static struct probe_result probe_all(struct check *check)
{
    return probe(check, (struct node_set){0, check->facts.hosts, -1});
}

/* Looking for the fault. */

static bool is_bad(void *context, struct node_set hosts)
{
    struct check *check = context;
    AUTO_PROBE_RESULT struct probe_result result = probe(check, hosts);
    return result.status != PROBE_PASSED || result.busbw < check->least_busbw;
}

/* Adds what it finds to `report`. */
static void find_faulty_node(struct check *check, enum finding_id finding, struct text *report)
{
    check->at_fault = narrow_nodes(check->facts.hosts, is_bad, check);
    if (check->at_fault < 0) {
        text_printf(
            report, "\n%s",
            check->facts.hosts == 2
                ? "the fault is between the two nodes; a third node would show which one is faulty"
                : "no single node causes the fault");
        return;
    }
    const struct local_check *local = check->local;
    int node = 0;
    while (node + 1 < check->nodes && number_at(check->facts.host_numbers, node) != check->at_fault)
        node++;
    if (node == check->node) {
        bad_nodes_add(local->bad_nodes, finding_ids[finding], &local->plan.gpus,
                      local->config->env);
        cluster_post(check->cluster, "at-fault",
                     json_pack("{so}", "host", encode_text(host_name())), 1);
    }
    json_auto_t *name = cluster_await(check->cluster, "at-fault", check->err);
    text_printf(report, "\nthe fault is in node %d (%s): the other nodes pass without it", node,
                field_text(name, "host"));
}

static const char *next_step(const struct check *check)
{
    if (check->at_fault < 0)
        return "see cluster.match and cluster.network; NCCL_DEBUG=INFO shows the network that NCCL "
               "uses";
    return "leave that node out; on it, see host.infiniband and settings.interface of gpulaunch "
           "check";
}

/* Replaces a failed result with that of another try, if that one passes. */
static bool passes_now(struct check *check, struct probe_result *result)
{
    struct probe_result second = probe_all(check);
    if (second.status != PROBE_PASSED) {
        probe_result_free(&second);
        return false;
    }
    probe_result_free(result);
    *result = second;
    return true;
}

static struct network network_of(struct cluster *cluster, const struct local_check *local,
                                 struct strv *interfaces, struct error *err)
{
    return (struct network){cluster, local->env.items, &local->settings, interfaces, err};
}

static void try_link_interface(struct check *check, struct probe_result *result)
{
    struct network network =
        network_of(check->cluster, check->local, check->interfaces, check->err);
    bool changed = network_move_nccl_to_link(&network);
    json_auto_t *any =
        cluster_agree(check->cluster, "reach/link",
                      changed ? json_pack("{sb}", "changed", true) : json_object(), check->err);
    bool helps = field_bool(any, "changed") && passes_now(check, result);
    if (changed && helps) {
        say("setting NCCL_SOCKET_IFNAME=%s: the all-reduce fails on NCCL's own choice",
            env_get(check->interfaces->items, "NCCL_SOCKET_IFNAME"));
        hold_dismiss(check->local->plan.hold); /* the ranks have the old variables */
    } else if (changed) {
        env_unset(check->interfaces, "NCCL_SOCKET_IFNAME");
    }
}

/* Among three nodes, one pair is without the slow one. */
static double fastest_pair(struct check *check)
{
    const struct node_set pairs[] = {{0, 2, -1}, {1, 3, -1}, {0, 3, 1}};
    double best = 0;
    FOR_ARRAY (pair, pairs, COUNT_OF(pairs)) {
        AUTO_PROBE_RESULT struct probe_result result = probe(check, *pair);
        best = fmax(best, result.busbw);
    }
    return best;
}

static void check_bandwidth(struct check *check, const struct probe_result *result)
{
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "bus bandwidth %.2f GB/s across %d nodes, at %s", result->busbw,
                check->nodes, show_size((uint64_t)result->bytes).text);
    if (*field_text(result->documents, "route"))
        text_printf(&text, ", over %s", field_text(result->documents, "route"));
    double least = check->facts.min_busbw;
    enum status status = STATUS_FAIL;
    if (result->busbw < least) {
        text_printf(&text, ", below --min-busbw %g", least);
    } else {
        double pair = check->facts.hosts > 2 && check->facts.thorough ? fastest_pair(check) : 0;
        least = pair / SLOW_FACTOR;
        if (result->busbw >= least) {
            PASS(check->findings, CLUSTER_BANDWIDTH, "%s", text.data);
            return;
        }
        text_printf(&text, ", while two of them give %.2f GB/s", pair);
        status = STATUS_WARN;
    }
    check->least_busbw = fmin(least, FASTER_BY * result->busbw);
    find_faulty_node(check, FIND_CLUSTER_BANDWIDTH, &text);
    finding_note(check->findings, FIND_CLUSTER_BANDWIDTH, status, next_step(check), "%s",
                 text.data);
}

static bool can_probe(const struct check *check)
{
    return check->nodes > 1 && !*check->facts.lacking;
}

/* The ranks' imports may have slowed the probe down. Returns whether it could run. */
static bool measure_again(struct check *check, struct probe_result *result)
{
    const struct probe_plan *plan = &check->local->plan;
    hold_await_ranks(plan->hold, plan->timeout);
    count_gpus(check);
    if (exchange_facts(check) < 0 || !can_probe(check))
        return false;
    probe_result_free(result);
    *result = probe_all(check);
    return true;
}

/* Tries other ways if the all-reduce has failed, and makes the findings. */
static void judge_allreduce(struct check *check, struct probe_result *result)
{
    struct findings *findings = check->findings;
    if (result->status != PROBE_PASSED)
        try_link_interface(check, result);
    bool torch_may_pass =
        check->facts.torch && !check->through_torch && result->status != PROBE_WRONG_SUM;
    if (result->status != PROBE_PASSED && torch_may_pass) {
        check->through_torch = true;
        check->through_torch = passes_now(check, result);
    }
    bool is_slow = result->status == PROBE_PASSED && result->busbw < check->facts.min_busbw;
    if (check->launch && is_slow && !measure_again(check, result))
        return;
    check->wrong_sums = result->status == PROBE_WRONG_SUM;
    if (result->status == PROBE_PASSED) {
        findings->cluster =
            json_pack("{si sI sf sf sb so}", "nodes", check->nodes, "bytes",
                      (json_int_t)result->bytes, "algbw_gbps", result->algbw, "busbw_gbps",
                      result->busbw, "through_pytorch", check->through_torch, "network",
                      encode_text(text_or(field_text(result->documents, "network"), NULL)));
        check_cluster_transport(findings, result->documents);
        PASS(findings, CLUSTER_SUMS, "every element is right across %d nodes", check->nodes);
        check_bandwidth(check, result);
        return;
    }
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "the all-reduce across %d nodes failed: %.2500s", check->nodes,
                or_empty(result->failure));
    /* A job that starts anyway should not wait for more timeouts. */
    if (result->status != PROBE_HUNG || check->facts.must_pass)
        find_faulty_node(check, FIND_CLUSTER_SUMS, &text);
    FAULT(findings, CLUSTER_SUMS, next_step(check), "%s", text.data);
    findings_skip(findings, "cluster.transport cluster.bandwidth", "see cluster.sums");
}

/* The nodes beside each other. If one looks slow, all measure again, which takes no longer. */
static void compare_nodes(struct check *check)
{
    const struct local_check *local = check->local;
    const struct config *config = local->config;
    AUTO_FREE char *machine = blocking_read("/sys/class/dmi/id/product_name");
    AUTO_FREE struct rdma_ports *ports = rdma_ports_await();
    double busbw = field_number(local->summary, "busbw_gbps");
    struct node_readings own = {.machine = or_empty(machine),
                                .inventory = local->inventory,
                                .tested = &local->plan.gpus,
                                .is_whole =
                                    !config->gpus && !env_get(config->env, "CUDA_VISIBLE_DEVICES"),
                                .summary = local->summary,
                                .busbw = busbw > 0 ? busbw : -1,
                                .ports = rdma_ports_use(ports, &local->settings)};
    json_auto_t *table = cluster_agree(check->cluster, "table/0", node_table_row(&own), check->err);
    if (field_bool(table, "any_slow")) {
        if (busbw > 0) {
            struct probe_plan plan = local->plan;
            plan.depth = PROBE_PLAIN;
            AUTO_PROBE_RESULT struct probe_result again = allreduce_run_again(&plan);
            own.busbw = again.status == PROBE_PASSED ? fmax(busbw, again.busbw) : -1;
        }
        json_decref(table);
        table = cluster_agree(check->cluster, "table/1", node_table_row(&own), check->err);
    }
    check->findings->comparison = node_table_row(&own);
    if (table)
        finding_note(check->findings, FIND_CLUSTER_OUTLIERS,
                     field_bool(table, "any_behind") ? STATUS_WARN : STATUS_PASS,
                     "see that node's own findings, or run gpulaunch check --deep on it", "%s",
                     field_text(table, "text"));
}

/* The whole check. */

static struct probe_result first_probe(struct check *check)
{
    check->through_torch = check->facts.needs_torch;
    if (!can_probe(check))
        return (struct probe_result){.status = PROBE_INTERRUPTED};
    return probe_all(check);
}

/* All that this node's part of an all-reduce depends on. */
static char *describe_setup(const struct local_check *local)
{
    AUTO_FREE char *gpus = gpu_uuid_list(&local->plan.gpus);
    AUTO_FREE char *env = strv_join(&local->env, "\n");
    return xformat("%s %s %d %s", gpus, or_empty(local->plan.python),
                   hold_has_ranks(local->plan.hold), env);
}

/* Each node looks for a fault of its own, and may mend it. */
static int test_each_node(struct check *check, struct probe_result *result)
{
    AUTO_FREE char *before = describe_setup(check->local);
    if (cluster_is_stopping(check->cluster))
        return cluster_interrupt(check->cluster, check->err);
    bool has_failed = check->launch->test_gpus(check->launch->context, check->err) < 0;
    check->own.gpus = 0;
    if (!has_failed) { /* or else the plan's GPUs may be those of an inventory that is gone */
        count_gpus(check);
        AUTO_FREE char *after = describe_setup(check->local);
        check->own.has_changed |= !same_text(before, after);
    }
    /* A node that has failed leaves only after this, so that all bad nodes are named together. */
    if (exchange_facts(check) < 0 || has_failed)
        return -1;
    if (check->facts.has_changed || !result->failure) { /* it has none if it could not run */
        probe_result_free(result);
        *result = first_probe(check);
    }
    return 0;
}

/* It fails if the round is stopped, or if this node's own all-reduce prevents the launch. */
static int run(struct check *check)
{
    struct cluster *cluster = check->cluster;
    struct findings *findings = check->findings;
    const struct node_facts *facts = &check->facts;
    check->nodes = cluster_membership(cluster)->nodes;
    check->node = cluster_membership(cluster)->node_rank;
    check->at_fault = -1;
    count_gpus(check);
    if (exchange_facts(check) < 0)
        return -1;
    double began = loop_now();
    AUTO_PROBE_RESULT struct probe_result result = first_probe(check);
    if (check->launch && result.status != PROBE_PASSED && (facts->is_due || result.failure)) {
        if (test_each_node(check, &result) < 0)
            return -1;
    } else if (facts->is_due && exchange_facts(check) < 0) { /* NCCL's versions are now known */
        return -1;
    }
    if (*facts->faults)
        FAULT(findings, CLUSTER_NODES, "see the report of each of those nodes", "%s",
              facts->faults);
    else if (facts->thorough)
        PASS(findings, CLUSTER_NODES, "no finding fails on any of the %d nodes", check->nodes);
    if (*facts->differences)
        WARN(findings, CLUSTER_MATCH, "use the same image, driver and NCCL settings on every node",
             "%s", facts->differences);
    else
        PASS(findings, CLUSTER_MATCH, "no node differs in its driver, NCCL or NCCL settings");
    if (can_probe(check))
        judge_allreduce(check, &result);
    findings->items[FIND_CLUSTER_SUMS].seconds = loop_now() - began;
    if (facts->thorough && check->nodes > 1)
        compare_nodes(check);
    AUTO_FREE char *lacking = xformat("no idle GPU has passed its own check on %s", facts->lacking);
    findings_skip(findings, "cluster.sums cluster.transport cluster.bandwidth cluster.outliers",
                  check->nodes > 1 ? lacking : "there is only one node");
    if (cluster_state(cluster).interrupted)
        return -1;
    /* No node ends the job over these findings before every node has them. */
    json_auto_t *done = cluster_agree(cluster, "done", json_object(), check->err);
    return done ? 0 : -1;
}

/* In an elastic job only the node at fault leaves: the one named, or else the new ones. The others
 * wait until that stops the round. */
static int fail_launch(const struct check *check)
{
    const struct membership *own = cluster_membership(check->cluster);
    bool others_leave = own->grown && !own->newcomer;
    if (check->at_fault >= 0)
        others_leave = check->at_fault != number_at(check->facts.host_numbers, check->node);
    if (!others_leave || !rdzv_is_elastic(cluster_settings(check->cluster)))
        return -1;
    while (!cluster_is_stopping(check->cluster))
        supervisor_wait(INFINITY);
    return cluster_interrupt(check->cluster, check->err);
}

/* Warns of each finding that is not good, unless it prevents the launch. */
static int review(const struct check *check, bool on_gpus)
{
    const struct node_facts *facts = &check->facts;
    const struct finding *items = check->findings->items;
    bool must_pass = facts->must_pass || (facts->must_be_right && check->wrong_sums);
    bool expects_sums = check->nodes > 1 && (on_gpus || facts->needs_sums);
    for (int id = 0; id < FINDING_COUNT; id++) {
        const struct finding *finding = &items[id];
        AUTO_FREE char *text = NULL;
        bool is_fatal;
        if (finding->status >= STATUS_WARN) {
            text = xformat("%s\nnext: %s", finding->summary.data, finding->fix.data);
            is_fatal = facts->strict || (must_pass && finding->status == STATUS_FAIL);
        } else if (id == FIND_CLUSTER_SUMS && finding->status == STATUS_SKIP && expects_sums) {
            text = xformat("no all-reduce was run across the nodes: %s", finding->summary.data);
            is_fatal = facts->needs_sums;
        } else {
            continue;
        }
        if (is_fatal) {
            error_set(check->err, EXIT_SETUP,
                      "check failed: %.3500s\nno rank was started; --no-check starts them anyway",
                      text);
            return fail_launch(check);
        }
        say_warning("%s", text);
    }
    if (items[FIND_CLUSTER_BANDWIDTH].status == STATUS_PASS)
        say("all-reduce verified: %s; %s", items[FIND_CLUSTER_BANDWIDTH].summary.data,
            hold_describe_time(check->local->plan.hold, check->local->began).text);
    return 0;
}

int multinode_choose_interfaces(struct multinode *nodes)
{
    if (!cluster_has_others(nodes->cluster))
        return 0;
    struct network network =
        network_of(nodes->cluster, nodes->local, nodes->interfaces, nodes->err);
    return network_choose_interfaces(&network, &nodes->findings);
}

int multinode_check_launch(struct multinode *nodes, json_t **summary)
{
    struct local_check *local = nodes->local;
    if (!cluster_has_others(nodes->cluster))
        return 0;
    if (local->is_due && preflight_find_libraries(local) < 0)
        return -1;
    const struct check_config *config = local->options;
    const struct allocation *allocation = local->allocation;
    bool on_gpus = config->enabled && allocation->used.count;
    struct check check = {
        .cluster = nodes->cluster, local, &nodes->findings, nodes->interfaces, nodes->err, nodes};
    check.own = (struct node_facts){.must_pass = allocation->chosen || fatal_option(config, true),
                                    .must_be_right = allocation->allocated,
                                    .strict = fatal_option(config, false),
                                    .needs_sums = on_gpus && fatal_option(config, true)};
    int result = run(&check) < 0 ? -1 : review(&check, on_gpus);
    json_decref(*summary);
    *summary = json_incref(nodes->findings.cluster);
    json_decref(check.answer);
    return result;
}

void multinode_free(struct multinode *nodes)
{
    findings_free(&nodes->findings);
}

void multinode_check_full(struct cluster *cluster, const struct local_check *local,
                          struct findings *findings)
{
    if (!cluster_has_others(cluster))
        return;
    struct error err;
    AUTO_STRV struct strv interfaces = {0};
    AUTO_TEXT struct text faults = {0};
    for (int id = 0; id < FINDING_COUNT; id++)
        if (findings->items[id].status == STATUS_FAIL)
            text_item(&faults, ", ", "%s", finding_ids[id]);
    struct check check = {.cluster = cluster, local, findings, &interfaces, &err};
    check.own =
        (struct node_facts){.must_pass = true, .thorough = true, .faults = text_get(&faults)};
    cluster_request_join(cluster);
    struct network network = network_of(cluster, local, &interfaces, &err);
    bool is_done = cluster_await_round(cluster, INFINITY, &err) > 0 &&
                   network_choose_interfaces(&network, findings) == 0 && run(&check) == 0;
    json_decref(check.answer);
    if (is_done) {
        PASS(findings, CLUSTER_JOIN, "%d nodes have joined; this is node %d", check.nodes,
             check.node);
        cluster_idle(cluster, true);
        json_decref(cluster_end_round(cluster, json_object()));
        return;
    }
    if (cluster_state(cluster).succeeded)
        WARN(findings, CLUSTER_JOIN, "give --nnodes the exact number of nodes",
             "the others were checked without this node, which joined too late or was not needed");
    else
        FAULT(findings, CLUSTER_JOIN, "run gpulaunch check with the same options on every node",
              "%s", err.text);
    findings_skip(findings, "cluster.", "see cluster.join");
}
