#include "launcher/check/multinode.h"

#include "base/blocking.h"
#include "base/host.h"
#include "health/checks/node_table.h"
#include "health/checks/transport.h"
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

/* Comparing the nodes.
 *
 * The facts of all nodes have each flag that is true on any of them, and the greatest "min_busbw".
 * These flags are demands:
 *     must_pass      a failed all-reduce prevents the launch
 *     must_be_right  wrong sums do
 *     strict         a warning does
 *     needs_sums     an all-reduce that could not be run does
 *     thorough       `gpulaunch check`, which lists faults, and always looks for a slow node */

static bool on_any_node(const struct multinode *check, const char *flag)
{
    return field_bool(check->facts, flag);
}

/* Of the lists "gpu_counts" and "host_numbers". */
static int number_at(const struct multinode *check, const char *list, int node)
{
    return (int)json_integer_value(
        json_array_get(json_object_get(check->facts, list), (size_t)node));
}

/* The node may have waited for long since it read its GPUs. */
static void count_gpus(struct multinode *check)
{
    const struct local_check *local = check->local;
    bool has_gpus = (local->summary || local->is_due) && !allreduce_gpus_taken(&local->plan);
    check->gpus = has_gpus ? (int)local->plan.gpus.count : 0;
}

static int exchange_facts(struct multinode *check)
{
    const struct local_check *local = check->local;
    json_t *versions = json_pack(
        "{so so}", "the driver", encode_text(local->inventory->driver_version), "NCCL",
        encode_text(text_or(field_text(local->summary, "nccl_version"), check->nccl_version.text)));
    FOR_EACH (setting, local->settings)
        if (starts_with(setting->name, "NCCL_") &&
            !is_one_of(setting->name, "NCCL_DEBUG* NCCL_HOSTID NCCL_SOCKET_IFNAME"))
            json_object_set_new(versions, setting->name, encode_text(setting->value));
    json_t *post =
        json_pack("{so so si sf sb sb sb sb}", "host", encode_text(host_name()), "versions",
                  versions, "gpus", check->gpus, "min_busbw", local->options->min_busbw, "is_due",
                  local->is_due, "has_changed", check->has_changed, "lacks_torch",
                  !local_check_torch(local), "needs_torch", check->gpus && local->plan.python);
    json_object_update(post, check->demands);
    json_decref(check->facts);
    check->facts = cluster_agree(cluster_key("facts", check->exchanges++).text, post, check->err);
    check->hosts = (int)field_int(check->facts, "hosts");
    check->through_torch |= on_any_node(check, "needs_torch");
    return check->facts ? 0 : -1;
}

static const char *value_on(const json_t *post, const char *name)
{
    return text_or(field_text(json_object_get(post, "versions"), name),
                   starts_with(name, "NCCL_") ? "unset" : "");
}

/* Adds "the driver: 550.1 on nodes 0-2, 580.0 on node 3 (gpu07)", if there are several values. */
static void compare(struct text *text, const json_t *posts, const char *name)
{
    AUTO_STRV struct strv values = {0};
    AUTO_TEXT struct text line = {0};
    size_t node;
    const json_t *post;
    json_array_foreach (posts, node, post) {
        const char *value = value_on(post, name);
        if (!*value || strv_has(&values, value) || values.count == VALUES_SHOWN)
            continue;
        strv_add(&values, value);
        AUTO_NUMBERS struct numbers same = {0};
        for (size_t other = node; other < json_array_size(posts); other++)
            if (same_text(value, value_on(json_array_get(posts, other), name)))
                numbers_add(&same, (int)other);
        text_item(&line, ", ", "%.100s on ", value);
        text_add_list(&line, "node", &same);
        if (same.count == 1)
            text_printf(&line, " (%.64s)", field_text(post, "host"));
    }
    if (values.count > 1 && text->length < LONGEST_LIST)
        text_item(text, "\n", "%.100s differs: %s", name, line.data);
}

/* Two launchers on one host pass together without its network, so the search for a fault takes them
 * as one. If there is only one host, it goes by launcher. */
