/* The findings that come from running NCCL on this node: allreduce.*, gpu.pcie and NCCL's own. */
#include "health/checks/checks.h"

#define MIN_BANDWIDTH_BYTES (64LL << 20) /* below this, latency limits the bandwidth */
#define NVLINK_EFFICIENCY 0.75 /* of NCCL's figure; all published results at 256 MiB reach it */
#define PCIE_LANE_SPEED (0.75 / 16) /* GB/s of an all-reduce; it doubles with each generation */
#define FASTEST_PCIE 22             /* between CPU sockets, no generation does better */
/* Of the bandwidth that the links should give. Healthy machines differ widely on PCIe. */
#define LEAST_ON_NVLINK 0.8
#define LEAST_OTHERWISE 0.5
/* A subset is not at fault above this multiple of the whole's bandwidth. */
#define SLOW_SUBSET 1.5
#define LEAST_GENERATION 3 /* of PCIe, where only the card's own limit is known */

/* NCCL's own figures, in GB/s, from its graph/topo.h. */
static double nvlink_speed(int64_t capability)
{
    if (capability >= 100)
        return 40;
    if (capability == 86 || capability == 75)
        return 12;
    return capability >= 70 ? 20 : 18;
}

int check_links_between(const struct gpu *gpu, const struct gpu_set *peers)
{
    int links = 0;
    FOR_EACH (end, gpu->nvlink_ends) {
        links += same_text(*end, "switch");
        FOR_EACH (peer, *peers)
            links += **end && same_bus_id(*end, (*peer)->bus_id);
    }
    return links;
}

/* How many of its links carry an all-reduce on `gpus`. */
static double links_into(const struct gpu_set *gpus, const struct gpu *gpu)
{
    int links = check_links_between(gpu, gpus);
    if (links)
        return links;
    /* An old driver or a virtual machine does not say where they lead. They are shared between its
     * peers, and a board has at least three, even if we are shown fewer. */
    uint64_t peers = (uint64_t)gpu->nvlink_peers & ~gpu_bit(gpu);
    return (double)gpu->nvlink_ends.count * (double)(gpus->count - 1) /
           fmax(3, __builtin_popcountll(peers));
}

double check_least_busbw(const struct gpu_set *gpus, const struct probe_result *result,
                         struct text *why)
{
    if (gpus->count < 2 || result->bytes < MIN_BANDWIDTH_BYTES)
        return 0;
    bool all_linked = true;
    double nvlink = INFINITY;
    double pcie = FASTEST_PCIE;
    for (size_t i = 0; i < gpus->count; i++) {
        const struct gpu *gpu = gpus->items[i];
        FOR_ARRAY (other, gpus->items, i)
            all_linked &= gpu_has_nvlink_to(gpu, *other);
        nvlink =
            fmin(nvlink, NVLINK_EFFICIENCY * links_into(gpus, gpu) * nvlink_speed(gpu->capability));
        int64_t generation = gpu->pcie_max_generation;
        int64_t width = result->ranks.items[i].pcie_width;
        if (width <= 0) /* a launch does not read it */
            width = MIN(gpu->pcie_port_width, gpu->pcie_max_width);
        if (generation > 0 && generation < 16 && width > 0)
            pcie = fmin(pcie, PCIE_LANE_SPEED * (double)(width << generation));
        else
            pcie = 0;
    }
    double typical = all_linked ? nvlink : pcie;
    text_printf(why, "below the %.0f GB/s or more that such %s links give", typical,
                all_linked ? "NVLink" : "PCIe");
    /* Two GPUs reach less: 116 GB/s has been published for a bridged pair of H100. */
    bool is_well_known = all_linked && gpus->count > 2 && result->bytes >= PROBE_BYTES;
    return typical * (is_well_known ? LEAST_ON_NVLINK : LEAST_OTHERWISE);
}

