#include "launcher/check/preflight_probe.h"

#include "health/probe/workaround.h"
#include "launcher/process/file_task.h"
#include "launcher/process/loop.h"
#include "rendezvous/interface.h"

static void replace(struct probe_result *result, struct probe_result newer)
{
    probe_result_free(result);
    *result = newer;
}

static bool hung_in_first_allreduce(const struct probe_result *result)
{
    return result->status == PROBE_HUNG && result->stage == STAGE_VERIFY;
}

static char *find_workaround(const struct local_check *check, const struct probe_result *failed,
                             double began, struct text *advice)
{
    const struct probe_plan *plan = &check->plan;
    AUTO_STRV struct strv interfaces = interface_list();
    AUTO_STRV struct strv inherited = strv_copy(plan->env);
    if (check->config->nccl_ifname) /* the ranks would get it again from the option */
        env_unset(&inherited, "NCCL_SOCKET_IFNAME");
    AUTO_NCCL_SETTINGS struct nccl_settings settings =
        nccl_settings_read(inherited.items, file_task_read);
    struct diagnosis diagnosis = allreduce_diagnosis(plan, &interfaces, &settings, began);
    diagnosis.files_last = check->config->check.apply_fix;
    return hung_in_first_allreduce(failed)
               ? workaround_find_quickly(&diagnosis, failed, advice)
               : workaround_find(&diagnosis, &plan->gpus, failed, advice);
}

/* Such a fix on one node would disconnect it from the others, or slow them all. */
static bool changes_network(const struct strv *changes)
{
    for (size_t i = 0; i < changes->count; i++)
        if (strstr(changes->items[i], "_IB_") || strstr(changes->items[i], "IFNAME") ||
            !strchr(changes->items[i], '='))
            return true;
    return false;
}

static bool changes_file(const struct strv *changes, char *const *env)
{
    AUTO_NCCL_SETTINGS struct nccl_settings settings = nccl_settings_read(env, file_task_read);
    for (size_t i = 0; i < changes->count; i++) {
        const struct nccl_setting *removed = nccl_settings_find(&settings, changes->items[i]);
        if (removed && removed->files.count)
            return true;
    }
    return false;
}

static void apply(struct local_check *check, const char *found, struct strv *fixes,
                  struct probe_result *result)
{
    AUTO_STRV struct strv changes = strv_split(found, " ");
    if (changes_file(&changes, check->env.items)) {
        say_warning("--apply-fix does not edit nccl.conf; make that change, and launch again");
        return;
    }
    if (check->config->meeting.rdzv.most > 1 && changes_network(&changes)) {
        say_warning("--apply-fix does not change the network, or remove a setting, on one node of "
                    "several");
        return;
    }
    for (size_t i = 0; i < changes.count; i++)
        strv_add(fixes, changes.items[i]);
    local_check_change_env(check, &changes);
    replace(result, allreduce_run_again(&check->plan));
}

static void run_with_whole_timeout(const struct probe_plan *plan, struct probe_result *hung)
{
    say("no setting fixes it; trying again with the full --check-timeout of %s",
        show_duration(plan->timeout).text);
    struct probe_result again = allreduce_run_again(plan);
    /* What holds the GPU now may be the probe that hung, if it is stuck in the driver. */
    if (again.status == PROBE_INTERRUPTED)
        probe_result_free(&again);
    else
        replace(hung, again);
}

static void add_advice(struct probe_result *result, const char *advice)
{
    char *both = xformat("%s\nfix: %s\nif your script sets this itself, set it before gpulaunch "
                         "instead: the check cannot see what the script will do",
                         result->failure, advice);
    free_at(&result->failure);
    result->failure = both;
}

struct probe_result preflight_probe(struct local_check *check, struct strv *fixes)
{
    struct probe_plan *plan = &check->plan;
    const struct check_config *config = &check->config->check;
    double began = loop_now();
    AUTO_TEXT struct text advice = {0};
    AUTO_FREE char *found = NULL;
    plan->verify_timeout = FIRST_ALLREDUCE_TIMEOUT;
    struct probe_result result = local_check_allreduce(check);
    plan->verify_timeout = 0;
    bool hung = hung_in_first_allreduce(&result);
    if (hung) {
        say("the first all-reduce has not finished after %s; looking for a setting that fixes it",
            show_duration(result.seconds[STAGE_VERIFY]).text);
        found = find_workaround(check, &result, began, &advice);
    }
    if (hung && !found && result.seconds[STAGE_VERIFY] >= FIRST_ALLREDUCE_TIMEOUT)
        run_with_whole_timeout(plan, &result);
    if (!found)
        local_check_ask_torch(check, &result);
    if (config->apply_fix && allreduce_failed(&result)) {
        say_warning("the check failed, so --apply-fix looks for a workaround: %s", result.failure);
        found = hung ? found : find_workaround(check, &result, began, &advice);
        say_warning("--apply-fix: %s", text_get(&advice));
        if (found)
            apply(check, found, fixes, &result);
    } else if (found) {
        add_advice(&result, advice.data);
    }
    return result;
}