static json_t *number_hosts(const json_t *posts)
{
    json_auto_t *by_name = json_object();
    json_t *numbers = json_array();
    size_t node;
    const json_t *post;
    json_array_foreach (posts, node, post) {
        const char *name = field_text(post, "host");
        if (!json_object_get(by_name, name))
            json_object_set_new(by_name, name, json_integer((json_int_t)json_object_size(by_name)));
        json_array_append(numbers, json_object_get(by_name, name));
    }
    size_t hosts = json_object_size(by_name);
    if (hosts == 1)
        for (hosts = 0; hosts < node; hosts++)
            json_array_set_new(numbers, hosts, json_integer((json_int_t)hosts));
    return json_pack("{so si}", "host_numbers", numbers, "hosts", (int)hosts);
}

json_t *multinode_reduce_facts(const json_t *posts)
{
    json_t *all = json_object();
    json_auto_t *counts = json_array();
    json_auto_t *versions = json_object();
    AUTO_TEXT struct text faults = {0};
    AUTO_TEXT struct text lacking = {0};
    AUTO_TEXT struct text differences = {0};
    size_t node;
    const char *key;
    json_t *post;
    json_t *value;
    json_array_foreach (posts, node, post) {
        json_object_foreach (post, key, value)
            if (json_is_true(value) || json_real_value(value) > field_number(all, key))
                json_object_set(all, key, value);
        json_array_append(counts, json_object_get(post, "gpus"));
        json_object_update(versions, json_object_get(post, "versions"));
        AUTO_FREE char *name = xformat("node %zu (%.64s)", node, field_text(post, "host"));
        if (field_int(post, "gpus") <= 0 && lacking.length < LONGEST_NAMES)
            text_item(&lacking, ", ", "%s", name);
        if (*field_text(post, "faults") && faults.length < LONGEST_LIST)
            text_item(&faults, "\n", "%s: %.300s", name, field_text(post, "faults"));
    }
    json_object_foreach (versions, key, value)
        compare(&differences, posts, key);
    /* These grow with the job, and every node gets them. Only an all-reduce needs them. */
    if (!lacking.length) {
        json_object_set(all, "gpu_counts", counts);
        fields_add(all, number_hosts(posts));
    }
    fields_add(all, json_pack("{so so so}", "differences", encode_text(differences.data), "faults",
                              encode_text(faults.data), "lacking", encode_text(lacking.data)));
    return all;
}

/* One all-reduce on the GPUs of some hosts. Its result is {"failure", "status"}, or that of
 * transport_reduce with the "figures" for the reports. */

json_t *multinode_reduce_probe(const json_t *posts)
{
    json_t *answer = transport_reduce(posts);
    if (json_object_get(answer, "failure"))
        json_object_del(answer, "figures");
    return answer;
}

/* 0 unless it has passed. */
static double busbw_of(const json_t *result)
{
    return field_number(json_object_get(result, "figures"), "busbw_gbps");
}

static void take_part(struct multinode *check, struct probe_span *span)
{
    struct local_check *local = check->local;
    AUTO_STRV struct strv env = strv_copy(local->env.items);
    env_merge(&env, check->interfaces);
    struct probe_plan plan = local->plan;
    plan.env = env.items;
    plan.python = check->through_torch ? local_check_torch(local) : NULL;
    plan.span = span;
    if (on_any_node(check, "thorough"))
        plan.bytes = THOROUGH_BYTES;
    /* A node's own all-reduce finds the cause of such a hang much sooner. */
    if (on_any_node(check, "is_due") && check->probes == 1 &&
        plan.timeout > FIRST_ALLREDUCE_TIMEOUT)
        plan.verify_timeout = FIRST_ALLREDUCE_TIMEOUT;
    AUTO_PROBE_RESULT struct probe_result result = probe_run(&plan);
    if (probe_is_cancelled(span))
        return;
    check->has_changed |= plan.verify_timeout > 0 && probe_hung_in_first_allreduce(&result);
    if (result.status != PROBE_PASSED) {
        allreduce_add_advice(&plan, &result); /* only this node knows its facts */
        AUTO_FREE char *failure =
            xformat("on node %d (%s), %s", check->node, host_name(), or_empty(result.failure));
        /* The first failure is answered at once, which ends the others' wait. */
        cluster_post(span->key.text,
                     json_pack("{si so}", "status", result.status, "failure", encode_text(failure)),
                     1);
        return;
    }
    check->nccl_version = make_label("%s", result.ranks.items->nccl_version);
    if (!local->ports && transport_is_tcp(&result))
        local->ports = rdma_ports_await();
    struct rdma_use use = rdma_ports_use(local->ports, &local->settings);
    json_t *post = transport_describe(&result, &use);
    json_object_set_new(post, "figures",
                        json_pack("{si sI sf sf sb}", "nodes", span->nodes, "bytes",
                                  (json_int_t)result.bytes, "algbw_gbps", result.algbw,
                                  "busbw_gbps", result.busbw, "through_pytorch",
                                  check->through_torch));
    cluster_post(span->key.text, post, span->nodes);
}

