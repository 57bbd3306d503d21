#include "launcher/watch/misuse_warnings.h"

#include "base/parse.h"
#include "health/ranks/evidence.h"
#include "launcher/config/options.h"
#include "launcher/gpus/numa.h"

/* The thresholds, in seconds. */
#define SECONDS_TO_FORM_A_GROUP 60 /* once the ranks use their GPUs */
#define SECONDS_TO_START 300       /* before a limit is said to have no effect */
/* One rank may be in one init_process_group, and another in the next. */
#define SECONDS_BETWEEN_GROUPS 1

#define IN_PDB "rank %d has stopped in pdb, but "
#define LEAVE_OUT                                                                                  \
    "\nleave out rank= and world_size=, and do not set RANK or WORLD_SIZE in the script"
#define KEEP_ADDRESS                                                                               \
    "\nleave out init_method=, and do not set MASTER_ADDR or MASTER_PORT in the script"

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
    int ranks = allocation->ranks;
    const struct slurm_job *slurm = &config->meeting.slurm;
    struct cpus allowed = cpus_allowed();
    int cpus = cpus_count(&allowed);
    if (slurm->cpus > 0)
        cpus = MIN(cpus, slurm->cpus);
    if (slurm->nodes && ranks > cpus)
        say_warning("%d ranks share %d CPU%s, which slows training; give %s --cpus-per-task=%d or "
                    "more",
                    ranks, cpus, plural((size_t)cpus),
                    slurm->tasks ? "srun (and sbatch)" : "sbatch", ranks);
    if (config->exec)
        return;

    /* Azure ML, Vertex AI and Volcano describe the nodes with the ranks' own variables. */
    int size;
    if (parse_int(env_get(config->env, "WORLD_SIZE"), 2, INT_MAX, &size)) {
        int least = config->meeting.rdzv.least;
        int most = config->meeting.rdzv.most;
        bool counts_nodes = size >= least && size <= most;
        bool counts_ranks = size % ranks == 0 && size / ranks >= least && size / ranks <= most;
        if (most == 1 && (!counts_ranks || env_get(config->env, "RANK")))
            say_warning(
                "the inherited WORLD_SIZE=%d is overwritten, and this node trains alone; if it "
                "counts nodes, add --nnodes $WORLD_SIZE --node-rank $RANK --master-addr "
                "$MASTER_ADDR --master-port $MASTER_PORT; else unset it",
                size);
        else if (!counts_nodes && !counts_ranks)
            say_warning(
                "the inherited WORLD_SIZE=%d is overwritten, since the job has %d nodes, and %d "
                "rank%s on this one; correct --nnodes or --nproc-per-node, or unset it",
                size, most, ranks, plural((size_t)ranks));
    }

    if (ranks > 1 && program_starts_ranks(&config->command))
        say_warning("this command starts its own ranks, and gpulaunch starts it %d times; to start "
                    "it once, use gpulaunch exec",
                    ranks);
    size_t visible = allocation->visible.count;
    bool has_chosen = config->count != COUNT_DEFAULT || config->gpus || config->meeting.role;
    if (!has_chosen && visible > 1 && env_get(config->env, "CUDA_VISIBLE_DEVICES"))
        say("CUDA_VISIBLE_DEVICES shows %zu GPUs, but one rank starts, as under torchrun; for one "
            "on each, add --nproc-per-node %zu",
            visible, visible);
}

static bool is_waiting(const struct rank *rank)
{
    struct group_arguments given = rank->hook.group;
    bool is_known = given.port > 0 && given.rank >= 0 && given.world_size > 0;
    bool is_joining = rank->process.running && rank->hook.phase == RANK_JOINING;
    return is_known && is_joining && loop_now() > rank->moved_at + SECONDS_BETWEEN_GROUPS;
}

