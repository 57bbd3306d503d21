#include "launcher/check/allreduce.h"

#include "base/clock.h"
#include "launcher/check/probe_run.h"
#include "launcher/gpus/query.h"
#include "launcher/process/loop.h"

/* Less than ten, since ending a probe takes time too. */
#define TIMEOUTS_IN_ALL 9.5

void allreduce_choose_libraries(struct probe_plan *plan, const struct check_config *config,
                                const json_t *libraries)
{
    plan->nccl = config->nccl_lib ? config->nccl_lib : field_text(libraries, "nccl");
    plan->cudart = config->cudart_lib ? config->cudart_lib : field_text(libraries, "cudart");
}

static struct probe_result run_until_not_killed(const struct probe_plan *plan)
{
    for (int restarts = 0;; restarts++) {
        struct probe_result verdict = probe_run(plan);
        if (!verdict.killed || !allreduce_failed(&verdict) || restarts == HELPER_RESTARTS ||
            allreduce_gpus_taken(plan))
            return verdict;
        probe_result_free(&verdict);
    }
}

struct probe_result allreduce_run_again(const struct probe_plan *plan)
{
    if (allreduce_gpus_taken(plan))
        return (struct probe_result){.status = PROBE_INTERRUPTED,
                                     .failure = xstrdup("someone took a GPU")};
    return run_until_not_killed(plan);
}

bool allreduce_torch_has_nccl(const json_t *libraries)
{
    return field_bool(libraries, "nccl_built_in") || *field_text(libraries, "nccl");
}

bool allreduce_failed(const struct probe_result *verdict)
{
    return verdict->status == PROBE_ERROR || verdict->status == PROBE_WRONG_SUM ||
           verdict->status == PROBE_HUNG;
}

void allreduce_ask_torch(struct probe_plan *plan, const json_t *libraries, const char *python,
                         struct probe_result *verdict)
{
    if (verdict->status == PROBE_PASSED || verdict->status == PROBE_INTERRUPTED || !python ||
        !allreduce_torch_has_nccl(libraries) || plan->python)
        return;
    say("our own probe did not pass; trying the same all-reduce through PyTorch");
    plan->python = python;
    AUTO_PROBE_RESULT struct probe_result second = allreduce_run_again(plan);
    if (second.status == PROBE_PASSED) {
        second.failure = xstrdup(verdict->failure);
        struct probe_result first = *verdict;
        *verdict = second;
        second = first;
        return;
    }
    char *both = xformat("%s\nthrough PyTorch: %s", verdict->failure, second.failure);
    free_at(&verdict->failure);
    verdict->failure = both;
    if (verdict->status == PROBE_NO_LIBRARY && second.status != PROBE_INTERRUPTED)
        verdict->status = second.status;
    else
        plan->python = NULL;
}

struct probe_result allreduce_run(struct probe_plan *plan, const struct check_config *config,
                                  const json_t *libraries, const char *python)
{
    allreduce_choose_libraries(plan, config, libraries);
    bool built_in = field_bool(libraries, "nccl_built_in");
    plan->python = built_in && !config->nccl_lib ? python : NULL;
    say_verbose("checking with NCCL '%s' and CUDA runtime '%s' (empty: the loader's)",
                plan->python ? "built into torch" : plan->nccl, plan->cudart);
    return run_until_not_killed(plan);
}

bool allreduce_gpus_taken(const struct probe_plan *plan)
{
    if (plan->forced)
        return false;
    AUTO_INVENTORY struct inventory now = {0};
    query_gpus(&now, &(struct gpu_query){.env = plan->env, .timeout = fmin(plan->timeout / 4, 30)});
    for (size_t i = 0; i < plan->gpus.count; i++) {
        const struct gpu *gpu = inventory_find(&now, plan->gpus.gpus[i]->uuid);
        if (gpu && gpu_holds_job(gpu))
            return true;
    }
    return false;
}

struct diagnosis allreduce_diagnosis(const struct probe_plan *plan, const struct strv *interfaces,
                                     const struct nccl_settings *settings, double began)
{
    return (struct diagnosis){.plan = *plan,
                              .run = allreduce_run_again,
                              .now = loop_now,
                              .deadline = began + (TIMEOUTS_IN_ALL * plan->timeout),
                              .interfaces = interfaces,
                              .settings = settings};
}
