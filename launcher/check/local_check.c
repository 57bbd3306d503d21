#include "launcher/check/local_check.h"

#include "base/blocking.h"
#include "launcher/console/console.h"
#include "launcher/gpus/query.h"

#define TOTAL_TIMEOUTS 9.5 /* for all probes; less than ten, since ending one takes time too */

const char *fatal_option(const struct check_config *config, bool untested)
{
    if (config->enabled && config->strict)
        return "--strict";
    return config->enabled && untested && config->min_busbw > 0 ? "--min-busbw" : NULL;
}

void local_check_open(struct local_check *check, const struct config *config,
                      const struct inventory *inventory, const char *python)
{
    strv_free(&check->env);
    nccl_settings_free(&check->settings);
    json_decref(check->libraries.document);
    free(check->ports);
    gpu_set_free(&check->plan.gpus);
    json_decref(check->summary);
    *check = (struct local_check){config,
                                  &config->check,
                                  inventory,
                                  python,
                                  .is_alone = config->meeting.rdzv.most <= 1,
                                  .is_whole = !config->gpus &&
                                              !env_get(config->env, "CUDA_VISIBLE_DEVICES"),
                                  .plan = {.forced = config->check.forced,
                                           .settings = &check->settings,
                                           .timeout = config->check.timeout}};
    local_check_set_libraries(check, NULL);
}

void local_check_set_env(struct local_check *check, char *const *env, const struct strv *changes)
{
    AUTO_STRV struct strv old = check->env; /* `env` may be this one */
    check->env = strv_copy(env);
    env_merge(&check->env, changes);
    check->plan.env = check->env.items;
    nccl_settings_free(&check->settings);
    check->settings = nccl_settings_read(check->env.items, blocking_read);
}

bool local_check_add_gpu(struct local_check *check, const struct gpu *gpu)
{
    bool usable = !gpu_has_mig(gpu) && (check->plan.forced || !gpu_is_busy(gpu));
    if (usable)
        gpu_set_add(&check->plan.gpus, gpu);
    return usable;
}

void local_check_set_libraries(struct local_check *check, json_t *answer)
{
    check->libraries = libraries_from_json(answer);
    check->plan.nccl = text_or(check->options->nccl_lib, check->libraries.nccl);
    check->plan.cudart = text_or(check->options->cudart_lib, check->libraries.cudart);
    /* Torch's cuBLAS may not fit another runtime. */
    check->plan.cublas = check->options->cudart_lib ? NULL : check->libraries.cublas;
    bool is_built_in = check->libraries.nccl_built_in && !check->options->nccl_lib;
    check->plan.python = is_built_in ? check->python : NULL;
}

static bool gpus_hold_job(const struct probe_plan *plan)
{
    AUTO_INVENTORY struct inventory now = {0};
    query_gpus(&now, &(struct gpu_query){.env = plan->env, .timeout = fmin(plan->timeout / 4, 30)});
    FOR_EACH (own, plan->gpus) {
        const struct gpu *gpu = inventory_find(&now, (*own)->uuid);
        if (gpu && gpu_holds_job(gpu))
            return true;
    }
    return false;
}

/* In a container NVML cannot tell whose a process is. Only ending the held ranks shows whether an
 * import has taken the GPU. */
bool allreduce_gpus_taken(const struct probe_plan *plan)
{
    if (plan->forced || !gpus_hold_job(plan))
        return false;
    return !hold_dismiss(plan->hold) || gpus_hold_job(plan);
}

/* A failure does not count if the probe was killed, or an import may have taken its memory. */
struct probe_result allreduce_run(const struct probe_plan *plan)
{
    struct probe_result result = probe_run(plan);
    for (int restarts = 0; restarts < HELPER_RESTARTS; restarts++) {
        if (result.status != PROBE_ERROR && result.status != PROBE_HUNG)
            break;
        bool was_disturbed = result.killed || (hold_has_ranks(plan->hold) && gpus_hold_job(plan) &&
                                               hold_dismiss(plan->hold));
        if (!was_disturbed || allreduce_gpus_taken(plan))
            break;
        probe_replace(&result, probe_run(plan));
    }
    return result;
}

struct probe_result allreduce_run_again(const struct probe_plan *plan)
{
    if (allreduce_gpus_taken(plan))
        return (struct probe_result){.status = PROBE_INTERRUPTED,
                                     .failure = xstrdup("another job started on a GPU")};
    return allreduce_run(plan);
}

const char *local_check_torch(const struct local_check *check)
{
    return check->libraries.nccl_built_in || *check->libraries.nccl ? check->python : NULL;
}

void local_check_ask_torch(struct local_check *check, struct probe_result *result)
{
    struct probe_plan *plan = &check->plan;
    bool has_verdict = result->status == PROBE_PASSED || result->status == PROBE_INTERRUPTED;
    if (has_verdict || !local_check_torch(check) || plan->python)
        return;
    say("our own probe did not pass; trying the same all-reduce through PyTorch");
    plan->python = check->python;
    struct probe_result second = allreduce_run_again(plan);
    if (second.status == PROBE_PASSED) {
        second.failure = xstrdup(result->failure);
        second.had_wrong_sum = result->status == PROBE_WRONG_SUM;
        probe_replace(result, second);
        return;
    }
    AUTO_FREE char *first = result->failure;
    result->failure = xformat("%s\nthrough PyTorch: %s", first, second.failure);
    if (result->status == PROBE_NO_LIBRARY && second.status != PROBE_INTERRUPTED)
        result->status = second.status;
    else
        plan->python = NULL;
    probe_result_free(&second);
}

void allreduce_add_advice(const struct probe_plan *plan, struct probe_result *result)
{
    if (result->status != PROBE_ERROR)
        return;
    AUTO_ADVICE struct advice advice = probe_advice(plan, result->failure);
    AUTO_TEXT struct text both = {0};
    text_printf(&both, "%s", result->failure);
    advice_add_lines(&both, &advice);
    set_text(&result->failure, both.data);
}

struct diagnosis allreduce_diagnosis(const struct probe_plan *plan, const struct strv *interfaces,
                                     double began)
{
    return (struct diagnosis){.plan = *plan,
                              .run = allreduce_run_again,
                              .now = loop_now,
                              .deadline = began + (TOTAL_TIMEOUTS * plan->timeout),
                              .interfaces = interfaces};
}
