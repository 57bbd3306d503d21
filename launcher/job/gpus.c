#include "launcher/job/gpus.h"

#include "base/host.h"
#include "launcher/console/console.h"
#include "launcher/gpus/query.h"
#include "launcher/job/nodes.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"
#include "launcher/queue/queue.h"

/* In seconds. */
#define OPTIONAL_QUERY_SECONDS 10 /* for the driver, if the job can start without its answer */
#define SECONDS_TO_RESERVE 1 /* for another launcher to get all of its slots, or release them */
#define NOTICE_EVERY 600
#define SECONDS_FOR_THE_DRIVER 600 /* how long a waiting job tolerates a failing driver */
#define RETRY_THE_DRIVER_AFTER 3
#define SECONDS_FOR_OTHER_NODES 3
#define LONGEST_HOLD (SECONDS_TO_KEEP / 1.5) /* about() adds up to a half */
#define SECONDS_TO_TELL_OTHERS 30            /* that this node has given up */

#define MOST_MOVES 2 /* enough to try each GPU of a pair; further failures have another cause */

static bool joined_before_waiting; /* it has asked for its first round, and not yet taken part */
/* For about how many seconds it keeps its GPUs for the other nodes. */
static double hold = SECONDS_FOR_OTHER_NODES;

/* From half of `seconds` to one and a half, so that launchers do not collide twice. */
static double about(double seconds)
{
    unsigned char chance;
    random_bytes(&chance, sizeof chance);
    return seconds * (0.5 + (chance / 256.0));
}

/* Starting CUDA takes time. But it may leave out a card that NVML shows, so a number that it has
 * not confirmed could put a job with only some of the GPUs on someone else's. */
static bool needs_cudas_order(const struct config *config, const struct inventory *inventory)
{
    if (!config->gpus && starts_with(env_get(config->env, "CUDA_VISIBLE_DEVICES"), "GPU-"))
        return false;
    FOR_EACH (gpu, *inventory) {
        /* By default the fastest comes first, and GeForce cards of one name differ in clocks. */
        bool may_differ =
            !same_text(gpu->name, inventory->items->name) || strstr(gpu->name, "GeForce");
        bool is_unsorted = gpu > inventory->items && strcmp(gpu[-1].bus_id, gpu->bus_id) >= 0;
        if (may_differ || is_unsorted || gpu->mps || gpu->mig_enabled)
            return true;
    }
    /* The numbers do not matter to a job that gets every card. */
    if (config->sharing.auto_count)
        return (size_t)config->sharing.auto_count != inventory->count;
    struct allocation guess;
    bool takes_all = allocation_make(&guess, config, NULL, inventory, &(struct error){0}) == 0 &&
                     guess.used.count == inventory->count;
    allocation_free(&guess);
    return !takes_all;
}

/* A job that `is_waiting` reads the links and CUDA's numbers only if its last reading has none. */
static int query(struct job *job, enum inventory_depth depth, bool is_waiting, struct error *err)
{
    const struct config *config = job->config;
    struct inventory *inventory = &job->inventory;
    AUTO_INVENTORY struct inventory old = *inventory;
    bool has_read = is_waiting && old.driver == DRIVER_READY;
    struct gpu_query query = {config->env, config->check.timeout,
                              has_read ? INVENTORY_FAULTS : depth, .keeps_driver = true};
    bool counts_gpus = config->count == COUNT_GPUS || config->count == COUNT_AUTO;
    if (!config->gpus && !config->check.enabled && !counts_gpus)
        query.timeout = fmin(query.timeout, OPTIONAL_QUERY_SECONDS);
    allocation_free(&job->allocation);
    *inventory = (struct inventory){0};
    job->check_began = loop_now();
    query_gpus(inventory, &query);
    FOR_EACH (gpu, *inventory) {
        const struct gpu *before = inventory_find(&old, gpu->uuid);
        if (!has_read || !before)
            continue;
        gpu->nvlink_peers = before->nvlink_peers;
        FOR_EACH (distance, before->pcie_distances)
            numbers_add(&gpu->pcie_distances, *distance);
    }
    if (has_read && old.cuda_order.count)
        inventory_set_order(inventory, &old.cuda_order);
    else if (!supervisor_stop_requests()->first && needs_cudas_order(config, inventory))
        query_order(inventory, &query);
    return supervisor_check_stop(err);
}

