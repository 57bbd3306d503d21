/* The deep.* findings. A part is slow if it falls behind others of its kind, so no table of
 * machines is needed. Only a wrong result, an error or a hang fails. */
#include "health/checks/checks.h"
#include "health/checks/siblings.h"
#include "health/checks/transport.h"

#include <inttypes.h>

/* Of the usual speed of its kind. */
#define LEAST_PAIR 0.8
#define LEAST_PCIE_PAIR 0.6 /* a virtual machine hides which pairs are far apart */
#define LEAST_COPY 0.7      /* and which memory is */
#define LEAST_COMPUTE 0.85  /* healthy GPUs differ by 5 % or more */
#define LEAST_SUSTAINED 0.8 /* of the speed at the start */
/* Of the ports' rate. */
#define LOOPBACK_EFFICIENCY 0.7
#define LEAST_LOOPBACK 0.8 /* of that */
#define LANE_SPEED 0.1     /* GB/s of a PCIe lane in practice; it doubles with each generation */
#define LOOPBACK_BYTES (1LL << 30)

#define THROUGH_NETWORK                                                                            \
    "NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_NVLS_ENABLE=0 NCCL_MNNVL_ENABLE=0"

/* Returns whether the probe has passed. If not, that is the finding `id`. */
static bool has_passed(struct findings *findings, enum finding_id id,
                       const struct probe_result *result)
{
    if (result->status == PROBE_PASSED)
        return true;
    /* All pairs together need more of /dev/shm than an all-reduce does. host.shm judges that. */
    if (!probe_failed(result) || strstr(result->failure, "/dev/shm")) {
        finding_note(findings, id, STATUS_SKIP, NULL, "%s",
                     text_or(result->failure, "time ran out"));
        return false;
    }
    struct finding *finding =
        finding_note(findings, id, STATUS_FAIL, SEE_XIDS, "%s", result->failure);
    if (result->gpu)
        finding_list_gpu(finding, result->gpu);
    if (result->peer) {
        finding_list_gpu(finding, result->peer);
        text_printf(&finding->summary, "\nthe pair is %s", gpu_set_label(&finding->gpus).text);
    }
    return false;
}

/* GPUs for which this is the same should copy at the same speed. */
static struct label slot_of(const struct gpu *gpu)
{
    return make_label("%x %" PRId64 " %" PRId64, text_checksum(gpu->name), gpu->pcie_port_width,
                      gpu->pcie_max_generation);
}

/* Pairs for which this is the same should be equally fast. It is "" where that is unknown: on the
 * boards before Ampere, pairs have two links, one, or a way through a third GPU. */
static struct label kind_of_pair(const struct gpu *one, const struct gpu *other)
{
    int links = check_links_between(one, &(struct gpu_set){&other, 1});
    if (!links && one->capability < 80 && one->nvlinks_active > 0)
        return (struct label){0};
    if (gpu_has_nvlink_to(one, other))
        return make_label("NVLink %d %s", links, one->name);
    return make_label("%s %s %d %d", slot_of(one).text, slot_of(other).text,
                      gpu_pcie_distance(one, other), gpu_has_p2p_to(one, other));
}

