#include "launcher/check/preflight.h"

#include "base/file.h"
#include "health/checks/checks.h"
#include "launcher/check/bad_nodes.h"
#include "launcher/gpus/query.h"
#include "launcher/process/supervisor.h"

#define SECONDS_FOR_LINKS 10 /* from the start of the probe, which takes a few itself */

/* The first refusal is the one that counts. */
static void refuse(struct local_check *check, const char *failure, const char *rest)
{
    if (!check->outcome)
        check->outcome = FAIL(check->err, EXIT_SETUP, "check failed: %.3000s\n%s", failure, rest);
}

/* It refuses instead if --strict or --min-busbw says so. `untested` is as for fatal_option. */
PRINTF_LIKE(3, 4)
static void warn(struct local_check *check, bool untested, const char *format, ...)
{
    FORMAT_ARGUMENTS(text, format);
    const char *option = fatal_option(check->options, untested);
    if (option)
        refuse(check, text, make_label("no rank was started, because of %s", option).text);
    else if (!check->outcome)
        say_warning("%s", text);
}

static void note_bad(struct local_check *check, const char *finding, const struct gpu_set *gpus)
{
    bad_nodes_add(check->bad_nodes, finding, gpus, check->config->env);
}

/* What is known without running anything on the GPUs */

/* CUDA does not count a lost card, so the job would start on fewer GPUs than Slurm gave it. */
static bool describe_lost(struct local_check *check, struct text *faults)
{
    AUTO_STRV struct strv entries =
        strv_split(env_get(check->config->env, "CUDA_VISIBLE_DEVICES"), ",");
    const struct allocation *allocation = check->allocation;
    if (!allocation->allocated || allocation->chosen || allocation->visible.count >= entries.count)
        return false;
    const char *missing = entries.items[allocation->visible.count];
    if (!isdigit((unsigned char)*missing) && !starts_with(missing, "GPU-"))
        return false;
    AUTO_GPU_SET struct gpu_set lost = {0};
    FOR_EACH (gpu, *check->inventory) {
        if (!gpu_is_lost(gpu))
            continue;
        gpu_set_add(&lost, gpu);
        text_item(faults, "\n", "GPU %d: %s (gpu.lost)\nnext: " LOST_FIX, gpu->index, gpu->fault);
    }
    if (lost.count)
        note_bad(check, finding_ids[FIND_GPU_LOST], &lost);
    return lost.count;
}

/* The all-reduce can pass on a card that the driver knows to be faulty. */
static void review_health(struct local_check *check)
{
    AUTO_TEXT struct text faults = {0};
    bool is_faulty = describe_lost(check, &faults);
    uint64_t used = 0;
    FOR_EACH (gpu, check->allocation->used)
        used |= gpu_bit(*gpu); /* a slice has its card's, and no readings of its own */
    FOR_EACH (card, *check->inventory) {
        const char *finding = used & gpu_bit(card) ? check_describe_faults(&faults, card) : NULL;
        if (finding)
            note_bad(check, finding, &(struct gpu_set){(const struct gpu *[]){card}, 1});
        is_faulty |= finding != NULL;
    }
    if (is_faulty && check->allocation->allocated && check->options->enabled)
        refuse(check, faults.data, NO_RANK_STARTED);
    else if (faults.length)
        warn(check, false, "%.3000s", faults.data);
}

/* How many GPUs --gpus auto could take. It is 0 where that option is no change, or is not open to
 * this job. */
static size_t count_cards(const struct local_check *check, bool only_idle)
{
    if (check->config->sharing.auto_count || env_get(check->config->env, "SLURM_JOB_ID"))
        return 0;
    size_t count = 0;
    FOR_EACH (gpu, *check->inventory)
        count += !*gpu->fault && !gpu_has_mig(gpu) && !(only_idle && gpu_is_busy(gpu));
    return count;
}

