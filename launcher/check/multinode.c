#include "launcher/check/multinode.h"

#include "base/clock.h"
#include "base/host.h"
#include "launcher/console/messages.h"
#include "launcher/process/loop.h"

#include <math.h>
#include <string.h>

#define SLOW_FACTOR 3 /* two nodes can be twice as fast as many, with no fault */
#define MEND_THE_NODE                                                                              \
    "leave that node out; on it, see host.infiniband and settings.interface of gpulaunch check"
#define MEND_THE_NETWORK                                                                           \
    "see cluster.match and cluster.network; NCCL_DEBUG=INFO shows the network that NCCL takes"

struct trial {
    struct multinode_probe multinode_probe;
    struct node_set all;
    double least_busbw;
    int at_fault;
};

static bool is_bad(void *context, struct node_set nodes)
{
    struct trial *trial = context;
    AUTO_PROBE_RESULT struct probe_result verdict = cluster_probe(&trial->multinode_probe, nodes);
    return verdict.status != PROBE_PASSED || verdict.busbw < trial->least_busbw;
}

static void narrow(struct trial *trial, struct text *story)
{
    struct cluster *cluster = trial->multinode_probe.cluster;
    trial->at_fault = narrow_nodes(trial->all.end, is_bad, trial);
    if (trial->at_fault < 0) {
        text_printf(story, "\n%s",
                    trial->all.end == 2
                        ? "the fault is between the two nodes; a third would tell which has it"
                        : "no one node is to blame");
        return;
    }
    if (trial->at_fault == cluster->membership.node_rank)
        cluster_post(cluster, "guilty", json_pack("{so}", "host", encode_text(host_name())), 1);
    json_auto_t *name = cluster_await(cluster, "guilty", trial->multinode_probe.err);
    text_printf(story, "\nthe fault follows node %d (%s): the others are sound without it",
                trial->at_fault, field_text(name, "host"));
}

/* Replaces a failed verdict with that of another try, if that one passes. */
static bool passes_now(struct trial *trial, struct probe_result *verdict)
{
    AUTO_PROBE_RESULT struct probe_result second =
        cluster_probe(&trial->multinode_probe, trial->all);
    if (second.status != PROBE_PASSED)
        return false;
    probe_result_free(verdict);
    *verdict = second;
    return true;
}

static void try_link_interface(struct trial *trial, struct probe_result *verdict)
{
    struct cluster *cluster = trial->multinode_probe.cluster;
    AUTO_STRV struct strv before = strv_copy(cluster->variables.items);
    bool changed = cluster_follow_link(cluster, trial->multinode_probe.site->env);
    json_auto_t *any = cluster_agree(cluster, "reach/link",
                                     changed ? json_pack("{sb}", "changed", true) : json_object(),
                                     trial->multinode_probe.err);
    if (field_bool(any, "changed") && passes_now(trial, verdict)) {
        if (changed)
            say("setting NCCL_SOCKET_IFNAME=%s: the all-reduce fails on NCCL's own choice",
                env_get(cluster->variables.items, "NCCL_SOCKET_IFNAME"));
        return;
    }
    strv_free(&cluster->variables);
    cluster->variables = strv_copy(before.items);
}

static double fastest_pair(struct trial *trial)
{
    const struct node_set pairs[] = {{0, 2, -1}, {1, 3, -1}, {0, 3, 1}};
    double best = 0;
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        AUTO_PROBE_RESULT struct probe_result verdict =
            cluster_probe(&trial->multinode_probe, pairs[i]);
        best = fmax(best, verdict.busbw);
    }
    return best;
}

static void check_bandwidth(struct trial *trial, const struct probe_result *verdict,
                            struct findings *findings)
{
    const json_t *facts = trial->multinode_probe.facts;
    double floor = field_number(facts, "floor");
    bool missed = verdict->busbw < floor;
    double pair =
        !missed && trial->all.end > 2 && field_bool(facts, "thorough") ? fastest_pair(trial) : 0;
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "bus bandwidth %.2f GB/s across %d nodes, at %s", verdict->busbw,
                trial->all.end, show_size((uint64_t)verdict->bytes).text);
    if (!missed && verdict->busbw >= pair / SLOW_FACTOR) {
        PASS(findings, CLUSTER_BANDWIDTH, "%s", text.data);
        return;
    }
    if (missed)
        text_printf(&text, ", below --min-busbw %g", floor);
    else
        text_printf(&text, ", while two of them give %.2f GB/s", pair);
    trial->least_busbw = fmin(missed ? floor : pair / SLOW_FACTOR, 1.5 * verdict->busbw);
    narrow(trial, &text);
    finding_note(findings, FIND_CLUSTER_BANDWIDTH, missed ? STATUS_FAIL : STATUS_WARN,
                 trial->at_fault < 0 ? MEND_THE_NETWORK : MEND_THE_NODE, "%s", text.data);
}