static void check_pairs(struct findings *findings, struct rank_results ranks)
{
    AUTO_FREE struct sibling *pairs = xcalloc(ranks.count * ranks.count, sizeof *pairs);
    size_t count = 0;
    json_t *list = json_array();
    json_object_set_new(findings->allreduce, "pairs", list);
    double least = LEAST_PAIR;
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "GB/s each way between each pair\n   GPU");
    FOR_ARRAY (rank, ranks.items, ranks.count - 1)
        text_printf(&text, "%9d", rank->gpu->index);
    FOR_ARRAY (rank, ranks.items + 1, ranks.count - 1) {
        text_printf(&text, "\n%6d", rank->gpu->index);
        for (const struct rank_result *peer = ranks.items; peer < rank; peer++) {
            double gbps =
                json_number_value(json_array_get(rank->pairs, (size_t)(peer - ranks.items)));
            struct label kind = kind_of_pair(peer->gpu, rank->gpu);
            pairs[count++] = (struct sibling){kind, .value = *kind.text ? gbps : -1};
            if (!starts_with(kind.text, "NVLink"))
                least = LEAST_PCIE_PAIR;
            text_printf(&text, "%9.2f", gbps);
            json_array_append_new(list, json_pack("{s[ii] sf}", "gpus", peer->gpu->index,
                                                  rank->gpu->index, "busbw_gbps", gbps));
        }
    }
    siblings_judge(pairs, count, least);
    const struct sibling *pair = pairs;
    uint64_t in_any = 0;
    uint64_t in_all = UINT64_MAX;
    FOR_EACH (rank, ranks) {
        for (const struct rank_result *peer = ranks.items; peer < rank; peer++, pair++) {
            if (!pair->is_behind)
                continue;
            uint64_t both = gpu_bit(rank->gpu) | gpu_bit(peer->gpu);
            in_any |= both;
            in_all &= both;
            text_printf(&text, "\nGPUs %d,%d: %.2f GB/s, while like pairs reach %.2f",
                        peer->gpu->index, rank->gpu->index, pair->value, pair->usual);
        }
    }
    struct finding *finding =
        finding_note(findings, FIND_DEEP_PAIRS, in_any ? STATUS_WARN : STATUS_PASS,
                     "see gpu.nvlink, gpu.pcie and nvidia-smi topo -m", "%s", text.data);
    /* A GPU that is in every slow pair is named alone. */
    FOR_EACH (rank, ranks)
        if (gpu_bit(rank->gpu) & (in_any & in_all ? in_all : in_any))
            finding_list_gpu(finding, rank->gpu);
}

static void check_copies(struct findings *findings, struct rank_results ranks)
{
    AUTO_FREE struct sibling *copies = xcalloc(ranks.count, sizeof *copies);
    FOR_EACH (rank, ranks)
        copies[rank - ranks.items] =
            (struct sibling){make_label("%s %d", slot_of(rank->gpu).text, rank->copies_are_near),
                             .value = fmin(rank->to_gpu_gbps, rank->to_host_gbps)};
    siblings_judge(copies, ranks.count, LEAST_COPY);
    FOR_EACH (rank, ranks) {
        struct sibling copy = copies[rank - ranks.items];
        struct label line = make_label("%.1f GB/s from the host, %.1f GB/s to it",
                                       rank->to_gpu_gbps, rank->to_host_gbps);
        if (copy.is_behind)
            ON_GPU(WARN, findings, DEEP_COPIES, rank->gpu, "see gpu.pcie, and nvidia-smi topo -m",
                   "%s, while like GPUs reach %.1f both ways", line.text, copy.usual);
        ON_GPU(PASS, findings, DEEP_COPIES, rank->gpu, NULL, "%s", line.text);
    }
}

static void check_links(struct findings *findings, struct diagnosis *diagnosis)
{
    AUTO_PROBE_RESULT struct probe_result result =
        diagnosis_probe(diagnosis, &diagnosis->plan.gpus, "", PROBE_DEEP);
    enum finding_id id = FIND_DEEP_COLLECTIVES;
    if (result.stage >= STAGE_PAIRS)
        id = result.stage == STAGE_PAIRS ? FIND_DEEP_PAIRS : FIND_DEEP_COPIES;
    if (!has_passed(findings, id, &result)) {
        findings_skip(findings, "deep.collectives deep.pairs deep.copies",
                      make_label("see %s", finding_ids[id]).text);
        return;
    }
    check_copies(findings, result.ranks);
    if (result.ranks.count == 1)
        return;
    const char *name;
    json_t *busbw;
    json_object_foreach (result.ranks.items->collectives, name, busbw)
        PASS(findings, DEEP_COLLECTIVES, "%s: bus bandwidth %.2f GB/s", name,
             json_number_value(busbw));
    check_pairs(findings, result.ranks);
}

/* Returns "790.0 TFLOPS, 1700 MHz, 72 C, power limit 400 W (lowered from 700)". */
static char *describe_load(const struct rank_result *rank)
{
    struct text text = {0};
    text_printf(&text, "%.1f TFLOPS", rank->tflops);
    if (rank->clock_mhz > 0)
        text_printf(&text, ", %" PRId64 " MHz", rank->clock_mhz);
    if (rank->celsius > 0)
        text_printf(&text, ", %" PRId64 " C", rank->celsius);
    if (rank->power_limit_mw > 0)
        text_printf(&text, ", power limit %" PRId64 " W", rank->power_limit_mw / 1000);
    if (rank->power_limit_mw > 0 && rank->power_limit_mw < rank->default_power_mw)
        text_printf(&text, " (lowered from %" PRId64 ")", rank->default_power_mw / 1000);
    return text.data;
}