static int allocate(struct job *job, const char *picked, struct error *err)
{
    if (allocation_make(&job->allocation, job->config, picked, &job->inventory, err) < 0)
        return -1;
    return plan_check(job->config, &job->allocation, err);
}

/* Reads the GPUs that the job already has again. */
static int read_again(struct job *job, struct error *err)
{
    AUTO_FREE char *same = gpu_uuid_list(&job->allocation.used);
    if (query(job, INVENTORY_FAULTS, false, err) < 0)
        return -1;
    return allocate(job, same, err);
}

/* Launchers that start together may not have seen each other. Each has reserved before it reads, so
 * at least one sees the sum. It reads twice, since one reading can miss a name. */
static bool has_passed_limit(const struct job *job, unsigned before)
{
    unsigned limit = (unsigned)job->config->sharing.max_gpus;
    for (int reading = 0; limit && reading < 2; reading++) {
        AUTO_SNAPSHOT struct snapshot after = snapshot_take(&job->inventory, job->config->env);
        if (snapshot_own_gpus(&after) > MAX(limit, before))
            return true;
    }
    return false;
}

/* `wanted` is a given list, or NULL for auto. While other launchers are in the middle of taking
 * GPUs, this tries again for a moment. */
static enum pick reserve(struct job *job, const struct gpu_set *wanted, struct error *err)
{
    const struct sharing_config *sharing = &job->config->sharing;
    for (double deadline = loop_now() + SECONDS_TO_RESERVE;; supervisor_pause(about(0.015))) {
        AUTO_SNAPSHOT struct snapshot snapshot = snapshot_take(&job->inventory, job->config->env);
        struct reservations *reserved = &snapshot.reserved;
        AUTO_GPU_SURVEY struct gpu_survey survey = {.excluded = job->bad_gpus};
        enum pick pick = gpu_survey(&survey, job->config, &job->inventory, wanted, reserved, err);
        if (sharing->max_gpus && survey.needed > (size_t)sharing->max_gpus) {
            error_set(err, EXIT_USAGE,
                      "the job needs %zu GPUs, so it could never start with --max-gpus %d; raise "
                      "the limit, or ask for fewer GPUs",
                      survey.needed, sharing->max_gpus);
            return PICK_NEVER;
        }
        if (pick == PICK_NEVER)
            return pick;
        bool soon = sharing->wait >= 0 && queue_ask(&survey, &snapshot, sharing, err) == TURN_NEXT;
        FOR_EACH (reservation, *reserved)
            soon |= !*reservation->job;
        if (survey.available.count >= survey.needed) {
            AUTO_GPU_SET struct gpu_set picked = {0};
            gpu_pick_closest(&picked, &survey.available, survey.needed);
            if (reservation_try(&job->reserved, &picked, reserved, job->id.text) &&
                !has_passed_limit(job, snapshot_own_gpus(&snapshot))) {
                AUTO_FREE char *list = gpu_uuid_list(&picked);
                if (!wanted && allocate(job, list, err) < 0)
                    return PICK_NEVER;
                return PICKED;
            }
            reservation_release(&job->reserved);
            error_set(err, EXIT_SETUP, "other launchers are taking GPUs at the same moment");
            soon = true;
        }
        if (!soon || loop_now() >= deadline)
            return PICK_LATER;
        if (sharing->wait > 0) /* so that those who collided have an order */
            queue_join(false);
    }
}

static enum pick try_once(struct job *job, bool is_waiting, struct error *err)
{
    const struct config *config = job->config;
    bool is_auto = config->sharing.auto_count > 0;
    if (query(job, is_auto ? INVENTORY_ALL : INVENTORY_FAULTS, is_waiting, err) < 0)
        return PICK_NEVER;
    if (is_auto && !config->dry_run && job->inventory.driver != DRIVER_BROKEN)
        return reserve(job, NULL, err);
    if (allocate(job, NULL, err) < 0)
        return PICK_NEVER;
    if (config->dry_run)
        return PICKED;
    if (config->sharing.wait >= 0)
        return reserve(job, &job->allocation.used, err);
    reservation_join(&job->reserved, &job->allocation.used, job->id.text);
    return PICKED;
}