static void run_allreduce(struct trial *trial, struct findings *findings)
{
    struct multinode_probe *multinode_probe = &trial->multinode_probe;
    AUTO_PROBE_RESULT struct probe_result verdict = cluster_probe(multinode_probe, trial->all);
    if (verdict.status != PROBE_PASSED)
        try_link_interface(trial, &verdict);
    if (verdict.status != PROBE_PASSED && !multinode_probe->through_torch &&
        field_bool(multinode_probe->facts, "torch") && verdict.failure &&
        !strstr(verdict.failure, "wrong sum")) {
        multinode_probe->through_torch = true;
        multinode_probe->through_torch = passes_now(trial, &verdict);
    }
    if (verdict.status == PROBE_PASSED) {
        findings->cluster =
            json_pack("{si sI sf sf sb}", "nodes", trial->all.end, "bytes",
                      (json_int_t)verdict.bytes, "algbw_gbps", verdict.algbw, "busbw_gbps",
                      verdict.busbw, "through_pytorch", multinode_probe->through_torch);
        PASS(findings, CLUSTER_SUMS, "every element is right across %d nodes", trial->all.end);
        check_bandwidth(trial, &verdict, findings);
        return;
    }
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "the all-reduce across %d nodes failed: %.2500s", trial->all.end,
                verdict.failure ? verdict.failure : "");
    /* A job that starts anyway should not wait out further timeouts. */
    if (verdict.status != PROBE_HUNG || field_bool(multinode_probe->facts, "insists"))
        narrow(trial, &text);
    FAULT(findings, CLUSTER_SUMS, trial->at_fault < 0 ? MEND_THE_NETWORK : MEND_THE_NODE, "%s",
          text.data);
    SKIP(findings, CLUSTER_BANDWIDTH, "see cluster.sums");
}

static void check_facts(const json_t *facts, const struct site *site, int nodes,
                        struct findings *findings)
{
    if (*field_text(facts, "faults"))
        FAULT(findings, CLUSTER_NODES, "see the report of each of those nodes", "%s",
              field_text(facts, "faults"));
    else if (site->faults)
        PASS(findings, CLUSTER_NODES, "no finding fails on any of the %d nodes", nodes);
    if (*field_text(facts, "differences"))
        WARN(findings, CLUSTER_MATCH, "use the same image, driver and NCCL settings on every node",
             "%s", field_text(facts, "differences"));
    else
        PASS(findings, CLUSTER_MATCH, "no node differs in its driver, NCCL or NCCL settings");
}

int cluster_check(struct cluster *cluster, const struct site *site, struct findings *findings,
                  struct cluster_result *result, struct error *err)
{
    int nodes = cluster->membership.nodes;
    json_auto_t *facts = cluster_agree(cluster, "facts", cluster_facts(cluster, site), err);
    if (!facts || cluster_choose_interfaces(cluster, site->env, findings, err) < 0)
        return -1;
    check_facts(facts, site, nodes, findings);
    struct trial trial = {
        .multinode_probe = {cluster, site, facts, field_bool(facts, "needs_torch"), 0, err},
        .all = {0, nodes, -1},
        .at_fault = -1};
    AUTO_FREE char *lacking =
        xformat("no idle GPU has passed its own check on %s", field_text(facts, "lacking"));
    double began = loop_now();
    if (nodes > 1 && !*field_text(facts, "lacking"))
        run_allreduce(&trial, findings);
    findings->items[FIND_CLUSTER_SUMS].seconds = loop_now() - began;
    findings_skip(findings, FIND_CLUSTER_SUMS, FIND_CLUSTER_BANDWIDTH,
                  nodes > 1 ? lacking : "there is only one node");
    *result = (struct cluster_result){field_bool(facts, "insists"), field_bool(facts, "strict"),
                                      nodes > 1 && field_bool(facts, "needs_sums"), trial.at_fault};
    /* No node ends the job over these findings before every node has them. */
    json_auto_t *done =
        cluster->called_off ? NULL : cluster_agree(cluster, "done", json_object(), err);
    return done ? 0 : -1;
}

void cluster_diagnose(struct cluster *cluster, const struct site *site, struct findings *findings)
{
    struct error err;
    cluster_apply(cluster);
    if (cluster_await_place(cluster, INFINITY, &err) < 0 ||
        cluster_check(cluster, site, findings, &(struct cluster_result){0}, &err) < 0) {
        if (field_int(cluster->client.ending, "exit_code") == 0)
            WARN(findings, CLUSTER_JOIN, "give --nnodes the exact number of nodes",
                 "the others were checked without this node, which came late or was one too many");
        else
            FAULT(findings, CLUSTER_JOIN, "run gpulaunch check with the same options on every node",
                  "%s", err.text);
        findings_skip(findings, FIND_CLUSTER_NODES, FIND_CLUSTER_BANDWIDTH, "see cluster.join");
        return;
    }
    PASS(findings, CLUSTER_JOIN, "%d nodes have met; this is node %d", cluster->membership.nodes,
         cluster->membership.node_rank);
    cluster_idle(cluster, true);
    cluster_verdict(cluster, json_object());
}