/* NULL if the round is stopped, or some node has no GPU for it. */
static json_t *probe(struct multinode *check, struct node_set hosts)
{
    if (check->hosts < 2)
        return NULL;
    struct probe_span span = {cluster_key("probe", ++check->probes), .first_rank = -1};
    for (int node = 0; node < check->nodes; node++) {
        if (!node_set_has(hosts, number_at(check, "host_numbers", node)))
            continue;
        if (node == check->node)
            span.first_rank = span.ranks;
        span.ranks += number_at(check, "gpu_counts", node);
        span.nodes++;
    }
    if (span.first_rank >= 0)
        take_part(check, &span);
    return cluster_await(span.key.text, check->err);
}

static void probe_all(struct multinode *check)
{
    json_decref(check->result);
    check->result = probe(check, (struct node_set){0, check->hosts, -1});
}

/* Replaces a failed result with that of another try, if that one passes. */
static bool passes_now(struct multinode *check)
{
    json_auto_t *first = json_incref(check->result);
    probe_all(check);
    if (busbw_of(check->result) > 0)
        return true;
    json_decref(check->result);
    check->result = json_incref(first);
    return false;
}

/* Looking for the fault. */

static bool is_bad(void *context, struct node_set hosts)
{
    struct multinode *check = context;
    json_auto_t *result = probe(check, hosts);
    return busbw_of(result) <= check->least_busbw;
}

/* Makes the finding from `report`. With `searches`, it first looks for the node at fault. */
static void note_fault(struct multinode *check, enum finding_id id, enum status status,
                       struct text *report, bool searches)
{
    const char *fix =
        "see cluster.match and cluster.network; NCCL_DEBUG=INFO shows the network that NCCL uses";
    int host = searches ? narrow_nodes(check->hosts, is_bad, check) : -1;
    if (host >= 0) {
        const struct local_check *local = check->local;
        int node = 0;
        while (node + 1 < check->nodes && number_at(check, "host_numbers", node) != host)
            node++;
        if (node == check->node) {
            bad_nodes_add(local->bad_nodes, finding_ids[id], &local->plan.gpus, local->config->env);
            cluster_post("at-fault", json_pack("{so}", "host", encode_text(host_name())), 1);
        }
        json_auto_t *name = cluster_await("at-fault", check->err);
        text_printf(report, "\nthe fault is in node %d (%s): the other nodes pass without it", node,
                    field_text(name, "host"));
        fix = "leave that node out; on it, see host.infiniband and settings.interface of gpulaunch "
              "check";
        check->others_leave = host != number_at(check, "host_numbers", check->node);
    } else if (searches) {
        text_printf(
            report, "\n%s",
            check->hosts == 2
                ? "the fault is between the two nodes; a third node would show which one is faulty"
                : "no single node causes the fault");
    }
    finding_note(&check->findings, id, status, fix, "%s", report->data);
}

static struct network network_of(const struct multinode *check)
{
    return (struct network){check->local->env.items, &check->local->settings, check->interfaces,
                            check->err};
}

static bool passes_on_link_interface(struct multinode *check)
{
    bool changed = network_move_nccl_to_link(network_of(check));
    json_auto_t *any = cluster_agree(
        "reach/link", changed ? json_pack("{sb}", "changed", true) : json_object(), check->err);
    bool helps = field_bool(any, "changed") && passes_now(check);
    if (changed && helps) {
        say("setting NCCL_SOCKET_IFNAME=%s: the all-reduce fails on NCCL's own choice",
            env_get(check->interfaces->items, "NCCL_SOCKET_IFNAME"));
        hold_dismiss(check->local->plan.hold); /* the ranks have the old variables */
    } else if (changed) {
        env_unset(check->interfaces, "NCCL_SOCKET_IFNAME");
    }
    return helps;
}