static void review_visibility(struct local_check *check)
{
    AUTO_TEXT struct text dropped = {0};
    AUTO_GPU_SET struct gpu_set visible =
        visible_gpus(check->inventory, check->env.items, &dropped);
    if (check->inventory->count && dropped.length)
        warn(check, false, "CUDA_VISIBLE_DEVICES: %s", dropped.data);
    size_t ranks = (size_t)check->allocation->ranks;
    struct label next_step = make_label("lower --nproc-per-node to %zu", visible.count);
    if (ranks <= count_cards(check, false))
        next_step = make_label("for %zu idle GPUs, write --gpus auto:%zu", ranks, ranks);
    if (visible.count && ranks > visible.count)
        warn(check, false,
             "%zu ranks but %zu GPU%s: set_device(LOCAL_RANK) will fail on some, and NCCL refuses "
             "two ranks on one GPU; %s",
             ranks, visible.count, plural(visible.count), next_step.text);
}

/* What to do about a GPU that is in use. */
static struct label advise_on_busy(const struct local_check *check, bool has_leftovers)
{
    size_t wanted = check->allocation->used.count;
    if (has_leftovers)
        return make_label("; gpulaunch clean removes what a dead job has left there");
    if (!count_cards(check, false))
        return (struct label){0};
    if (count_cards(check, true) < wanted)
        return make_label("; --gpus auto:%zu --wait waits for idle GPUs", wanted);
    if (wanted == 1)
        return make_label("; --gpus auto takes an idle one");
    return make_label("; --gpus auto:%zu takes idle ones", wanted);
}

static void choose_idle_gpus(struct local_check *check)
{
    const struct gpu_set *used = &check->allocation->used;
    bool any_busy = false;
    FOR_EACH (gpu, *used)
        any_busy |= gpu_is_busy(*gpu);
    uint64_t leftovers = any_busy ? gpus_with_leftovers(check->inventory, false) : 0;
    FOR_EACH (item, *used) {
        const struct gpu *gpu = *item;
        bool tested = local_check_add_gpu(check, gpu);
        const char *effect = "";
        if (!tested && check->options->enabled)
            effect = gpu_has_mig(gpu) ? "; no test runs on it"
                                      : "; no test runs on it, unless you give --force-check";
        /* Memory and load alone only make it look busy. */
        if (tested ? gpu->processes.count > 0 : gpu_is_busy(gpu)) {
            AUTO_TEXT struct text users = {0};
            gpu_describe_users(&users, gpu);
            warn(check, !tested, "%s is in use by %s%s%s", gpu_label(gpu).text, users.data, effect,
                 advise_on_busy(check, leftovers & gpu_bit(gpu)).text);
        } else if (!tested) {
            warn(check, true, "%s is %s, and NCCL does not run between MIG slices%s",
                 gpu_label(gpu).text, gpu->is_slice ? "a MIG slice" : "in MIG mode", effect);
        }
    }
}

int preflight_find_libraries(struct local_check *check)
{
    if (!check->python || check->libraries.document)
        return 0;
    if (!check->library_search->name)
        query_libraries(check->library_search, check->python, check->env.items);
    local_check_set_libraries(
        check, question_finish(check->library_search, check->options->timeout, check->err));
    if (supervisor_check_stop(check->err) < 0)
        return -1;
    if (!check->libraries.document) {
        check->is_due = false;
        warn(check, true, "the all-reduce check was skipped: the search for the NCCL of %s %s",
             check->python, check->err->text);
    } else if (check_torch_lacks_cuda(&check->libraries)) {
        warn(check, false,
             "torch %s of %s was built without CUDA, so it cannot use these GPUs, and the check "
             "tests an NCCL that it will not load\ninstall a CUDA build of torch, or choose "
             "another interpreter with --python",
             check->libraries.torch_version, check->python);
    }
    return check->outcome;
}

