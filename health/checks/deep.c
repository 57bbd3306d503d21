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
static char *kind_of_pair(const struct gpu *one, const struct gpu *other)
{
    int links = check_links_between(one, &(struct gpu_set){&other, 1});
    if (!links && one->capability < 80 && one->nvlinks_active > 0)
        return xstrdup("");
    if (gpu_has_nvlink_to(one, other))
        return xformat("NVLink %d %s", links, one->name);
    return xformat("%s %s %d %d", slot_of(one).text, slot_of(other).text,
                   gpu_pcie_distance(one, other), gpu_has_p2p_to(one, other));
}

static void check_pairs(struct findings *findings, const struct gpu_set *gpus,
                        const struct rank_result *ranks)
{
    AUTO_STRV struct strv kinds = {0};
    AUTO_FREE struct sibling *pairs = xcalloc(gpus->count * gpus->count, sizeof *pairs);
    json_t *list = json_array();
    json_object_set_new(findings->allreduce, "pairs", list);
    double least = LEAST_PAIR;
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "GB/s each way between each pair\n%6s", "GPU");
    for (size_t i = 1; i < gpus->count; i++)
        text_printf(&text, "%9d", gpus->items[i - 1]->index);
    for (size_t i = 1; i < gpus->count; i++) {
        text_printf(&text, "\n%6d", gpus->items[i]->index);
        for (size_t j = 0; j < i; j++) {
            double gbps = json_number_value(json_array_get(ranks[i].pairs, j));
            char *kind = kind_of_pair(gpus->items[j], gpus->items[i]);
            pairs[kinds.count] = (struct sibling){.kind = kind, .value = *kind ? gbps : -1};
            strv_take(&kinds, kind);
            if (!starts_with(kind, "NVLink"))
                least = LEAST_PCIE_PAIR;
            text_printf(&text, "%9.2f", gbps);
            json_array_append_new(list, json_pack("{s[ii] sf}", "gpus", gpus->items[j]->index,
                                                  gpus->items[i]->index, "busbw_gbps", gbps));
        }
    }
    siblings_judge(pairs, kinds.count, least);
    const struct sibling *pair = pairs;
    uint64_t in_any = 0;
    uint64_t in_all = UINT64_MAX;
    FOR_EACH (one, *gpus) {
        for (const struct gpu **other = gpus->items; other < one; other++, pair++) {
            if (!pair->is_behind)
                continue;
            uint64_t both = gpu_bit(*one) | gpu_bit(*other);
            in_any |= both;
            in_all &= both;
            text_printf(&text, "\nGPUs %d,%d: %.2f GB/s, while like pairs reach %.2f",
                        (*other)->index, (*one)->index, pair->value, pair->usual);
        }
    }
    struct finding *finding =
        finding_note(findings, FIND_DEEP_PAIRS, in_any ? STATUS_WARN : STATUS_PASS,
                     "see gpu.nvlink, gpu.pcie and nvidia-smi topo -m", "%s", text.data);
    /* A GPU that is in every slow pair is named alone. */
    FOR_EACH (gpu, *gpus)
        if (gpu_bit(*gpu) & in_any & (in_all ? in_all : in_any))
            finding_list_gpu(finding, *gpu);
}

static void check_copies(struct findings *findings, const struct gpu_set *gpus,
                         const struct rank_result *ranks)
{
    AUTO_STRV struct strv kinds = {0};
    AUTO_FREE struct sibling *copies = xcalloc(gpus->count, sizeof *copies);
    for (size_t i = 0; i < gpus->count; i++) {
        strv_addf(&kinds, "%s %d", slot_of(gpus->items[i]).text, ranks[i].copies_are_near);
        copies[i] = (struct sibling){.kind = kinds.items[i],
                                     .value = fmin(ranks[i].to_gpu_gbps, ranks[i].to_host_gbps)};
    }
    siblings_judge(copies, gpus->count, LEAST_COPY);
    for (size_t i = 0; i < gpus->count; i++) {
        struct label line = make_label("%.1f GB/s from the host, %.1f GB/s to it",
                                       ranks[i].to_gpu_gbps, ranks[i].to_host_gbps);
        if (copies[i].is_behind)
            ON_GPU(WARN, findings, DEEP_COPIES, gpus->items[i],
                   "see gpu.pcie, and nvidia-smi topo -m",
                   "%s, while like GPUs reach %.1f both ways", line.text, copies[i].usual);
        ON_GPU(PASS, findings, DEEP_COPIES, gpus->items[i], NULL, "%s", line.text);
    }
}

static void check_links(struct findings *findings, struct diagnosis *diagnosis,
                        const struct gpu_set *gpus)
{
    AUTO_PROBE_RESULT struct probe_result result = diagnosis_probe(diagnosis, gpus, "", PROBE_DEEP);
    enum finding_id id = FIND_DEEP_COLLECTIVES;
    if (result.stage >= STAGE_PAIRS)
        id = result.stage == STAGE_PAIRS ? FIND_DEEP_PAIRS : FIND_DEEP_COPIES;
    if (!has_passed(findings, id, &result)) {
        findings_skip(findings, "deep.collectives deep.pairs deep.copies",
                      make_label("see %s", finding_ids[id]).text);
        return;
    }
    check_copies(findings, gpus, result.ranks);
    if (gpus->count == 1)
        return;
    const char *name;
    json_t *busbw;
    json_object_foreach (result.ranks[0].collectives, name, busbw)
        PASS(findings, DEEP_COLLECTIVES, "%s: bus bandwidth %.2f GB/s", name,
             json_number_value(busbw));
    check_pairs(findings, gpus, result.ranks);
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

static void judge_load(struct findings *findings, const struct gpu *gpu,
                       const struct rank_result *rank, const struct sibling *speed)
{
    const char *remove = "remove it from --gpus, and have it tested or replaced; " SEE_XIDS;
    const char *cooling =
        "see gpu.slowdown, and nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER,CLOCK";
    AUTO_FREE char *readings = describe_load(rank);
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
    AUTO_FREE struct sibling *speeds = xcalloc(gpus.count, sizeof *speeds);
    double slowest = INFINITY;
    for (size_t i = 0; i < gpus.count; i++) {
        double tflops = *result.ranks[i].wrong ? -1 : result.ranks[i].tflops;
        speeds[i] = (struct sibling){.kind = gpus.items[i]->name, .value = tflops};
        slowest = fmin(slowest, tflops);
    }
    json_object_set_new(findings->allreduce, "tflops",
                        slowest < 0 ? json_null() : json_real(slowest));
    siblings_judge(speeds, gpus.count, LEAST_COMPUTE);
    check_gpus_under_load(findings, &gpus, result.ranks);
    for (size_t i = 0; i < gpus.count; i++)
        judge_load(findings, gpus.items[i], &result.ranks[i], &speeds[i]);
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
        check_links(findings, diagnosis, gpus);
    struct rdma_use use = rdma_ports_use(ports, diagnosis->plan.settings);
    if (use.count > 0 && gpus->count > 1)
        check_loopback(findings, *diagnosis, gpus, use);
    else
        SKIP(findings, DEEP_LOOPBACK, "needs two GPUs, and an active RDMA port that NCCL may use");
    check_load(findings, diagnosis, gpus);
    findings_skip(findings, "deep.sustained", "see deep.compute");
}
