#include "launcher/check/preflight.h"

#include "base/file.h"
#include "health/checks/checks.h"
#include "health/gpus/visible.h"
#include "launcher/check/allreduce.h"
#include "launcher/check/preflight_probe.h"
#include "launcher/gpus/query.h"
#include "launcher/process/supervisor.h"

#include <string.h>

struct preflight {
    struct job *job;
    const struct check_config *config;
    struct probe_plan plan;
    json_t *libraries;
    bool passed;
    struct error *err;
};

/* A warning, which is a failure where the user has asked for certainty. */
PRINTF_LIKE(3, 4)
static int concern(const struct preflight *check, bool unmeasured, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    AUTO_FREE char *text = xvformat(format, args);
    va_end(args);
    const struct check_config *config = check->config;
    if (config->enabled && (config->strict || (unmeasured && config->min_busbw > 0)))
        return FAIL(check->err, EXIT_SETUP, "check failed: %s\nno rank was started, because of %s",
                    text, config->strict ? "--strict" : "--min-busbw");
    say_warning("%s", text);
    return 0;
}

static int without_gpus(const struct preflight *check)
{
    const struct inventory *inventory = &check->job->inventory;
    if (inventory->driver == DRIVER_BROKEN)
        return concern(check, true, "no check was run: %s", inventory->problem);
    const char *why = inventory->driver == DRIVER_ABSENT ? inventory->problem : "no GPU is visible";
    if (check->config->enabled && (check->config->strict || check->config->min_busbw > 0))
        return concern(check, true, "no all-reduce was run: %s", why);
    if (check->config->enabled)
        say("CPU job, so no check was run: %s", why);
    return 0;
}

static int review_visibility(const struct preflight *check)
{
    const struct job *job = check->job;
    AUTO_TEXT struct text dropped = {0};
    AUTO_GPU_SET struct gpu_set visible = visible_gpus(&job->inventory, job->env.items, &dropped);
    if (job->inventory.count && dropped.length &&
        concern(check, false, "CUDA_VISIBLE_DEVICES: %s", dropped.data) < 0)
        return -1;
    if (visible.count && (size_t)job->allocation.ranks > visible.count)
        return concern(check, false,
                       "%d ranks but %zu GPU%s: set_device(LOCAL_RANK) will fail on some, and NCCL "
                       "refuses two ranks on one GPU",
                       job->allocation.ranks, visible.count, plural(visible.count));
    return 0;
}

static int choose_idle_gpus(struct preflight *check)
{
    const struct gpu_set *used = &check->job->allocation.used;
    const char *left_out = check->config->enabled ? "; the check leaves it alone" : "";
    for (size_t i = 0; i < used->count; i++) {
        const struct gpu *gpu = used->gpus[i];
        AUTO_TEXT struct text users = {0};
        int result = 0;
        bool mig = gpu->is_slice || gpu->mig_enabled;
        bool loaded = check->config->forced && !mig;
        /* Memory and load alone only make it look busy. */
        if (loaded ? json_array_size(gpu->processes) > 0 : gpu_is_busy(gpu)) {
            gpu_describe_users(&users, gpu);
            result = concern(check, !loaded, "%s is in use by %s%s%s", gpu_label(gpu).text,
                             users.data, loaded ? "" : left_out,
                             loaded || mig || !*left_out ? "" : ", unless you give --force-check");
            if (loaded)
                gpu_set_add(&check->plan.gpus, gpu);
        } else if (mig) {
            result = concern(check, true, "%s is %s, and NCCL does not run between MIG slices%s",
                             gpu_label(gpu).text, gpu->is_slice ? "a MIG slice" : "in MIG mode",
                             left_out);
        } else {
            gpu_set_add(&check->plan.gpus, gpu);
        }
        if (result < 0)
            return -1;
    }
    return 0;
}