static void say_waiting(const struct job *job, bool first, const struct error *why)
{
    AUTO_TEXT struct text leftovers = {0};
    (first ? say_verbose : say)("waiting: %s", why->text);
    gpu_pick_describe_leftovers(&leftovers, &job->inventory);
    if (leftovers.length)
        say("%s", leftovers.data + strlen("\n"));
}

/* A static node joins before it waits. A wrong address then shows at once, and all nodes end if one
 * is stopped. A c10d node must not: the endpoint may still be that of an earlier job, which would
 * refuse this node, or take it as a spare. */
static void announce_queued(struct job *job, size_t place)
{
    const struct sharing_config *sharing = &job->config->sharing;
    const struct gpu_set *wanted = &job->allocation.used;
    int ranks = job->allocation.ranks;
    if (sharing->auto_count) {
        wanted = NULL;
        ranks = allocation_count_ranks(job->config, sharing->auto_count);
    }
    if (job->config->meeting.rdzv.is_static && !cluster_has_others()) {
        nodes_meet(job, ranks);
        cluster_request_join();
        joined_before_waiting = true;
    }
    size_t count = (size_t)sharing->auto_count;
    AUTO_FREE char *need = gpu_describe_need(wanted, count, sharing->min_free);
    bool is_plain = !wanted && !sharing->min_free;
    struct label name = sharing->name ? make_label(" (%.60s)", sharing->name) : (struct label){""};
    say("queued %s%s: place %zu, needs %s", job->id.text, name.text, place,
        is_plain ? make_label("%zu GPU%s", count, plural(count)).text : need);
    job_status_queued(job, need);
    writer_set_idle(true);
}

/* After a first try has failed with `err`. The time of --wait counts from `began`. */
static int wait_in_queue(struct job *job, double began, struct error *err)
{
    double limit = job->config->sharing.wait;
    double deadline = began + limit;
    double next_notice = 0;
    double driver_deadline = INFINITY; /* it is finite while the driver fails */
    if (limit < 0) {
        AUTO_TEXT struct text advice = {0};
        if (!gpu_pick_describe_leftovers(&advice, &job->inventory))
            text_printf(&advice,
                        "\n--wait waits for GPUs that are in use%s; gpulaunch ps shows more",
                        job->config->sharing.min_free ? "" : ", and --min-free SIZE shares them");
        return FAIL(err, EXIT_SETUP, "%.3700s%s", err->text, advice.data);
    }
    for (bool first = true; loop_now() < deadline; first = false) {
        size_t place = queue_join(isfinite(driver_deadline));
        if (loop_now() >= next_notice) {
            say_waiting(job, first, err);
            next_notice = loop_now() + NOTICE_EVERY;
        }
        if (first)
            announce_queued(job, place);
        say_progress("waiting for GPUs: place %zu", place);
        if (isfinite(driver_deadline))
            supervisor_pause(fmin(RETRY_THE_DRIVER_AFTER, deadline - loop_now()));
        else
            while (!cluster_is_stopping() && queue_sleep(deadline))
                ;
        if (supervisor_check_stop(err) < 0)
            return -1;
        if (cluster_is_stopping())
            return cluster_interrupt(err);

        enum pick pick = try_once(job, true, err);
        if (pick == PICKED) {
            say("got the GPUs after %s", show_duration(loop_now() - began).text);
            return 0;
        }
        if (pick == PICK_LATER) {
            driver_deadline = INFINITY;
            continue;
        }
        /* A long wait asks the driver thousands of times, so one failure must not end it. */
        if (job->inventory.driver == DRIVER_READY || supervisor_stop_requests()->first ||
            loop_now() >= driver_deadline)
            return -1;
        if (isinf(driver_deadline)) {
            say_warning("%s\nstill waiting, for up to %s, for the driver to answer", err->text,
                        show_duration(SECONDS_FOR_THE_DRIVER).text);
            driver_deadline = loop_now() + SECONDS_FOR_THE_DRIVER;
        }
    }
    return FAIL(err, EXIT_SETUP, "--wait gave up after %s: %s", show_duration(limit).text,
                err->text);
}

