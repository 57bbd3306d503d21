#include "launcher/job/gpu_wait.h"

#include "base/abstract_socket.h"
#include "base/host.h"
#include "launcher/gpus/auto_pick.h"
#include "launcher/gpus/query.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"

#define OPTIONAL_QUERY_SECONDS 10
#define SECONDS_TO_RESERVE 1 /* for another launcher to get all of its slots, or release them */
#define LONGEST_SLEEP 3
#define SECONDS_FOR_EACH_WAITER 0.5
#define LONGEST_SHARED_SLEEP 120
#define WAITER_PREFIX "waiter/"
#define NOTICE_EVERY 600
#define SECONDS_FOR_THE_DRIVER 600 /* how long a waiting job tolerates a failing driver */

/* With `same_order`, as while a job waits, CUDA is not asked again. */
static int query(struct job *job, enum inventory_depth depth, bool same_order, struct error *err)
{
    const struct config *config = job->config;
    bool needed = config->gpus || config->check.enabled || config->count == COUNT_GPUS ||
                  config->count == COUNT_AUTO;
    AUTO_STRV struct strv order = strv_copy(same_order ? job->inventory.cuda_order.items : NULL);
    allocation_free(&job->allocation);
    inventory_free(&job->inventory);
    job->check_began = loop_now();
    query_gpus(
        &job->inventory,
        &(struct gpu_query){.env = config->env,
                            .timeout = needed ? config->check.timeout
                                              : fmin(config->check.timeout, OPTIONAL_QUERY_SECONDS),
                            .depth = depth,
                            .in_order = true,
                            .known_order = order});
    return supervisor_check_stop(err);
}

static int allocate(struct job *job, const char *list, struct error *err)
{
    if (allocation_make_from(&job->allocation, job->config, list, &job->inventory, err) < 0)
        return -1;
    return plan_check(job->config, &job->allocation, err);
}

static char *uuid_list(const struct gpu_set *gpus)
{
    struct text list = {0};
    for (size_t i = 0; i < gpus->count; i++)
        text_item(&list, ",", "%s", gpus->gpus[i]->uuid);
    return text_take(&list);
}

/* Random delays keep launchers that collided from colliding again. */
static void sleep_up_to(double seconds)
{
    unsigned char chance;
    random_bytes(&chance, sizeof chance);
    supervisor_pause(seconds * (0.5 + (chance / 512.0)));
}

static bool someone_is_reserving(const struct reservations *reserved)
{
    for (size_t i = 0; i < reserved->count; i++)
        if (!*reserved->items[i].job)
            return true;
    return false;
}

static enum pick reserve(struct gpu_set *picked, struct job *job, const struct gpu_set *wanted,
                         struct error *err)
{
    for (double deadline = loop_now() + SECONDS_TO_RESERVE;; sleep_up_to(0.02)) {
        AUTO_RESERVATIONS struct reservations seen = reservations_read(job->config->env);
        enum pick pick;
        while ((pick = gpu_pick(picked, job->config, &job->inventory, wanted, &seen, err)) ==
                   PICKED &&
               !reservation_try(&job->reserved, picked, &seen, job->id.text))
            gpu_set_free(picked);
        if (pick != PICK_LATER || !someone_is_reserving(&seen) || loop_now() >= deadline)
            return pick;
    }
}

static enum pick try_once(struct job *job, bool same_order, struct error *err)
{
    const struct config *config = job->config;
    AUTO_GPU_SET struct gpu_set picked = {0};
    bool is_auto = config->sharing.auto_count > 0;
    if (query(job, is_auto || config->sharing.min_free ? INVENTORY_ALL : INVENTORY_FAULTS,
              same_order, err) < 0)
        return PICK_NEVER;
    if (is_auto && !config->dry_run && job->inventory.driver != DRIVER_BROKEN) {
        enum pick pick = reserve(&picked, job, NULL, err);
        AUTO_FREE char *list = uuid_list(&picked);
        return pick == PICKED && allocate(job, list, err) < 0 ? PICK_NEVER : pick;
    }
    if (allocate(job, is_auto ? NULL : config->gpus, err) < 0)
        return PICK_NEVER;
    if (config->dry_run)
        return PICKED;
    if (config->sharing.wait >= 0)
        return reserve(&picked, job, &job->allocation.used, err);
    reservation_join(&job->reserved, &job->allocation.used, job->id.text);
    return PICKED;
}

/* A long wait asks the driver thousands of times, so one failure must not end it. */
static enum pick try_again(struct job *job, double *failing_since, struct error *err)
{
    enum pick pick = try_once(job, true, err);
    if (pick != PICK_NEVER || job->inventory.driver == DRIVER_READY ||
        supervisor_stop_requests()->first) {
        *failing_since = INFINITY;
        return pick;
    }
    if (isinf(*failing_since))
        say_warning("%s\nstill waiting, for up to %s, for the driver to answer", err->text,
                    show_duration(SECONDS_FOR_THE_DRIVER).text);
    *failing_since = fmin(*failing_since, loop_now());
    return loop_now() < *failing_since + SECONDS_FOR_THE_DRIVER ? PICK_LATER : PICK_NEVER;
}

int gpu_wait_count_ranks(struct job *job, struct error *err)
{
    if (try_once(job, false, err) == PICK_NEVER)
        return -1;
    reservation_release(&job->reserved);
    int gpus = job->config->sharing.auto_count;
    return gpus ? allocation_count_ranks(job->config, gpus) : job->allocation.ranks;
}