int preflight_review(struct local_check *check, struct error *err)
{
    const struct inventory *inventory = check->inventory;
    check->err = err;
    review_health(check);
    review_visibility(check);
    choose_idle_gpus(check);
    if (check->outcome)
        return -1;
    check->is_due = check->options->enabled && check->plan.gpus.count;
    const char *why = text_or(inventory->failure, "no GPU is visible");
    if (check->allocation->used.count) {
        if (check->is_due || !check->options->enabled)
            return 0;
        if (preflight_find_libraries(check) < 0)
            return -1;
        say("the all-reduce check was skipped: it cannot run on any of the job's GPUs");
    } else if (inventory->driver == DRIVER_BROKEN) {
        warn(check, true, "no check was run: %s", inventory->problem);
    } else if (fatal_option(check->options, true)) {
        warn(check, true, "no all-reduce was run: %s", why);
    } else if (check->options->enabled) {
        say("CPU job, so no check was run: %s", why);
    }
    return check->outcome;
}

/* The all-reduce */

static char *find_workaround(const struct local_check *check, const struct probe_result *failed,
                             double began, struct text *advice)
{
    AUTO_STRV struct strv interfaces = interface_list();
    struct diagnosis diagnosis = allreduce_diagnosis(&check->plan, &interfaces, began);
    diagnosis.files_last = check->options->apply_fix;
    if (check->config->nccl_ifname)
        diagnosis.fixed_setting = "NCCL_SOCKET_IFNAME";
    if (probe_hung_in_first_allreduce(failed))
        return workaround_find_quickly(&diagnosis, failed, advice);
    return workaround_find(&diagnosis, failed, advice);
}

static void apply(struct local_check *check, const char *found, struct strv *fixes,
                  struct probe_result *result)
{
    AUTO_STRV struct strv changes = strv_split(found, " ");
    bool changes_network = contains_any(found, "_IB_|IFNAME");
    FOR_EACH (change, changes) {
        const struct nccl_setting *removed = nccl_settings_find(&check->settings, *change);
        if (removed && removed->files.count) {
            say_warning("--apply-fix does not edit nccl.conf; make that change, and launch again");
            return;
        }
        changes_network |= removed != NULL;
    }
    /* Such a fix on one node would disconnect it from the others, or slow them all. */
    if (changes_network && !check->is_alone) {
        say_warning("--apply-fix does not change the network, or remove a setting, on one node of "
                    "several");
        return;
    }
    hold_dismiss(check->plan.hold); /* the ranks have the old variables */
    strv_add_all(fixes, changes.items);
    local_check_set_env(check, check->env.items, &changes);
    probe_replace(result, allreduce_run_again(&check->plan));
}

/* Where a setting is known to fix a failure and was not applied, adds that to its text. */
static struct probe_result probe_and_fix(struct local_check *check, struct strv *fixes)
{
    struct probe_plan *plan = &check->plan;
    double began = loop_now();
    AUTO_TEXT struct text advice = {0};
    AUTO_FREE char *found = NULL;
    plan->verify_timeout = FIRST_ALLREDUCE_TIMEOUT;
    /* On several nodes, a long time may have passed since the GPUs were read. */
    struct probe_result result = check->is_alone ? allreduce_run(plan) : allreduce_run_again(plan);
    plan->verify_timeout = 0;
    bool hung = probe_hung_in_first_allreduce(&result);
    if (hung) {
        say("the first all-reduce has not finished after %s; looking for a setting that fixes it",
            show_duration(result.seconds[STAGE_VERIFY]).text);
        found = find_workaround(check, &result, began, &advice);
    }
    if (hung && !found && result.seconds[STAGE_VERIFY] >= FIRST_ALLREDUCE_TIMEOUT) {
        say("no setting fixes it; trying again with the full --check-timeout of %s",
            show_duration(plan->timeout).text);
        /* What holds the GPU now may be the probe that hung, so then the hang is the result. */
        if (!allreduce_gpus_taken(plan))
            probe_replace(&result, allreduce_run(plan));
    }
    if (!found)
        local_check_ask_torch(check, &result);
    bool applies = check->options->apply_fix && probe_failed(&result);
    if (applies) {
        say_warning("the check failed, so --apply-fix looks for a workaround: %s", result.failure);
        if (!hung)
            found = find_workaround(check, &result, began, &advice);
        say_warning("--apply-fix: %s", text_get(&advice));
    }
    if (!found) {
        allreduce_add_advice(plan, &result);
    } else if (applies) {
        apply(check, found, fixes, &result);
    } else {
        AUTO_FREE char *failure = result.failure;
        result.failure = xformat("%s\nfix: %s\nif your script sets this itself, set it before "
                                 "gpulaunch instead: the check cannot see what the script will do",
                                 failure, advice.data);
    }
    return result;
}