/* The `check` command that tests what this launch tested. */
static char *check_command(const struct preflight *check)
{
    const struct config *config = check->job->config;
    AUTO_TEXT struct text gpus = {0};
    for (size_t i = 0; i < check->plan.gpus.count; i++)
        text_item(&gpus, ",", "%d", check->plan.gpus.gpus[i]->index);
    AUTO_FREE char *floor =
        check->config->min_busbw > 0 ? xformat("%g", check->config->min_busbw) : NULL;
    const char *const options[][2] = {{"--gpus", gpus.data},
                                      {"--python", check->job->python},
                                      {"--nccl-ifname", config->nccl_ifname},
                                      {"--nccl-lib", check->config->nccl_lib},
                                      {"--cudart-lib", check->config->cudart_lib},
                                      {"--min-busbw", floor}};
    AUTO_STRV struct strv words = {0};
    strv_add(&words, strcmp(path_name(config->invoked_as), "torchrun") == 0 ? "gpulaunch"
                                                                            : config->invoked_as);
    strv_add(&words, "check");
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        if (options[i][1]) {
            strv_add(&words, options[i][0]);
            strv_add(&words, options[i][1]);
        }
    }
    if (!check->job->python)
        strv_add(&words, "--no-python");
    if (check->config->forced)
        strv_add(&words, "--force-check");
    return strv_command(&words);
}

static struct label time_taken(const struct preflight *check)
{
    return show_duration(loop_now() - check->job->check_began);
}

static int refuse(const struct preflight *check, const char *failure)
{
    AUTO_FREE char *command = check_command(check);
    return FAIL(check->err, EXIT_SETUP,
                "check failed: %.3000s\nthe check took %s, and no rank was started; --no-check "
                "starts them anyway, "
                "--apply-fix goes on with a workaround, and this finds the part at fault:\n%s",
                failure, time_taken(check).text, command);
}

static int accept_verdict(struct preflight *check, const struct probe_result *verdict)
{
    check->passed = true;
    const struct gpu_set *gpus = &check->plan.gpus;
    AUTO_TEXT struct text which = {0};
    gpu_set_describe(&which, gpus);
    json_decref(check->job->outcome.allreduce);
    check->job->outcome.allreduce = probe_summary(&check->plan, verdict);
    AUTO_FREE char *method = xformat("%s, NCCL %s%s", show_size((uint64_t)verdict->bytes).text,
                                     field_text(check->job->outcome.allreduce, "nccl_version"),
                                     check->plan.python ? " through PyTorch" : "");
    double floor = check->config->min_busbw;
    if (gpus->count == 1) {
        say("all-reduce verified on %s (%s); one GPU has no bus bandwidth; the check took %s",
            which.data, method, time_taken(check).text);
        return floor > 0 && !check->job->cluster
                   ? concern(check, false, "--min-busbw does not apply to one GPU")
                   : 0;
    }
    say("all-reduce verified on %s: bus bandwidth %.2f GB/s, algorithm %.2f GB/s (%s); the check "
        "took %s",
        which.data, verdict->busbw, verdict->algbw, method, time_taken(check).text);
    AUTO_FREE char *slow = xformat("%s reached %.2f GB/s (stage measure), below --min-busbw %g",
                                   which.data, verdict->busbw, floor);
    return verdict->busbw < floor ? refuse(check, slow) : 0;
}

static int reject_verdict(const struct preflight *check, const struct probe_result *verdict)
{
    if (verdict->status == PROBE_NO_LIBRARY)
        return concern(
            check, true,
            "the all-reduce check was skipped: %s; name the files with --nccl-lib and --cudart-lib",
            verdict->failure);
    if (verdict->status == PROBE_INTERRUPTED)
        return concern(check, true, "the all-reduce check was not finished: %s", verdict->failure);
    if (!check->job->allocation.chosen)
        return concern(check, true,
                       "the all-reduce check did not pass, which matters if this job uses NCCL: "
                       "%s\nthe check took %s",
                       verdict->failure, time_taken(check).text);
    return refuse(check, verdict->failure);
}