/* Finishes what a first try with the result `pick` has begun. */
static int finish_taking(struct job *job, enum pick pick, double began, struct error *err)
{
    bool has_waited = pick == PICK_LATER && wait_in_queue(job, began, err) == 0;
    queue_leave();
    writer_set_idle(false);
    if (has_waited) /* CUDA's numbers change if a GPU was lost meanwhile */
        return read_again(job, err);
    return pick == PICKED ? 0 : -1;
}

int gpus_take(struct job *job, struct error *err)
{
    double began = loop_now();
    int result = finish_taking(job, try_once(job, false, err), began, err);
    if (!job->allocation.used.count)
        query_release_driver();
    if (result < 0) /* a node that leaves before its round has begun would be waited for */
        cluster_await_round(loop_now() + SECONDS_TO_TELL_OTHERS, &(struct error){0});
    return result;
}

void gpus_use(struct job *job)
{
    AUTO_TEXT struct text places = {0};
    job_make_env(job);
    allocation_describe(&places, &job->allocation);
    if (places.length)
        say("%s", places.data);
}

bool gpus_are_provisional(const struct job *job)
{
    return job->config->sharing.wait >= 0 && !job->attempts && cluster_has_others();
}

/* The other nodes are late, so the job shows as queued. */
static void stand_by(struct job *job)
{
    if (gpus_are_provisional(job)) {
        reservation_release(&job->reserved);
        query_release_driver();
        say("waiting for the other nodes; this node's GPUs are free for other jobs meanwhile");
    }
    job_status_queued(job, "the other nodes");
    say_progress("waiting for the other nodes");
}

static int join_round(struct job *job, struct error *err)
{
    double end = job_deadline(job);
    timeline_enter(&job->timeline, TIME_QUEUED);
    if (!joined_before_waiting)
        cluster_request_join();
    int placed = cluster_await_round(fmin(end, loop_now() + SECONDS_FOR_OTHER_NODES), err);
    if (placed)
        return placed;
    stand_by(job);
    placed = cluster_await_round(end, err);
    if (!placed)
        return FAIL(err, EXIT_TIMEOUT, "--time-limit has run out");
    return placed;
}

/* The time of --wait counts from the launch, however often this happens.
 *
 * On hosts that are always busy, the nodes would never have GPUs within the same few seconds. So
 * the hold doubles each time that another job has taken the GPUs that this node released. */
static enum gathering retake(struct job *job, struct error *err)
{
    enum pick pick = try_once(job, false, err);
    /* An elastic job may have stopped its ranks for this node, and must not wait for it. */
    bool leaves = pick == PICK_LATER && rdzv_is_elastic(&job->config->meeting.rdzv) &&
                  !cluster_state().is_endpoint;
    if (leaves) {
        say("this node's GPUs were taken while it waited for the other nodes");
        cluster_disconnect();
    }
    if (finish_taking(job, pick, 0, err) < 0)
        return GPUS_FAILED;
    job_status_queued(job, "the other nodes");
    hold = pick == PICKED ? SECONDS_FOR_OTHER_NODES : fmin(2 * hold, LONGEST_HOLD);
    if (pick != PICKED)
        say("other jobs took the GPUs that this node released, so it keeps these for about %s",
            show_duration(hold).text);
    nodes_meet(job, job->allocation.ranks);
    return leaves ? GPUS_LATE : GPUS_RETAKEN;
}

/* Tells the others whether this node had to take GPUs again, and holds its GPUs for `patience`
 * seconds of the wait for them. Returns 1 if no node had to, 0 if one did, or -1. */