static void judge_load(struct findings *findings, const struct rank_result *rank,
                       const struct sibling *speed)
{
    const struct gpu *gpu = rank->gpu;
    const char *remove = "remove it from --gpus, and have it tested or replaced; " SEE_XIDS;
    const char *cooling =
        "see gpu.slowdown, and nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER,CLOCK";
    AUTO_FREE char *readings = describe_load(rank);
    check_slowdown(findings, gpu, rank->slowdown);
    if (*rank->wrong) {
        ON_GPU(FAIL, findings, DEEP_COMPUTE, gpu, remove,
               "after %.0f s of load, a product was wrong in %s", rank->seconds, rank->wrong);
        return;
    }
    if (rank->new_ecc_errors > 0)
        ON_GPU(FAIL, findings, DEEP_COMPUTE, gpu, remove, "uncorrected memory errors under load");
    if (rank->xid >= 0)
        ON_GPU(WARN, findings, DEEP_COMPUTE, gpu, SEE_XIDS,
               "the driver reported Xid %" PRId64 " under load", rank->xid);
    if (speed->is_behind)
        ON_GPU(WARN, findings, DEEP_COMPUTE, gpu, cooling, "%s, while like GPUs reach %.1f TFLOPS",
               readings, speed->usual);
    ON_GPU(PASS, findings, DEEP_COMPUTE, gpu, NULL, "%" PRId64 " products agreed; %s",
           rank->products, readings);
    double kept = rank->tflops / rank->first_tflops;
    AUTO_FREE char *line =
        xformat("after %.0f s of load, the speed is %.0f %% of that at the start", rank->seconds,
                100 * kept);
    if (kept < LEAST_SUSTAINED)
        ON_GPU(WARN, findings, DEEP_SUSTAINED, gpu, cooling, "%s; %s", line, readings);
    ON_GPU(PASS, findings, DEEP_SUSTAINED, gpu, NULL, "%s", line);
}

static void check_load(struct findings *findings, struct diagnosis *diagnosis,
                       const struct gpu_set *all)
{
    AUTO_GPU_SET struct gpu_set gpus = {0};
    FOR_EACH (gpu, *all)
        if (!gpu_is_busy(*gpu)) /* even with --force-check */
            gpu_set_add(&gpus, *gpu);
    if (!gpus.count) {
        SKIP(findings, DEEP_COMPUTE, "no GPU is idle");
        return;
    }
    AUTO_PROBE_RESULT struct probe_result result =
        diagnosis_probe(diagnosis, &gpus, "", PROBE_LOAD);
    /* Where only PyTorch's probe has passed, the CUDA runtime that we found may not work. */
    if (diagnosis->plan.python && result.status == PROBE_ERROR && result.stage <= STAGE_DEVICE)
        result.status = PROBE_NO_LIBRARY;
    if (!has_passed(findings, FIND_DEEP_COMPUTE, &result))
        return;
    AUTO_FREE struct sibling *speeds = xcalloc(result.ranks.count, sizeof *speeds);
    double slowest = INFINITY;
    FOR_EACH (rank, result.ranks) {
        double tflops = *rank->wrong ? -1 : rank->tflops;
        speeds[rank - result.ranks.items] =
            (struct sibling){make_label("%s", rank->gpu->name), .value = tflops};
        slowest = fmin(slowest, tflops);
    }
    json_object_set_new(findings->allreduce, "tflops",
                        slowest < 0 ? json_null() : json_real(slowest));
    siblings_judge(speeds, result.ranks.count, LEAST_COMPUTE);
    FOR_EACH (rank, result.ranks)
        judge_load(findings, rank, &speeds[rank - result.ranks.items]);
}

/* The GB/s that ports of this rate should give. It is 0 for GPUs on PCIe without GPUDirect RDMA,
 * where the host's memory is the limit. */