/* `why` and `least` are those of check_least_busbw. */
static void check_bandwidth(struct findings *findings, struct diagnosis *diagnosis,
                            const struct probe_result *result, double least, const char *why,
                            double floor)
{
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "bus bandwidth %.2f GB/s at %s", result->busbw,
                show_size((uint64_t)result->bytes).text);
    enum status status = STATUS_PASS;
    if (result->busbw < floor) {
        status = STATUS_FAIL;
        least = floor;
        text_printf(&text, ", below --min-busbw %g", floor);
    } else if (result->busbw < least) {
        status = STATUS_WARN;
        text_printf(&text, ", %s", why);
    }
    struct gpu_set slow = {0};
    if (status != STATUS_PASS)
        slow = diagnosis_narrow(diagnosis, &diagnosis->plan.gpus,
                                fmin(least, SLOW_SUBSET * result->busbw), &text);
    text_printf(&text, "\n      size         time   algbw GB/s   busbw GB/s");
    size_t i;
    const json_t *row;
    json_array_foreach (json_object_get(findings->allreduce, "sizes"), i, row)
        text_printf(&text, "\n%10s %9.1f us %12.2f %12.2f",
                    show_size((uint64_t)field_int(row, "bytes")).text,
                    field_number(row, "seconds") * 1e6, field_number(row, "algbw_gbps"),
                    field_number(row, "busbw_gbps"));
    finding_note(findings, FIND_ALLREDUCE_BANDWIDTH, status,
                 "nvidia-smi topo -m; see also allreduce.transport, gpu.pcie, gpu.nvlink and "
                 "settings.nccl",
                 "%s", text.data)
        ->gpus = slow;
}

static void check_transport(struct findings *findings, const struct probe_plan *plan,
                            const struct probe_result *result)
{
    AUTO_STRV struct strv facts = probe_facts(plan);
    AUTO_FREE char *fix =
        advice_fill("[NCCL_P2P_DISABLE !NCCL_P2P_DISABLE=0] export NCCL_P2P_DISABLE=0; "
                    "[NCCL_SHM_DISABLE !NCCL_SHM_DISABLE=0] export NCCL_SHM_DISABLE=0; "
                    "see settings.nccl and host.shm",
                    &facts);
    bool has_nvls = strstr(result->log, "NVLS multicast support is available");
    if (strstr(result->transports, "NET/Socket"))
        WARN(findings, ALLREDUCE_TRANSPORT, fix, "%s: GPUs of one node communicate through TCP",
             result->transports);
    if (*result->transports)
        PASS(findings, ALLREDUCE_TRANSPORT, "%s%s", result->transports,
             has_nvls ? "; NVLS is available" : "");
    SKIP(findings, ALLREDUCE_TRANSPORT, "NCCL's log did not name it");
}

static struct label show_link(json_int_t generation, json_int_t lanes)
{
    if (generation <= 0)
        return make_label("x%lld", lanes);
    return make_label("generation %lld x%lld", generation, lanes);
}

/* Uses the link under load, because an idle GPU narrows and slows it to save power. Many slots and
 * cloud machines give less than the card could use, by design. So the limit is the port's, and if
 * that is unknown, the best link of the same model. */
static void check_pcie(struct findings *findings, struct rank_results ranks,
                       const struct rank_result *link)
{
    const struct gpu *gpu = link->gpu;
    int64_t lanes = 0;
    int64_t generation = LEAST_GENERATION;
    FOR_EACH (other, ranks) {
        if (same_text(other->gpu->name, gpu->name)) {
            lanes = MAX(lanes, other->pcie_width);
            generation = MAX(generation, other->pcie_generation);
        }
    }
    if (gpu->pcie_port_width > 0)
        lanes = gpu->pcie_port_width;
    if (gpu->pcie_port_generation > 0)
        generation = gpu->pcie_port_generation;
    lanes = MIN(lanes, gpu->pcie_max_width);
    generation = MIN(generation, gpu->pcie_max_generation);
    struct label seen = show_link(link->pcie_generation, link->pcie_width);
    if (gpu->numa_node)
        SKIP(findings, GPU_PCIE, "these GPUs reach the CPU through NVLink");
    else if (link->pcie_width <= 0 || lanes <= 0)
        return;
    else if (link->pcie_width < lanes ||
             (link->pcie_generation > 0 && link->pcie_generation < generation))
        ON_GPU(WARN, findings, GPU_PCIE, gpu,
               "reseat the card or its riser, and look at the slot's settings in the BIOS",
               "the link is %s under load, and should reach %s", seen.text,
               show_link(generation, lanes).text);
    else
        PASS(findings, GPU_PCIE, "%s under load", seen.text);
}

/* NCCL tags as [INFO] both faults and what it could not test, so its words decide. They are those
 * of NCCL 2.32. */