static int agree(struct job *job, int turn, bool retook, double patience, struct error *err)
{
    struct label key = cluster_key("gpus", turn);
    /* The answer has the field if any node's post has it. */
    cluster_post(key.text, retook ? json_pack("{sb}", "retook", true) : json_object(), 0);
    double deadline = loop_now() + patience;
    while (loop_now() < deadline && !cluster_has_answer(key.text) && !cluster_is_stopping())
        supervisor_wait(deadline);
    if (loop_now() >= deadline)
        stand_by(job);
    json_auto_t *answer = cluster_await(key.text, err);
    if (!answer)
        return -1;
    return !field_bool(answer, "retook");
}

/* A node may release its GPUs after it has posted. So the nodes post again, until none of them had
 * to take GPUs again. */
enum gathering gpus_gather(struct job *job, struct error *err)
{
    enum gathering result = GPUS_KEPT;
    if (!cluster_has_others())
        return result;
    if (join_round(job, err) < 0)
        return GPUS_FAILED;
    double query_seconds = 0;
    for (int turn = 0, agreed = 0;; turn++) {
        bool retakes = job->reserved.was_released;
        if (retakes) {
            result = retake(job, err);
            query_seconds = loop_now() - job->check_began;
        }
        if (agreed || result == GPUS_FAILED || result == GPUS_LATE)
            return result;
        /* The time is random, or two jobs that each hold what the other needs would swap for ever.
         * It grows with the driver's, or two slow nodes would each release before the other posts.
         */
        double patience = about(hold) + (2 * query_seconds);
        agreed = agree(job, turn, retakes || joined_before_waiting, patience, err);
        joined_before_waiting = false;
        if (agreed < 0)
            return GPUS_FAILED;
    }
}

/* Reserves the idle GPU that goes best with `kept`; NULL if there is none. */
static const struct gpu *reserve_spare(struct job *job, const struct gpu_set *kept)
{
    AUTO_RESERVATIONS struct reservations seen = reservations_read(job->config->env);
    for (;;) {
        AUTO_GPU_SURVEY struct gpu_survey survey = {.excluded = job->bad_gpus};
        gpu_survey(&survey, job->config, &job->inventory, NULL, &seen, &(struct error){0});
        const struct gpu *spare = gpu_pick_nearest(kept, &survey.available);
        if (!spare ||
            reservation_try(&job->reserved, &(struct gpu_set){&spare, 1}, &seen, job->id.text))
            return spare;
    }
}

/* Each bad GPU is exchanged in its place, so that the other ranks keep theirs. */
int gpus_renew(struct job *job, const char *verdict, struct error *err)
{
    if (!job->config->sharing.auto_count)
        return read_again(job, err);
    /* A lost GPU has its UUID and its name only in the old inventory. */
    AUTO_INVENTORY struct inventory old = job->inventory;
    AUTO_GPU_SET struct gpu_set used = job->allocation.used;
    job->inventory = (struct inventory){0};
    job->allocation.used = (struct gpu_set){0};
    if (query(job, INVENTORY_ALL, false, err) < 0)
        return -1;
    AUTO_GPU_SURVEY struct gpu_survey survey = {.excluded = job->bad_gpus};
    gpu_survey(&survey, job->config, &job->inventory, NULL, &(struct reservations){0},
               &(struct error){0});
    AUTO_GPU_SET struct gpu_set own = {0};
    FOR_EACH (place, used) {
        const struct gpu *gpu = inventory_find(&job->inventory, (*place)->uuid);
        if (gpu)
            gpu_set_add(&own, gpu);
    }
    int moved = 0;
    FOR_EACH (place, used) {
        const struct gpu *gpu = *place;
        if (job->inventory.driver != DRIVER_READY ||
            gpu_set_position(&survey.usable, inventory_find(&job->inventory, gpu->uuid)) >= 0)
            continue;
        if (!strv_has(&job->bad_gpus, gpu->uuid))
            strv_add(&job->bad_gpus, gpu->uuid);
        const struct gpu *spare = reserve_spare(job, &own);
        if (!spare) {
            say_warning("%s %s, but no other GPU is idle to take its place", gpu_label(gpu).text,
                        verdict);
            continue;
        }
        say_always("%s %s; the job moves to %s", gpu_label(gpu).text, verdict,
                   gpu_label(spare).text);
        reservation_release_gpu(&job->reserved, gpu->uuid);
        gpu_set_add(&own, spare);
        *place = spare;
        moved++;
    }
    AUTO_FREE char *list = gpu_uuid_list(&used);
    return allocate(job, list, err) < 0 ? -1 : moved;
}