static void try_other_ways(struct multinode *check)
{
    if (passes_on_link_interface(check) || check->through_torch ||
        on_any_node(check, "lacks_torch") || field_int(check->result, "status") == PROBE_WRONG_SUM)
        return;
    check->through_torch = true;
    check->through_torch = passes_now(check);
}

/* Among three nodes, one pair is without the slow one. */
static double fastest_pair(struct multinode *check)
{
    const struct node_set pairs[] = {{0, 2, -1}, {1, 3, -1}, {0, 3, 1}};
    double best = 0;
    FOR_ARRAY (pair, pairs, COUNT_OF(pairs)) {
        json_auto_t *result = probe(check, *pair);
        best = fmax(best, busbw_of(result));
    }
    return best;
}

static void judge_pass(struct multinode *check)
{
    struct findings *findings = &check->findings;
    double busbw = busbw_of(check->result);
    findings->cluster = json_incref(json_object_get(check->result, "figures"));
    json_object_set_new(findings->cluster, "network",
                        encode_text(text_or(field_text(check->result, "network"), NULL)));
    check_cluster_transport(findings, check->result);
    PASS(findings, CLUSTER_SUMS, "every element is right across %d nodes", check->nodes);
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "bus bandwidth %.2f GB/s across %d nodes, at %s", busbw, check->nodes,
                show_size((uint64_t)field_int(findings->cluster, "bytes")).text);
    if (*field_text(check->result, "route"))
        text_printf(&text, ", over %s", field_text(check->result, "route"));
    PASS(findings, CLUSTER_BANDWIDTH, "%s", text.data);
    double least = field_number(check->facts, "min_busbw");
    enum status status = STATUS_FAIL;
    if (busbw < least) {
        text_printf(&text, ", below --min-busbw %g", least);
    } else if (check->hosts > 2 && on_any_node(check, "thorough")) {
        double pair = fastest_pair(check);
        least = pair / SLOW_FACTOR;
        text_printf(&text, ", while two of them give %.2f GB/s", pair);
        status = STATUS_WARN;
    }
    check->least_busbw = fmin(least, FASTER_BY * busbw);
    if (busbw < least)
        note_fault(check, FIND_CLUSTER_BANDWIDTH, status, &text, true);
}

static void judge_failure(struct multinode *check)
{
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "the all-reduce across %d nodes failed: %.2500s", check->nodes,
                field_text(check->result, "failure"));
    /* A job that starts anyway should not wait for more timeouts. */
    note_fault(check, FIND_CLUSTER_SUMS, STATUS_FAIL, &text,
               field_int(check->result, "status") != PROBE_HUNG || on_any_node(check, "must_pass"));
    findings_skip(&check->findings, "cluster.transport cluster.bandwidth", "see cluster.sums");
}

/* The nodes beside each other. If one looks slow, all measure again, which takes no longer. */
static void compare_nodes(struct multinode *check)
{
    const struct local_check *local = check->local;
    AUTO_FREE char *machine = blocking_read("/sys/class/dmi/id/product_name");
    double busbw = field_number(local->summary, "busbw_gbps");
    struct node_readings own = {or_empty(machine),
                                local->inventory,
                                &local->plan.gpus,
                                local->is_whole,
                                local->summary,
                                busbw > 0 ? busbw : -1,
                                rdma_ports_use(local->ports, &local->settings)};
    json_auto_t *table = cluster_agree("table/0", node_table_row(&own), check->err);
    if (field_bool(table, "any_slow")) {
        if (busbw > 0) {
            AUTO_PROBE_RESULT struct probe_result again = allreduce_run_again(&local->plan);
            own.busbw = again.status == PROBE_PASSED ? fmax(busbw, again.busbw) : -1;
        }
        json_decref(table);
        table = cluster_agree("table/1", node_table_row(&own), check->err);
    }
    check->findings.comparison = node_table_row(&own);
    if (table)
        finding_note(&check->findings, FIND_CLUSTER_OUTLIERS,
                     field_bool(table, "any_behind") ? STATUS_WARN : STATUS_PASS,
                     "see that node's own findings, or run gpulaunch check --deep on it", "%s",
                     field_text(table, "text"));
}

/* The whole check. */

/* All that this node's part of an all-reduce depends on. */
static char *describe_setup(const struct local_check *local)
{
    AUTO_FREE char *env = strv_join(&local->env, "\n"); /* which names its GPUs */
    return xformat("%s %d %s", or_empty(local->plan.python), hold_has_ranks(local->plan.hold), env);
}