static void check_diagnostics(struct findings *findings, const char *report)
{
    const char *faults =
        "p2p: only|write mismatch|read mismatch|recommends resetting|Fabric Manager documentation|"
        "inconsistent link speeds|rdma_topo check: failed";
    if (!report)
        SKIP(findings, SOFTWARE_DIAGNOSTICS,
             "NCCL gave no report; it has diagnostics from 2.31 on");
    else
        finding_note(findings, FIND_SOFTWARE_DIAGNOSTICS,
                     contains_any(report, faults) ? STATUS_WARN : STATUS_PASS,
                     "follow NCCL's [INFO] lines, and see sudo dmesg | grep -i xid", "%s", report);
}

/* The first two are faults of the whole node, which NVML may not show. */
static void check_failure(struct findings *findings, struct diagnosis *diagnosis,
                          const struct probe_result *result)
{
    const struct gpu_set *gpus = &diagnosis->plan.gpus;
    if (strstr(result->failure, "system not yet initialized")) {
        FAULT(findings, DRIVER_FABRIC, FABRIC_FIX, "%s", result->failure);
        return;
    }
    if (contains_any(result->failure, "nvmlDeviceGetHandleByIndex|nvmlDeviceGetP2PStatus")) {
        FAULT(findings, GPU_LOST, LOST_FIX,
              "NCCL opens every GPU of the node, and one does not answer: %s", result->failure);
        return;
    }
    AUTO_TEXT struct text text = {0};
    AUTO_TEXT struct text fix = {0};
    text_printf(&text, "%s", result->failure);
    struct gpu_set at_fault = diagnosis_narrow(diagnosis, gpus, 0, &text);
    diagnosis->direct_p2p = findings->items[FIND_HOST_ACS].status == STATUS_PASS &&
                            findings->items[FIND_HOST_IOMMU].status == STATUS_PASS;
    AUTO_FREE char *variables = workaround_find(diagnosis, result, &fix);
    AUTO_ADVICE struct advice advice = probe_advice(&diagnosis->plan, result->failure);
    if (!variables) {
        if (*advice.cause)
            text_printf(&text, "\n%s", advice.cause);
        const char *last_resort = at_fault.count < gpus->count
                                      ? "remove the faulty GPUs from --gpus, and see " SEE_XIDS
                                      : "see " SEE_XIDS;
        text_item(&fix, "\n", "%s", text_or(advice.next_step, last_resort));
    }
    FAULT(findings, ALLREDUCE_SUMS, fix.data, "%s", text.data)->gpus = at_fault;
    findings_skip(findings, "allreduce.", "see allreduce.sums");
}

void check_allreduce(struct findings *findings, struct diagnosis *diagnosis,
                     struct probe_result *result, double floor)
{
    const struct gpu_set *gpus = &diagnosis->plan.gpus;
    check_diagnostics(findings, result->diagnostics.data);
    AUTO_TEXT struct text why = {0};
    double least = check_least_busbw(gpus, result, &why);
    if (result->busbw > 0 && result->busbw < fmax(least, floor))
        probe_confirm(result, diagnosis_probe(diagnosis, gpus, "", PROBE_TABLE), false);
    if (result->status != PROBE_PASSED) {
        check_failure(findings, diagnosis, result);
        findings_skip(findings, "allreduce.", "NCCL cannot start on this node");
        return;
    }
    findings->allreduce = probe_summary(&diagnosis->plan, result);
    /* Wrong sums are intermittent, so one pass proves nothing. */
    if (result->had_wrong_sum)
        FAULT(findings, ALLREDUCE_SUMS, SEE_XIDS "; then check each GPU alone, several times",
              "it passes through PyTorch, but in our own probe %s", result->failure);
    if (result->failure)
        WARN(findings, ALLREDUCE_SUMS, "look at software.nccl and software.cudart",
             "it passes through PyTorch, but in our own probe %s", result->failure);
    PASS(findings, ALLREDUCE_SUMS, "every element of %s is right on %s",
         show_size((uint64_t)result->bytes).text, gpu_set_label(gpus).text);
    FOR_EACH (rank, result->ranks) {
        finding_list_gpu(&findings->items[FIND_ALLREDUCE_SUMS], rank->gpu);
        check_pcie(findings, result->ranks, rank);
        check_slowdown(findings, rank->gpu, rank->slowdown);
    }
    if (gpus->count > 1) {
        check_transport(findings, &diagnosis->plan, result);
        check_bandwidth(findings, diagnosis, result, least, why.data, floor);
    }
    findings_skip(findings, "allreduce.", "one GPU has no bus bandwidth");
}