/* The one GPU or the pair that the failure comes from, or none. `report` gets a line if probes of
 * subsets have shown which. */
static struct gpu_set find_suspects(const struct local_check *check, struct text *report)
{
    struct gpu_set suspects = {0};
    if (check->failed_on) {
        gpu_set_add(&suspects, check->failed_on);
        return suspects;
    }
    double busbw = field_number(check->summary, "busbw_gbps");
    double floor = check->config->check.min_busbw;
    bool too_slow = busbw > 0 && busbw < floor;
    if (!check->probe_failed && !too_slow)
        return suspects;
    const struct gpu_set *all = &check->plan.gpus;
    if (all->count > 1)
        say("the check has failed; looking for the GPU at fault");
    struct diagnosis diagnosis = allreduce_diagnosis(&check->plan, NULL, loop_now());
    /* A subset may be a little slower than the whole without being at fault. */
    suspects = diagnosis_narrow(&diagnosis, all, too_slow ? fmin(floor, 1.5 * busbw) : 0, report);
    bool each_fails_alone = suspects.count == all->count && diagnosis.reproduced;
    if (suspects.count > 2 || each_fails_alone)
        gpu_set_free(&suspects);
    return suspects;
}

/* Of a pair that fails only together, the first is left out. If the second then fails with another
 * GPU too, the first was the wrong choice, and may be used again. */
static const struct gpu *choose_gpu(struct job *job, struct gpu_moves *moves,
                                    const struct gpu_set *suspects)
{
    FOR_EACH (gpu, *suspects) {
        if (same_text((*gpu)->uuid, moves->kept.text)) {
            set_text(&job->bad_gpus.items[moves->left_out], "");
            return *gpu;
        }
    }
    if (suspects->count == 2) {
        moves->left_out = job->bad_gpus.count;
        moves->kept = make_label("%s", suspects->items[1]->uuid);
    }
    return suspects->items[0];
}

bool gpus_move_after_check(struct job *job, struct gpu_moves *moves, struct error *err)
{
    const struct sharing_config *sharing = &job->config->sharing;
    if (!sharing->auto_count || moves->count == MOST_MOVES || supervisor_stop_requests()->first)
        return false;
    AUTO_TEXT struct text report = {0};
    AUTO_GPU_SET struct gpu_set suspects = find_suspects(&job->checked, &report);
    if (supervisor_check_stop(err) < 0 || !suspects.count)
        return false;
    const struct gpu *gpu = choose_gpu(job, moves, &suspects);
    if (strv_has(&job->bad_gpus, gpu->uuid)) /* a restart has just found no GPU to replace it */
        return false;
    strv_add(&job->bad_gpus, gpu->uuid);
    moves->count++;
    say_always("%.*s%s", (int)strcspn(err->text, "\n"), err->text, text_get(&report));
    /* All GPUs may be failing, so one is blamed only if the others are known to work. */
    bool others_work = job->checked.plan.gpus.count > 1 && (report.length || job->attempts);
    const char *verdict = suspects.count == 1 && others_work ? "has gone bad" : "may be faulty";
    struct error ignored; /* the failed check stays the cause */
    bool moved;
    if (sharing->wait <= 0 || job->attempts || cluster_has_others()) {
        /* A job that has run, or that other nodes wait for, only takes an idle GPU. */
        moved = gpus_renew(job, verdict, &ignored) > 0;
    } else {
        /* A waiter holds nothing, so the job gives up all its GPUs, and goes back to its place. */
        say_always("%s %s; waiting for other GPUs", gpu_label(gpu).text, verdict);
        reservation_release(&job->reserved);
        moved = gpus_take(job, &ignored) == 0;
    }
    return supervisor_check_stop(err) == 0 && moved;
}