/* Each node looks for a fault of its own, and may mend it. */
static int test_each_node(struct multinode *check)
{
    AUTO_FREE char *before = describe_setup(check->local);
    if (cluster_is_stopping())
        return cluster_interrupt(check->err);
    bool has_failed = check->test_gpus(check->context, check->err) < 0;
    check->gpus = 0;
    if (!has_failed) /* or else the plan's GPUs may be those of an inventory that is gone */
        count_gpus(check);
    AUTO_FREE char *after = describe_setup(check->local);
    check->has_changed |= !same_text(before, after);
    /* A node that has failed leaves only after this, so that all bad nodes are named together. */
    if (exchange_facts(check) < 0 || has_failed)
        return -1;
    if (on_any_node(check, "has_changed") || !check->result || check->hosts < 2)
        probe_all(check);
    return 0;
}

/* Leaves the result that counts in `check`. */
static int test_all_nodes(struct multinode *check)
{
    count_gpus(check);
    if (exchange_facts(check) < 0)
        return -1;
    probe_all(check);
    bool is_due = on_any_node(check, "is_due");
    if (check->test_gpus && busbw_of(check->result) == 0 && (is_due || check->result)) {
        if (test_each_node(check) < 0)
            return -1;
    } else if (is_due && exchange_facts(check) < 0) { /* NCCL's versions are now known */
        return -1;
    }
    if (json_object_get(check->result, "failure"))
        try_other_ways(check);
    double busbw = busbw_of(check->result);
    if (check->test_gpus && busbw > 0 && busbw < field_number(check->facts, "min_busbw")) {
        /* The ranks' imports may have slowed the probe down. */
        hold_await_ranks(check->local->plan.hold, check->local->plan.timeout);
        count_gpus(check);
        if (exchange_facts(check) < 0)
            return -1;
        probe_all(check);
    }
    return 0;
}

/* It fails if the round is stopped, or if this node's own all-reduce prevents the launch. */
static int run(struct multinode *check)
{
    struct findings *findings = &check->findings;
    const struct membership *own = cluster_membership();
    check->nodes = own->nodes;
    check->node = own->node_rank;
    check->others_leave = own->grown && !own->newcomer;
    double began = loop_now();
    say_progress("checking the nodes together");
    if (test_all_nodes(check) < 0)
        return -1;
    const char *faults = field_text(check->facts, "faults");
    if (*faults)
        FAULT(findings, CLUSTER_NODES, "see the report of each of those nodes", "%s", faults);
    PASS(findings, CLUSTER_NODES, "no finding fails on any of the %d nodes", check->nodes);
    const char *differences = field_text(check->facts, "differences");
    if (*differences)
        WARN(findings, CLUSTER_MATCH, "use the same image, driver and NCCL settings on every node",
             "%s", differences);
    PASS(findings, CLUSTER_MATCH, "no node differs in its driver, NCCL or NCCL settings");
    if (busbw_of(check->result) > 0)
        judge_pass(check);
    else if (check->result)
        judge_failure(check);
    findings->items[FIND_CLUSTER_SUMS].seconds = loop_now() - began;
    if (check->nodes == 1)
        findings_skip(findings, "cluster.sums cluster.transport cluster.bandwidth cluster.outliers",
                      "there is only one node");
    else if (on_any_node(check, "thorough"))
        compare_nodes(check);
    AUTO_FREE char *lacking =
        xformat("no idle GPU has passed its own check on %s", field_text(check->facts, "lacking"));
    findings_skip(findings, "cluster.sums cluster.transport cluster.bandwidth", lacking);
    if (cluster_state().interrupted)
        return -1;
    /* No node ends the job over these findings before every node has them. */
    json_auto_t *done = cluster_agree("done", json_object(), check->err);
    return done ? 0 : -1;
}

/* In an elastic job only the node at fault leaves: the one named, or else the new ones. The others
 * wait until that stops the round. */
static int fail_launch(const struct multinode *check)
{
    if (!check->others_leave || !rdzv_is_elastic(cluster_settings()))
        return -1;
    while (!cluster_is_stopping())
        supervisor_wait(INFINITY);
    return cluster_interrupt(check->err);
}

