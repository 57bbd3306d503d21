#include "health/probe/probe.h"

struct libraries libraries_from_json(json_t *document)
{
#define LIBRARY(member) FIELD(libraries, member)
    static const struct field fields[] = {
        LIBRARY(python),       LIBRARY(python_version), LIBRARY(torch),   LIBRARY(torch_version),
        LIBRARY(cuda_version), LIBRARY(nccl),           LIBRARY(cudart),  LIBRARY(cublas),
        LIBRARY(nccl_wanted),  LIBRARY(nccl_built_in),  LIBRARY(problem), {0}};
    struct libraries libraries = {.document = document};
    fields_read(&libraries, fields, document);
    return libraries;
}

#define RESULT(member) FIELD(rank_result, member)
/* clang-format off */
const struct field rank_result_fields[] = {
    RESULT(bytes), RESULT(seconds), RESULT(nccl_version), RESULT(nccl), RESULT(cudart),
    RESULT(sizes), RESULT(slowdown), RESULT(pcie_width), RESULT(pcie_generation),
    RESULT(collectives), RESULT(pairs), RESULT(to_gpu_gbps), RESULT(to_host_gbps),
    RESULT(copies_are_near), RESULT(products), RESULT(wrong), RESULT(first_tflops), RESULT(tflops),
    RESULT(clock_mhz), RESULT(celsius), RESULT(power_limit_mw), RESULT(default_power_mw),
    RESULT(new_ecc_errors), RESULT(xid), {0}};
/* clang-format on */

bool probe_failed(const struct probe_result *result)
{
    return result->status == PROBE_ERROR || result->status == PROBE_WRONG_SUM ||
           result->status == PROBE_HUNG;
}

bool probe_hung_in_first_allreduce(const struct probe_result *result)
{
    return result->status == PROBE_HUNG && result->stage == STAGE_VERIFY;
}

static json_t *size_row(json_int_t bytes, double seconds, const struct probe_result *result)
{
    double algbw = (double)bytes / seconds / 1e9;
    return json_pack("{sI sf sf sf}", "bytes", bytes, "seconds", seconds, "algbw_gbps", algbw,
                     "busbw_gbps", algbw * result->busbw / result->algbw);
}

json_t *probe_summary(const struct probe_plan *plan, const struct probe_result *result)
{
    const struct rank_result *first = result->ranks.items;
    /* One rank's all-reduce is a copy inside the card, and says nothing of any link. */
    bool has_links = result->busbw > 0;
    json_t *summary = json_pack("{so sI sn sn ss sO? sO? sb}", "gpus", gpu_set_indices(&plan->gpus),
                                "bytes", (json_int_t)result->bytes, "algbw_gbps", "busbw_gbps",
                                "nccl_version", first->nccl_version, "nccl", first->nccl, "cudart",
                                first->cudart, "through_pytorch", plan->python != NULL);
    if (has_links)
        fields_add(summary,
                   json_pack("{sf sf}", "algbw_gbps", result->algbw, "busbw_gbps", result->busbw));
    if (!has_links || plan->depth != PROBE_TABLE)
        return summary;
    json_t *rows = json_array();
    size_t i;
    const json_t *size;
    json_array_foreach (first->sizes, i, size)
        json_array_append_new(
            rows, size_row(field_int(size, "bytes"), field_number(size, "seconds"), result));
    json_array_append_new(rows, size_row(first->bytes, first->seconds, result));
    json_object_set_new(summary, "sizes", rows);
    return summary;
}

bool probe_confirm(struct probe_result *slow, struct probe_result again, bool must_pass)
{
    bool has_passed = again.status == PROBE_PASSED;
    if (has_passed) { /* it keeps why it went through PyTorch */
        set_text(&again.failure, slow->failure);
        again.had_wrong_sum = slow->had_wrong_sum;
    }
    if (has_passed ? again.busbw > slow->busbw : must_pass || again.status == PROBE_WRONG_SUM)
        probe_replace(slow, again);
    else
        probe_result_free(&again);
    return has_passed;
}

void probe_replace(struct probe_result *result, struct probe_result other)
{
    probe_result_free(result);
    *result = other;
}

void probe_result_free(struct probe_result *result)
{
    free(result->failure);
    free(result->transports);
    free(result->log);
    text_free(&result->diagnostics);
    free(result->ranks.items);
    json_decref(result->documents);
}