static enum pick agree(struct job *job, enum pick own, int turn, struct error *err)
{
    struct cluster *cluster = job->cluster;
    AUTO_FREE char *lack = xformat("on node %d (%s) %s", cluster_membership(cluster)->node_rank,
                                   host_name(), own == PICKED ? "" : err->text);
    json_auto_t *answer = cluster_agree(
        cluster, cluster_key("gpus", turn).text,
        own == PICKED ? json_object() : json_pack("{so}", "lack", encode_text(lack)), err);
    if (!answer)
        return PICK_NEVER;
    if (!json_object_get(answer, "lack"))
        return PICKED;
    if (job->config->sharing.wait >= 0)
        reservation_release(&job->reserved);
    error_set(err, EXIT_SETUP, "%s", field_text(answer, "lack"));
    return PICK_LATER;
}

static void enter_queue(struct job *job)
{
    AUTO_TEXT struct text need = {0};
    gpu_pick_describe_need(&need, job->config,
                           job->config->sharing.auto_count ? NULL : &job->allocation.used);
    if (job->cluster)
        text_printf(&need, ", and the other nodes' GPUs");
    job_status_queued(job, text_get(&need));
}

/* However many jobs wait on this host, together they ask the driver twice a second or so. */
static void sleep_in_queue(double waited, double left)
{
    double began = loop_now();
    sleep_up_to(fmin(fmin(0.2 + (waited / 4), LONGEST_SLEEP), left + 0.01));
    while (!supervisor_stop_requests()->first && loop_now() < began + left) {
        AUTO_STRV struct strv waiters = {0};
        abstract_list(&waiters, WAITER_PREFIX, 0);
        double more = began + fmin(left, LONGEST_SHARED_SLEEP) - loop_now();
        more = fmin(more, began + (SECONDS_FOR_EACH_WAITER * (double)waiters.count) - loop_now());
        if (more <= 0 || waiters.count < 2)
            return;
        sleep_up_to(fmin(more, LONGEST_SLEEP) + 0.2);
    }
}

static int refuse(const struct job *job, struct error *err)
{
    AUTO_TEXT struct text advice = {0};
    if (!gpu_pick_describe_leftovers(&advice, &job->inventory))
        text_printf(&advice, "\n--wait waits for GPUs that are in use%s; gpulaunch ps shows more",
                    job->config->sharing.min_free ? "" : ", and --min-free SIZE shares them");
    return FAIL(err, EXIT_SETUP, "%.3700s%s", err->text, advice.data);
}

static int take(struct job *job, int first_turn, struct error *err)
{
    const struct sharing_config *sharing = &job->config->sharing;
    double began = loop_now();
    double next_notice = began;
    double failing_since = INFINITY;
    AUTO_CLOSE int waiter = -1;
    for (int turn = first_turn;; turn++) {
        bool queued = turn > first_turn;
        enum pick pick = queued ? try_again(job, &failing_since, err) : try_once(job, false, err);
        if (job->cluster && pick != PICK_NEVER)
            pick = agree(job, pick, turn, err);
        double waited = loop_now() - began;
        if (pick == PICKED && queued) {
            say("got the GPUs after %s", show_duration(waited).text);
            return gpu_wait_renew(job, err); /* CUDA's numbers change if a GPU was lost */
        }
        if (pick != PICK_LATER)
            return pick == PICKED ? 0 : -1;
        if (sharing->wait < 0)
            return refuse(job, err);
        if (waited >= sharing->wait)
            return FAIL(err, EXIT_SETUP, "--wait gave up after %s: %s",
                        show_duration(sharing->wait).text, err->text);
        if (loop_now() >= next_notice) {
            AUTO_TEXT struct text leftovers = {0};
            gpu_pick_describe_leftovers(&leftovers, &job->inventory);
            say("waiting%s%s: %s%s", isinf(sharing->wait) ? "" : " up to ",
                isinf(sharing->wait) ? "" : show_duration(sharing->wait - waited).text, err->text,
                text_get(&leftovers));
            next_notice = loop_now() + NOTICE_EVERY;
        }
        if (!queued) {
            AUTO_FREE char *name = xformat(WAITER_PREFIX "%s", job->id.text);
            waiter = abstract_bind(name);
            enter_queue(job);
        }
        sleep_in_queue(waited, sharing->wait - waited);
        if (supervisor_check_stop(err) < 0)
            return -1;
    }
}

int gpu_wait_take(struct job *job, struct error *err)
{
    return take(job, 0, err);
}

enum retake gpu_wait_retake(struct job *job, bool released, struct error *err)
{
    const struct rdzv_settings *rdzv = &job->config->meeting.rdzv;
    if (rdzv->is_static)
        return GPUS_KEPT;
    enum pick own = released ? try_once(job, false, err) : PICKED;
    if (own == PICK_LATER && rdzv_is_elastic(rdzv) && !cluster_state(job->cluster).is_endpoint)
        return GPUS_LOST;
    enum pick all = own == PICK_NEVER ? own : agree(job, own, 0, err);
    if (all == PICK_LATER && job->config->sharing.wait >= 0)
        return take(job, 1, err) < 0 ? GPUS_FAILED : GPUS_TAKEN;
    if (all == PICK_LATER)
        say("waiting: %s", err->text);
    for (int turn = 1; all == PICK_LATER; turn++)
        all = agree(job, PICKED, turn, err);
    if (all != PICKED)
        return GPUS_FAILED;
    return released ? GPUS_TAKEN : GPUS_KEPT;
}

int gpu_wait_renew(struct job *job, struct error *err)
{
    AUTO_FREE char *same = uuid_list(&job->allocation.used);
    if (query(job, INVENTORY_FAULTS, false, err) < 0)
        return -1;
    return allocate(job, job->config->sharing.auto_count ? same : job->config->gpus, err);
}