/* Warns of each finding that is not good, unless it prevents the launch. */
static int review(struct multinode *check)
{
    const struct local_check *local = check->local;
    struct findings *findings = &check->findings;
    bool needs_sums = on_any_node(check, "needs_sums");
    bool on_gpus = local->options->enabled && local->allocation->used.count;
    if (!check->result && check->nodes > 1 && (on_gpus || needs_sums))
        finding_note(findings, FIND_CLUSTER_SUMS, needs_sums ? STATUS_FAIL : STATUS_WARN,
                     "see the messages of those nodes",
                     "no all-reduce was run across the nodes: no idle GPU has passed its own check "
                     "on %s",
                     field_text(check->facts, "lacking"));
    bool must_pass =
        on_any_node(check, "must_pass") || (on_any_node(check, "must_be_right") &&
                                            field_int(check->result, "status") == PROBE_WRONG_SUM);
    FOR_ARRAY (finding, findings->items, FINDING_COUNT) {
        if (finding->status < STATUS_WARN)
            continue;
        AUTO_FREE char *text = xformat("%s\nnext: %s", finding->summary.data, finding->fix.data);
        if (on_any_node(check, "strict") || (must_pass && finding->status == STATUS_FAIL)) {
            error_set(check->err, EXIT_SETUP, "check failed: %.3500s\n" NO_RANK_STARTED, text);
            return fail_launch(check);
        }
        say_warning("%s", text);
    }
    const struct finding *bandwidth = &findings->items[FIND_CLUSTER_BANDWIDTH];
    if (bandwidth->status == STATUS_PASS)
        say_success("all-reduce verified: %s; %s", bandwidth->summary.data,
                    hold_describe_time(local->plan.hold, local->began).text);
    return 0;
}

int multinode_choose_interfaces(struct multinode *check)
{
    if (!cluster_has_others())
        return 0;
    return network_choose_interfaces(network_of(check), &check->findings);
}

int multinode_check_launch(struct multinode *check, json_t **summary)
{
    struct local_check *local = check->local;
    if (!cluster_has_others())
        return 0;
    if (local->is_due && preflight_find_libraries(local) < 0)
        return -1;
    bool needs_sums = fatal_option(local->options, true);
    check->demands =
        json_pack("{sb sb sb sb}", "must_pass", local->allocation->chosen || needs_sums,
                  "must_be_right", local->allocation->allocated, "strict",
                  fatal_option(local->options, false) != NULL, "needs_sums", needs_sums);
    int result = run(check) < 0 ? -1 : review(check);
    json_decref(*summary);
    *summary = json_incref(check->findings.cluster);
    return result;
}

void multinode_free(struct multinode *check)
{
    findings_free(&check->findings);
    json_decref(check->demands);
    json_decref(check->facts);
    json_decref(check->result);
}

void multinode_check_full(struct local_check *local, struct findings *findings)
{
    if (!cluster_has_others())
        return;
    struct error err;
    AUTO_STRV struct strv interfaces = {0};
    AUTO_TEXT struct text faults = {0};
    for (int id = 0; id < FINDING_COUNT; id++)
        if (findings->items[id].status == STATUS_FAIL)
            text_item(&faults, ", ", "%s", finding_ids[id]);
    AUTO_MULTINODE struct multinode check = {local, &interfaces, .err = &err, .findings = *findings,
                                             .demands = json_pack("{sb sb ss}", "must_pass", true,
                                                                  "thorough", true, "faults",
                                                                  text_get(&faults))};
    cluster_request_join();
    bool is_done = cluster_await_round(INFINITY, &err) > 0 &&
                   multinode_choose_interfaces(&check) == 0 && run(&check) == 0;
    *findings = check.findings;
    check.findings = (struct findings){0};
    if (is_done) {
        PASS(findings, CLUSTER_JOIN, "%d nodes have joined; this is node %d", check.nodes,
             check.node);
        cluster_idle(true);
        json_decref(cluster_end_round(json_object()));
    } else if (cluster_state().succeeded) {
        WARN(findings, CLUSTER_JOIN, "give --nnodes the exact number of nodes",
             "the others were checked without this node, which joined too late or was not needed");
    } else {
        FAULT(findings, CLUSTER_JOIN, "run gpulaunch check with the same options on every node",
              "%s", err.text);
    }
    findings_skip(findings, "cluster.", "see cluster.join");
}