static double typical_loopback(const struct gpu_set *gpus, const struct probe_result *result,
                               struct rdma_use ports)
{
    const struct gpu *gpu = gpus->items[0];
    if (result->bytes < PROBE_BYTES ||
        (!strstr(result->log, GPUDIRECT_IN_LOG) && gpu->nvlinks_active <= 0))
        return 0;
    double speed = ports.rate / 8.0 / ports.count;
    if (gpu->pcie_max_width > 0 && gpu->pcie_max_generation > 0)
        speed = fmin(
            speed, ldexp(LANE_SPEED * (double)gpu->pcie_max_width, (int)gpu->pcie_max_generation));
    /* A transport is such as NET/IB/3/GDRDMA. Several GPUs may share that device. */
    AUTO_STRV struct strv transports = strv_split(result->transports, " ");
    AUTO_NUMBERS struct numbers devices = {0};
    FOR_EACH (transport, transports) {
        int device = (int)MAX(number_after(after_prefix(*transport, "NET/"), "/"), 0);
        if (!numbers_has(&devices, device))
            numbers_add(&devices, device);
    }
    return LOOPBACK_EFFICIENCY * speed * fmin(1, (double)devices.count / (double)gpus->count);
}

/* An error or a hang only warns, since ports on separate rails may have no route to each other. */
static void check_loopback(struct findings *findings, struct diagnosis own,
                           const struct gpu_set *gpus, struct rdma_use ports)
{
    own.plan.bytes = LOOPBACK_BYTES;
    own.plan.verify_timeout = FIRST_ALLREDUCE_TIMEOUT;
    own.plan.settings = &(struct nccl_settings){0}; /* so its log is read, whatever they say */
    AUTO_PROBE_RESULT struct probe_result result =
        diagnosis_probe(&own, gpus, THROUGH_NETWORK, PROBE_PLAIN);
    double typical = typical_loopback(gpus, &result, ports);
    struct tcp_reason tcp = transport_tcp_reason(&result, &ports);
    if (tcp.why) {
        WARN(findings, DEEP_LOOPBACK, tcp.fix, "NCCL uses TCP, although an RDMA port is active: %s",
             tcp.why);
        return;
    }
    if (result.busbw < LEAST_LOOPBACK * typical)
        probe_confirm(&result, diagnosis_probe(&own, gpus, THROUGH_NETWORK, PROBE_PLAIN), true);
    if (result.status == PROBE_ERROR || result.status == PROBE_HUNG) {
        WARN(findings, DEEP_LOOPBACK,
             "see host.infiniband and host.memlock; ports on separate rails may have no route to "
             "each other",
             "%s", result.failure);
        return;
    }
    if (!has_passed(findings, FIND_DEEP_LOOPBACK, &result))
        return;
    bool is_direct = strstr(result.log, GPUDIRECT_IN_LOG);
    AUTO_FREE char *line =
        xformat("bus bandwidth %.2f GB/s at %s through %s%s", result.busbw,
                show_size((uint64_t)result.bytes).text, text_or(result.network.text, "the network"),
                is_direct ? ", with GPUDirect RDMA" : "");
    if (result.busbw < LEAST_LOOPBACK * typical)
        WARN(findings, DEEP_LOOPBACK,
             is_direct ? "see host.infiniband, host.acs and gpu.pcie"
                       : "for GPUDirect RDMA, load nvidia-peermem, or use the open kernel modules",
             "%s, below the %.0f GB/s that such ports give", line, typical);
    PASS(findings, DEEP_LOOPBACK, "%s", line);
}

void check_deep(struct findings *findings, struct diagnosis *diagnosis,
                const struct rdma_ports *ports)
{
    const struct gpu_set *gpus = &diagnosis->plan.gpus;
    if (!diagnosis->plan.python)
        check_links(findings, diagnosis);
    struct rdma_use use = rdma_ports_use(ports, diagnosis->plan.settings);
    if (use.count > 0 && gpus->count > 1)
        check_loopback(findings, *diagnosis, gpus, use);
    else
        SKIP(findings, DEEP_LOOPBACK, "needs two GPUs, and an active RDMA port that NCCL may use");
    check_load(findings, diagnosis, gpus);
    findings_skip(findings, "deep.sustained", "see deep.compute");
}