/* Finds arguments of init_process_group with which the group can never form. */
static void review_group(const struct rank *rank, struct rank_list all,
                         const struct membership *job)
{
    struct group_arguments given = rank->hook.group;
    bool has_jobs_size = !rank->is_child && given.world_size == job->world_size;
    bool is_on_other_node = has_jobs_size && job->node_rank > 0;
    bool wants_more =
        !rank->is_child && given.world_size > job->world_size && given.port == job->master_port;
    if (wants_more && job->world_size == 1) { /* it may start the others itself */
        const struct job_snapshot *processes = children_snapshot();
        FOR_EACH (process, *processes)
            wants_more &= process->proc.parent != rank->hook.reporter;
    }
    if (given.rank >= given.world_size)
        say_warning_once("rank %d called init_process_group as rank %d of only %d" LEAVE_OUT,
                         rank->number, given.rank, given.world_size);
    else if (wants_more)
        say_warning_once(
            "rank %d waits in init_process_group for %d ranks, but the job has %d" LEAVE_OUT,
            rank->number, given.world_size, job->world_size);
    else if (is_on_other_node && given.rank != rank->number && given.rank == rank->local)
        say_warning_once("rank %d called init_process_group as rank %d, its local rank, which a "
                         "rank on node 0 has too" LEAVE_OUT,
                         rank->number, given.rank);
    else if (is_on_other_node && given.on_loopback &&
             !is_one_of(job->master_addr, "127.* localhost ::1"))
        say_warning_once(
            "rank %d looks for rank 0 on its own host, but that runs on %s" KEEP_ADDRESS,
            rank->number, job->master_addr);

    for (const struct rank *earlier = all.first; earlier < rank; earlier++) {
        struct group_arguments other = earlier->hook.group;
        if (!is_waiting(earlier))
            continue;
        if (other.port != given.port) {
            if (has_jobs_size && other.world_size == given.world_size)
                say_warning_once("rank %d waits in init_process_group on port %d, and rank %d on "
                                 "port %d" KEEP_ADDRESS,
                                 earlier->number, other.port, rank->number, given.port);
        } else if (other.world_size != given.world_size) {
            say_warning_once("rank %d called init_process_group with a world size of %d, and rank "
                             "%d with %d" LEAVE_OUT,
                             earlier->number, other.world_size, rank->number, given.world_size);
        } else if (other.rank == given.rank && given.world_size > 1) {
            say_warning_once("pids %d and %d both called init_process_group as rank %d of %d%s",
                             earlier->hook.reporter, rank->hook.reporter, given.rank,
                             given.world_size, rank->is_child ? "" : LEAVE_OUT);
        }
    }
}

/* Options and GPUs that are of no use until a rank has formed a process group. */
static void review_no_group(struct misuse *misuse, const struct rank_watch *watch, bool finished)
{
    const struct config *config = watch->plan->config;
    int on_gpus = 0;
    FOR_RANKS (rank, ranks_all(watch->ranks)) {
        const struct rank_hook *hook = &rank->hook;
        if (hook->ever_formed_group) {
            misuse->timeout_settled = misuse->hang_timeout_settled = true;
            return;
        }
        misuse->hang_timeout_settled |= rank->sample.touches > 0;
        /* Without the hook, we would not know of its groups. */
        on_gpus += !rank->is_child && hook->uses_torch && (hook->uses_cuda || rank->uses_gpu);
    }
    if (on_gpus > 1 && misuse->on_gpus_since == 0)
        misuse->on_gpus_since = loop_now();
    if (on_gpus > 1 && (finished || loop_now() >= misuse->on_gpus_since + SECONDS_TO_FORM_A_GROUP))
        say_warning_once("%d ranks use GPUs but formed no process group, so each works alone\nan "
                         "OpenMMLab script needs --launcher pytorch; a DataParallel script needs "
                         "--nproc-per-node 1",
                         on_gpus);

    misuse->hang_timeout_settled |= watch_progress(watch).is_armed;
    if (!finished && loop_now() < watch->began + SECONDS_TO_START)
        return;
    if (config->nccl_timeout > 0 && config->hook && !misuse->timeout_settled)
        say_warning("--nccl-timeout was not applied to any process group; it does not work through "
                    "python -I, -E or -S, or a wrapper that replaces PYTHONPATH");
    if (config->limits.hang > 0 && !misuse->hang_timeout_settled) {
        const char *sign =
            watch->ranks->items->hook.python ? "formed a process group" : "loaded the hook";
        say_warning("--hang-timeout %s, since no rank has %s or touched its heartbeat file",
                    finished ? "had no effect" : "has no effect so far", sign);
    }
    misuse->timeout_settled = misuse->hang_timeout_settled = true;
}

