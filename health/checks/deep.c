/* The findings of --deep. */
#include "health/checks/checks.h"

static void check_pairs(struct findings *findings, struct diagnosis *diagnosis,
                        const struct gpu_set *gpus)
{
    AUTO_TEXT struct text matrix = {0};
    json_t *pairs = json_array();
    json_object_set_new(findings->allreduce, "pairs", pairs);
    enum status status = STATUS_PASS;
    struct gpu_set at_fault = {0};
    text_printf(&matrix, "bus bandwidth of each pair, in GB/s\n%6s", "GPU");
    for (size_t j = 0; j + 1 < gpus->count; j++)
        text_printf(&matrix, "%9d", gpus->gpus[j]->index);
    for (size_t i = 1; i < gpus->count; i++) {
        text_printf(&matrix, "\n%6d", gpus->gpus[i]->index);
        for (size_t j = 0; j < i; j++) {
            struct gpu_set pair = {(const struct gpu *[]){gpus->gpus[j], gpus->gpus[i]}, 2};
            AUTO_PROBE_RESULT struct probe_result result =
                diagnosis_probe(diagnosis, &pair, "", PROBE_PLAIN);
            bool passed = result.status == PROBE_PASSED;
            json_array_append_new(pairs,
                                  json_pack("{so so}", "gpus", gpu_set_indices(&pair), "busbw_gbps",
                                            passed ? json_real(result.busbw) : json_null()));
            if (passed) {
                text_printf(&matrix, "%9.2f", result.busbw);
                continue;
            }
            bool untried = result.status == PROBE_INTERRUPTED;
            text_printf(&matrix, "%9s", untried ? "untried" : "FAILED");
            status = untried && status != STATUS_FAIL ? STATUS_WARN : STATUS_FAIL;
            for (size_t k = 0; !untried && k < 2; k++)
                if (gpu_set_position(&at_fault, pair.gpus[k]) < 0)
                    gpu_set_add(&at_fault, pair.gpus[k]);
        }
    }
    struct finding *finding = finding_note(
        findings, FIND_DEEP_PAIRS, status,
        status == STATUS_PASS ? NULL : "check such a pair alone: gpulaunch check --gpus A,B", "%s",
        matrix.data);
    finding->gpus = at_fault;
}

static void check_copies(struct findings *findings, const struct gpu_set *gpus,
                         const struct rank_result *ranks)
{
    double best = 0;
    for (size_t i = 0; i < gpus->count; i++)
        best = fmax(best, ranks[i].to_gpu_gbps);
    for (size_t i = 0; i < gpus->count; i++) {
        AUTO_FREE char *line =
            xformat("%s: %.1f GB/s from the host, %.1f GB/s to it", gpu_label(gpus->gpus[i]).text,
                    ranks[i].to_gpu_gbps, ranks[i].to_host_gbps);
        if (ranks[i].to_gpu_gbps < best / 2)
            gpu_set_add(&WARN(findings, DEEP_COPIES, "see gpu.pcie, and nvidia-smi topo -m",
                              "%s, while another gets %.1f GB/s", line, best)
                             ->gpus,
                        gpus->gpus[i]);
        PASS(findings, DEEP_COPIES, "%s", line);
    }
}

static void check_sustained(struct findings *findings, const struct rank_result *rank)
{
    double kept = rank->last_speed;
    finding_note(findings, FIND_DEEP_SUSTAINED, kept < 0.8 ? STATUS_WARN : STATUS_PASS,
                 kept < 0.8 ? "see gpu.slowdown, and the node's cooling" : NULL,
                 "after %s of all-reduces, the speed is %.0f %% of the best",
                 show_duration(rank->sustained_seconds).text, 100 * kept);
}

void check_deep(struct findings *findings, struct diagnosis *diagnosis, const struct gpu_set *gpus)
{
    AUTO_PROBE_RESULT struct probe_result result = diagnosis_probe(diagnosis, gpus, "", PROBE_DEEP);
    if (result.status != PROBE_PASSED && result.status != PROBE_INTERRUPTED &&
        result.status != PROBE_NO_LIBRARY) {
        FAULT(findings, DEEP_COLLECTIVES, "sudo dmesg | grep -i xid", "%s", result.failure);
    } else if (result.ranks && result.ranks[0].collectives) {
        const char *name;
        json_t *busbw;
        json_object_foreach (result.ranks[0].collectives, name, busbw)
            if (gpus->count > 1)
                PASS(findings, DEEP_COLLECTIVES, "%s: bus bandwidth %.2f GB/s", name,
                     json_number_value(busbw));
        check_copies(findings, gpus, result.ranks);
        check_sustained(findings, &result.ranks[0]);
        check_gpus_under_load(findings, gpus, result.ranks);
    }
    if (gpus->count > 1)
        check_pairs(findings, diagnosis, gpus);
}