static void add_option(struct strv *command, const char *name, const char *value)
{
    if (!value)
        return;
    strv_add(command, name);
    strv_add(command, value);
}

/* The `check` command that tests what this launch tested. */
static char *check_command(const struct local_check *check)
{
    const struct check_config *options = check->options;
    const char *name = check->config->invoked_as;
    AUTO_STRV struct strv words = {0};
    add_option(&words, same_text(path_name(name), "torchrun") ? "gpulaunch" : name, "check");
    add_option(&words, "--gpus", strchr(gpu_set_label(&check->plan.gpus).text, ' ') + 1);
    add_option(&words, "--python", check->python);
    add_option(&words, "--nccl-ifname", check->config->nccl_ifname);
    add_option(&words, "--nccl-lib", options->nccl_lib);
    add_option(&words, "--cudart-lib", options->cudart_lib);
    if (options->min_busbw > 0)
        strv_addf(&words, "--min-busbw=%g", options->min_busbw);
    if (!check->python)
        strv_add(&words, "--no-python");
    if (options->forced)
        strv_add(&words, "--force-check");
    return strv_command(&words);
}

/* `may_be_fixed`: --apply-fix would look for a workaround. */
static void refuse_gpus(struct local_check *check, const char *failure, bool may_be_fixed)
{
    AUTO_FREE char *command = check_command(check);
    AUTO_FREE char *rest = xformat(
        "the check took %s, and " NO_RANK_STARTED ", %sand this command finds the faulty part:\n%s",
        show_duration(loop_now() - check->began).text,
        may_be_fixed ? "--apply-fix looks for a workaround, " : "", command);
    refuse(check, failure, rest);
}

static void reject_result(struct local_check *check, const struct probe_result *result)
{
    if (!probe_failed(result)) {
        bool may_name = result->status == PROBE_NO_LIBRARY &&
                        !(check->options->nccl_lib && check->options->cudart_lib);
        warn(check, true, "the all-reduce check was skipped: %s%s", result->failure,
             may_name ? "; name the files with --nccl-lib and --cudart-lib" : "");
        return;
    }
    bool wrong = result->status == PROBE_WRONG_SUM;
    check->probe_failed = true;
    check->failed_on = result->gpu;
    if (wrong) /* an error or a hang may as well come from the job's settings */
        note_bad(check, finding_ids[FIND_ALLREDUCE_SUMS], &check->plan.gpus);
    if (check->allocation->chosen || (wrong && check->allocation->allocated))
        refuse_gpus(check, result->failure, !check->options->apply_fix);
    else
        warn(check, true,
             "the all-reduce check did not pass, which matters if this job uses NCCL: %s\nthe "
             "check took %s",
             result->failure, show_duration(loop_now() - check->began).text);
}