/* A rank at a prompt that nobody can see or answer looks like a hang. */
static void review_prompt(const struct config *config, const struct rank *rank)
{
    const struct output_config *output = &config->output;
    int local = rank->local;
    if (output->hidden[local])
        say_warning_once(IN_PDB "--local-ranks-filter hides its prompt; add %d to that list",
                         rank->number, local);
    else if (output->redirects[local] & ~output->tee[local] & STREAM_OUT)
        say_warning_once(IN_PDB "--redirects sends its prompt to a file; use --tee instead",
                         rank->number);
    else if (output->stdin_rank >= 0 && output->stdin_rank != local)
        say_warning_once(IN_PDB "it has no input; give --stdin-rank %d", rank->number, local);
    else if (!rank->hook.has_keyboard)
        say_warning_once(IN_PDB "its input is no terminal; start gpulaunch in one%s", rank->number,
                         config->sharing.detach ? ", without --detach" : "");
}

static void review_rank(struct misuse *misuse, const struct config *config, const struct rank *rank)
{
    const struct rank_hook *hook = &rank->hook;
    if (hook->has_prompted)
        review_prompt(config, rank);
    const char *backend = field_text(hook->counters, "uncounted");
    bool counts_nothing = *backend && hook->collectives < 0 && hook->phase != RANK_JOINING;
    if (counts_nothing && config->limits.hang > 0)
        say_warning_once(
            "--hang-timeout has no effect, since the %.40s back end does not count its "
            "collectives; touch $GPULAUNCH_HEARTBEAT_FILE at each step",
            backend);
    /* Its own launcher decides what becomes of the others, and that sees only an exit. */
    bool lingers = rank->process.running && rank_raised(rank) && !hook->debugging;
    if (rank->is_child && lingers && clock_now() > hook->failed_at + config->shutdown_timeout)
        say_warning_once(
            "rank %d has raised %.80s but has not exited, so its launcher still waits; "
            "to end it, kill %d",
            rank->number, field_text(rank_exception(rank), "type"), hook->reporter);
    if (hook->failure)
        say_warning_once("the hook has failed in rank %d, so a hang there is not seen: %s",
                         rank->number, hook->failure);
    if (hook->visible && !rank->is_child && config->gpus)
        say_warning_once("rank %d changed CUDA_VISIBLE_DEVICES to '%.100s', so it may run on other "
                         "GPUs than --gpus chose; remove that line from the script",
                         rank->number, hook->visible);
    if (hook->longer_timeout > 0 && !misuse->told_of_timeout) {
        misuse->told_of_timeout = true;
        say_always("the script's own timeout of %s is longer than --nccl-timeout %s, so it is kept",
                   show_duration(hook->longer_timeout).text,
                   show_duration(config->nccl_timeout).text);
    }
}

/* A script that catches every error exits with 0, also when its training has broken off. */
static void review_success(const struct ranks *ranks)
{
    bool has_children = ranks->children < ranks->end;
    struct evidence all =
        evidence_of(has_children ? ranks_children(ranks) : ranks_ours(ranks), MOMENT_NOW);
    const struct rank *behind = NULL;
    const struct rank *ahead = NULL;
    FOR_RANKS (rank, all) {
        /* Only a rank that came to Python's exit has sent its last counters. */
        if (!behind && rank->hook.phase == RANK_EXITING && rank->at_end.behind)
            behind = rank;
        else if (!ahead && rank->at_end.ahead)
            ahead = rank;
    }
    bool are_comparable = !all.any_pairs && !all.separate_jobs;
    if (behind && ahead && are_comparable)
        say_warning("every rank exited with 0, but rank %d left while rank %d still needed it for "
                    "a collective; the script may have caught an error",
                    behind->number, ahead->number);
}

void misuse_review_ranks(struct misuse *misuse, const struct rank_watch *watch, bool finished)
{
    const struct config *config = watch->plan->config;
    if (finished)
        review_success(watch->ranks);
    review_no_group(misuse, watch, finished);
    struct rank_list all = ranks_training(watch->ranks);
    AUTO_NUMBERS struct numbers typing = {0};
    FOR_RANKS (rank, all) {
        review_rank(misuse, config, rank);
        if (is_waiting(rank))
            review_group(rank, all, &watch->plan->membership);
        if (rank->hook.debugging && rank->hook.has_keyboard)
            numbers_add(&typing, rank->number);
    }
    if (typing.count < 2)
        return;
    AUTO_TEXT struct text ranks = {0};
    text_add_list(&ranks, "rank", &typing);
    say_warning_once("%s have stopped in pdb, and each line that you type goes to any one of "
                     "them\nstop only one, as torch.distributed.breakpoint(%d) does%s",
                     ranks.data, *typing.items,
                     config->exec ? "" : ", and name its local rank with --stdin-rank");
}