static int probe(struct preflight *check)
{
    AUTO_PROBE_RESULT struct probe_result verdict =
        preflight_probe(check->job, &check->plan, check->libraries);
    if (supervisor_check_stop(check->err) < 0)
        return -1;
    if (verdict.status != PROBE_PASSED)
        return reject_verdict(check, &verdict);
    if (verdict.failure &&
        concern(check, false, "the all-reduce passed through PyTorch, but in our own probe %s",
                verdict.failure) < 0)
        return -1;
    return accept_verdict(check, &verdict);
}

/* The all-reduce can pass on a card that the driver knows to be faulty. */
static int review_health(const struct preflight *check)
{
    const struct gpu_set *used = &check->job->allocation.used;
    AUTO_TEXT struct text faults = {0};
    AUTO_GPU_SET struct gpu_set cards = {0};
    for (size_t i = 0; i < used->count; i++) {
        const struct gpu *card = used->gpus[i];
        while (card->is_slice) /* the inventory lists slices after their card */
            card--;
        if (gpu_set_position(&cards, card) < 0) {
            gpu_set_add(&cards, card);
            check_describe_faults(&faults, card);
        }
    }
    return faults.length ? concern(check, false, "%.3000s", faults.data) : 0;
}

static int read_libraries(struct preflight *check)
{
    struct job *job = check->job;
    if (!job->library_search.name)
        query_libraries(&job->library_search, job->python, job->env.items);
    check->libraries = question_finish(&job->library_search, check->config->timeout, check->err);
    if (supervisor_check_stop(check->err) < 0)
        return -1;
    if (!check->libraries)
        return concern(check, true,
                       "the all-reduce check was skipped: the search for the NCCL of %s %s",
                       job->python, check->err->text);
    if (check_torch_lacks_cuda(check->libraries))
        return concern(
            check, false,
            "torch %s of %s was built without CUDA, so it cannot use these GPUs, and the "
            "check tests an NCCL that it will not load\ninstall a CUDA build of torch, "
            "or choose another interpreter with --python",
            field_text(check->libraries, "torch_version"), job->python);
    return 0;
}

static int run(struct preflight *check)
{
    const struct job *job = check->job;
    if (review_visibility(check) < 0)
        return -1;
    if (!job->allocation.used.count)
        return without_gpus(check);
    if (review_health(check) < 0 || choose_idle_gpus(check) < 0)
        return -1;
    if (!check->config->enabled)
        return 0;
    if (job->python && read_libraries(check) < 0)
        return -1;
    if (!check->plan.gpus.count)
        say("the all-reduce check was skipped: none of the job's GPUs can be loaded");
    return check->plan.gpus.count && (check->libraries || !job->python) ? probe(check) : 0;
}

void preflight_prepare(struct job *job)
{
    const struct config *config = job->config;
    if (config->check.enabled && !config->dry_run && config->files.python)
        query_libraries(&job->library_search, config->files.python, config->env);
}

int preflight_run(struct job *job, struct preflight_result *result, struct error *err)
{
    struct preflight check = {
        .job = job,
        .config = &job->config->check,
        .plan = {.forced = job->config->check.forced,
                 .env = job->env.items,
                 .timeout = job->config->check.timeout},
        .err = err,
    };
    int status = run(&check);
    question_close(&job->library_search);
    if (!check.passed)
        gpu_set_free(&check.plan.gpus);
    *result = (struct preflight_result){.site.plan = check.plan, .libraries = check.libraries};
    return status;
}

const struct site *preflight_site(const struct job *job, struct preflight_result *result)
{
    const struct check_config *config = &job->config->check;
    struct site *site = &result->site;
    site->env = job->env.items;
    site->driver = field_text(job->inventory.document, "driver_version");
    site->allreduce = site->plan.gpus.count ? job->outcome.allreduce : NULL;
    site->python = allreduce_torch_has_nccl(result->libraries) ? job->python : NULL;
    site->must_pass = job->allocation.chosen || config->strict || config->min_busbw > 0;
    return site;
}

void preflight_result_free(struct preflight_result *result)
{
    gpu_set_free(&result->site.plan.gpus);
    json_decref(result->libraries);
}
