#include "launcher/watch/misuse_warnings.h"

#include "launcher/config/options.h"
#include "launcher/ranks/interpreter.h"

#define SECONDS_TO_FORM_A_GROUP 60

void misuse_review_settings(const struct config *config)
{
    if (config->nccl_timeout == 0 && env_get(config->env, "NCCL_TIMEOUT"))
        say("NCCL_TIMEOUT is passed on, but neither NCCL nor PyTorch reads it; --nccl-timeout sets "
            "the real limit");
    if (ends_in_blank(config->command.items[config->command.count - 1]))
        say_warning("%s", BLANK_AFTER_BACKSLASH);
    if (config->check.forced && !config->check.enabled)
        say_warning("--force-check has no effect with --no-check");
    if (config->nccl_timeout > 0 && !config->hook)
        say_warning(
            "--nccl-timeout needs the hook to set PyTorch's timeout, so with --no-hook it sets "
            "only DEEPSPEED_TIMEOUT");
}

void misuse_review_count(const struct config *config, const struct allocation *allocation)
{
    if (allocation->ranks > 1 && !config->exec && program_starts_ranks(&config->command))
        say_warning("this command starts its own ranks, and gpulaunch starts it %d times; to start "
                    "it once, use gpulaunch exec",
                    allocation->ranks);
    if (config->count == COUNT_DEFAULT && !config->gpus && !config->exec &&
        !slurm_is_task(config->meeting.slurm) && allocation->visible.count > 1 &&
        env_get(config->env, "CUDA_VISIBLE_DEVICES"))
        say("CUDA_VISIBLE_DEVICES shows %zu GPUs, but one rank starts, as under torchrun; for one "
            "on each, add --nproc-per-node %zu",
            allocation->visible.count, allocation->visible.count);
}

static void review_groups(struct misuse *misuse, const struct rank_watch *watch, bool finished)
{
    size_t on_gpus = 0;
    for (size_t i = 0; i < watch->count; i++) {
        const struct rank_state *rank = &watch->states[i];
        if (rank->formed_group)
            return;
        on_gpus += rank->uses_gpu && rank->reporter; /* without the hook, we would not know */
    }
    if (on_gpus < 2)
        return;
    if (misuse->on_gpus_since == 0)
        misuse->on_gpus_since = loop_now();
    if (!finished && loop_now() < misuse->on_gpus_since + SECONDS_TO_FORM_A_GROUP)
        return;
    misuse->warned_of_no_group = true;
    say_warning("%zu ranks use GPUs but formed no process group, so each works alone\nan OpenMMLab "
                "script needs --launcher pytorch; a DataParallel script needs --nproc-per-node 1",
                on_gpus);
}

static void review_nccl_timeout(struct misuse *misuse, const struct rank_watch *watch,
                                bool finished)
{
    for (size_t i = 0; i < watch->count; i++)
        misuse->timeout_settled |= watch->states[i].formed_group;
    if (misuse->timeout_settled ||
        (!finished && loop_now() < watch->began + (5 * SECONDS_TO_FORM_A_GROUP)))
        return;
    misuse->timeout_settled = true;
    say_warning("--nccl-timeout was not applied to any process group; it does not work through "
                "exec, a Python wrapper, mp.spawn, or python -I, -E or -S");
}

void misuse_review_ranks(struct misuse *misuse, const struct rank_watch *watch, bool finished)
{
    if (!misuse->warned_of_no_group)
        review_groups(misuse, watch, finished);
    const struct config *config = watch->plan->config;
    if (config->nccl_timeout > 0 && config->hook)
        review_nccl_timeout(misuse, watch, finished);
    for (const struct rank_state *rank = watch->states; rank < watch->states + watch->count;
         rank++) {
        if (rank->visible && config->gpus && !misuse->warned_of_visible) {
            misuse->warned_of_visible = true;
            say_warning("rank %d changed CUDA_VISIBLE_DEVICES to '%.100s', so it may run on other "
                        "GPUs than --gpus chose; remove that line from the script",
                        rank->rank, rank->visible);
        }
        if (rank->longer_timeout > 0 && !misuse->warned_of_timeout) {
            misuse->warned_of_timeout = true;
            say_always(
                "the script's own timeout of %s is longer than --nccl-timeout %s, so it is kept",
                show_duration(rank->longer_timeout).text, show_duration(config->nccl_timeout).text);
        }
    }
}