static void accept_result(struct local_check *check, const struct probe_result *result)
{
    const struct gpu_set *gpus = &check->plan.gpus;
    check->summary = probe_summary(&check->plan, result);
    AUTO_FREE char *method =
        xformat("%s, NCCL %s%s", show_size((uint64_t)result->bytes).text,
                result->ranks.items->nccl_version, check->plan.python ? " through PyTorch" : "");
    double floor = check->options->min_busbw;
    struct label which = gpu_set_label(gpus);
    struct label time = hold_describe_time(check->plan.hold, check->began);
    if (gpus->count == 1) {
        say_success("all-reduce verified on %s (%s); one GPU has no bus bandwidth; %s", which.text,
                    method, time.text);
        if (floor > 0 && check->is_alone)
            warn(check, false, "--min-busbw does not apply to one GPU");
        return;
    }
    say_success("all-reduce verified on %s: bus bandwidth %.2f GB/s, algorithm %.2f GB/s (%s); %s",
                which.text, result->busbw, result->algbw, method, time.text);
    if (result->busbw >= floor)
        return;
    AUTO_FREE char *slow = xformat("%s reached %.2f GB/s (stage measure), below --min-busbw %g",
                                   which.text, result->busbw, floor);
    note_bad(check, finding_ids[FIND_ALLREDUCE_BANDWIDTH], gpus);
    refuse_gpus(check, slow, false);
}

/* The links take long to read, and are only needed to judge the bandwidth. So a helper reads them
 * while the probe runs. Another job's traffic on a GPU would make that judgement wrong. */
static void ask_for_links(const struct local_check *check, struct question *links)
{
    FOR_EACH (gpu, check->plan.gpus)
        if (gpu_is_busy(*gpu))
            return;
    if (check->plan.gpus.count > 1)
        query_ask(links, check->env.items, json_pack("{si}", "depth", INVENTORY_ALL));
}

/* As check_least_busbw, with the answer of ask_for_links. */
static double least_busbw(const struct local_check *check, struct question *links,
                          const struct probe_result *result, struct text *why)
{
    AUTO_INVENTORY struct inventory inventory = {0};
    if (links->name && result->status == PROBE_PASSED)
        inventory_from_json(&inventory, question_await(links, "inventory",
                                                       fmin(check->plan.timeout, SECONDS_FOR_LINKS),
                                                       &(struct error){0}));
    question_close(links);
    AUTO_GPU_SET struct gpu_set gpus = {0};
    FOR_EACH (own, check->plan.gpus) {
        const struct gpu *gpu = inventory_find(&inventory, (*own)->uuid);
        if (!gpu)
            return 0;
        gpu_set_add(&gpus, gpu);
    }
    return check_least_busbw(&gpus, result, why);
}

int preflight_allreduce(struct local_check *check, struct strv *fixes, struct error *err)
{
    check->err = err;
    if (check->is_due && preflight_find_libraries(check) < 0)
        return -1;
    if (!check->is_due)
        return 0;
    check->is_due = false;
    struct question links = {0};
    ask_for_links(check, &links);
    AUTO_PROBE_RESULT struct probe_result result = probe_and_fix(check, fixes);
    AUTO_TEXT struct text why = {0};
    double least = least_busbw(check, &links, &result, &why);
    double floor = check->options->min_busbw;
    bool has_figure = result.status == PROBE_PASSED && check->plan.gpus.count > 1;
    if (has_figure && result.busbw < fmax(least, floor)) {
        /* The ranks' imports may have slowed the probe down. Only wrong sums or --min-busbw can
         * make a launch fail after its first probe has passed. */
        hold_await_ranks(check->plan.hold, check->plan.timeout);
        if (!probe_confirm(&result, allreduce_run_again(&check->plan), result.busbw < floor))
            least = 0;
    }
    if (supervisor_check_stop(err) < 0)
        return -1;
    if (result.status != PROBE_PASSED) {
        reject_result(check, &result);
        return check->outcome;
    }
    if (result.failure)
        warn(check, false, "the all-reduce passed through PyTorch, but in our own probe %s",
             result.failure);
    if (!check->outcome)
        accept_result(check, &result);
    AUTO_FREE char *command = check_command(check);
    if (result.busbw < least)
        warn(check, false, "the all-reduce is slow: %.0f GB/s is %s; to find the cause: %s",
             result.busbw, why.data, command);
    return check->outcome;
}
