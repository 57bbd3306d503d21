#include "launcher/watch/performance.h"

#include "base/file.h"
#include "base/host.h"
#include "health/gpus/nvidia.h"
#include "launcher/gpus/numa.h"

/* Seconds between the samples of a rank. One is taken as a heartbeat comes, but not sooner than the
 * first interval, and without a heartbeat after the second. */
#define SAMPLE_INTERVAL 0.5
#define WITHOUT_HEARTBEAT 1.5
#define CHILDREN_INTERVAL 4
/* At most this many are read from /proc in a second. More ranks stretch the intervals. */
#define RANKS_A_SECOND 200
/* NVML's readings. */
#define GPU_READING_LASTS 5 /* seconds */
#define LOAD_READINGS 5     /* the present load is smoothed over about this many */
/* Growth of memory is extrapolated to at most this many times as long as it was observed. */
#define FORECAST_FACTOR 100

static void reset_rank(struct rank_performance *rank, int number, int64_t memory_peak)
{
    *rank = (struct rank_performance){.row = {.rank = number,
                                              .gpu = -1,
                                              .workers = -1,
                                              .memory = -1,
                                              .memory_peak = memory_peak,
                                              .awaited = -1,
                                              .memory_limit = -1,
                                              .memory_seconds_left = -1}};
}

void performance_begin_attempt(struct performance *performance, const struct plan *plan)
{
    const struct gpu_set *used = &plan->allocation->used;
    struct gpu_performance *gpus = xcalloc(used->count, sizeof *gpus);
    for (size_t i = 0; i < used->count; i++) {
        const struct gpu *gpu = used->items[i];
        struct gpu_row row = {.index = gpu->index, .load_peak = -1, .memory_peak = -1};
        if (i < performance->gpu_count && performance->gpus[i].row.index == gpu->index)
            row = performance->gpus[i].row; /* for its peaks */
        row.memory_used = -1;
        row.memory_total = gpu->memory_total;
        gpus[i] = (struct gpu_performance){row, .load = -1, .mean_load = -1};
    }
    free(performance->gpus);
    performance->gpus = gpus;
    performance->gpu_count = used->count;
    looks_free(&performance->reference);
    /* The same rank keeps its peak, which may be why the last attempt was killed. */
    FOR_EACH (rank, *performance) {
        looks_free(&rank->looks);
        reset_rank(rank, rank->row.rank, rank->row.memory_peak);
    }
    if (performance->world_size != plan->membership.world_size ||
        (performance->count && performance->items[0].row.rank != plan->membership.first_rank))
        performance->count = 0;
    performance->world_size = plan->membership.world_size;
    performance->uses_torch = performance->has_optimizer = false;
    performance->began = performance->children_read_at = clock_now();
    performance->progress.longest_wait = plan->config->limits.hang_warn;
    progress_next_attempt(&performance->progress);
}

static struct rank_performance *find_rank(struct performance *performance, int number)
{
    size_t at = 0;
    for (size_t end = performance->count; at < end;) {
        size_t middle = (at + end) / 2;
        if (performance->items[middle].row.rank == number)
            return &performance->items[middle];
        if (performance->items[middle].row.rank < number)
            at = middle + 1;
        else
            end = middle;
    }
    APPEND(performance->items, performance->count)->pid = 0;
    struct rank_performance *rank = &performance->items[at];
    memmove(rank + 1, rank, (performance->count - 1 - at) * sizeof *rank);
    reset_rank(rank, number, -1);
    return rank;
}

void performance_add_work(struct performance *performance, struct reporter *reporter,
                          const json_t *message)
{
    struct work before = reporter->counted;
    struct work *now = &reporter->counted;
    work_read(now, message, reporter->pid);
    struct rank_performance *rank = find_rank(performance, reporter->rank);
    struct progress_reading *own = &rank->progress;
    own->steps += now->steps - before.steps;
    own->last_step = fmax(own->last_step, now->last_step);
    rank->batches += now->batches - before.batches;
    if (reporter->collectives > 0 && reporter->collectives < INT64_MAX / 4)
        rank->collectives = reporter->collectives;
    if (own->kind < BY_STEPS && own->steps > 0) {
        own->kind = BY_STEPS;
        own->began = now->first_step;
    } else if (own->kind < BY_BATCHES && rank->batches > 0) {
        own->kind = BY_BATCHES;
        own->began = now->first_batch;
    } else if (!own->kind && rank->collectives) {
        own->kind = BY_COLLECTIVES;
        own->began = now->heard_at;
    }

    double *counters = rank->sample.seconds;
    counters[COUNTER_DATA] += now->data - before.data;
    counters[COUNTER_EPOCH_STARTS] += now->epoch_starts - before.epoch_starts;
    counters[COUNTER_GC] += now->gc - before.gc;
    looks_add(&rank->looks, json_object_get(message, "looks"));
    if (now->batches)
        rank->row.workers = now->workers;
    performance->uses_torch = true;
    performance->has_optimizer |= now->has_optimizer;
}

static void note_progress(struct performance *performance, double now)
{
    struct progress_reading best = {0};
    int64_t events = 0;
    FOR_EACH (rank, *performance) {
        events = MAX(events, rank->progress.steps + rank->batches + rank->collectives);
        if (rank->progress.kind > best.kind || rank->progress.steps > best.steps)
            best = rank->progress;
    }
    best.events = events;
    best.began = fmax(best.began, performance->began);
    if (best.kind > performance->progress.last.kind) { /* all samples so far were of the start */
        FOR_EACH (rank, *performance) {
            rank->samples = (struct samples){0};
            looks_free(&rank->looks);
        }
        FOR_ARRAY (gpu, performance->gpus, performance->gpu_count)
            gpu->load_count = 0;
    }
    progress_note(&performance->progress, &best, now);
}

static void sample_rank(const struct progress *progress, struct rank_performance *rank,
                        const struct work *work, const struct watched_gpu *gpu, double now)
{
    struct sample *sample = &rank->sample;
    double *counters = sample->seconds;
    if (gpu && sample->time > 0 && gpu->read_at > fmax(0, now - GPU_READING_LASTS)) {
        double seconds = now - sample->time;
        if (gpu->load >= 0) {
            counters[COUNTER_GPU_READ] += seconds;
            counters[COUNTER_GPU_BUSY] += seconds * (double)gpu->load / 100;
        }
        /* A healthy GPU at full load is at its power limit, so that reason does not count. */
        if (gpu->slowdown > 0 && gpu->slowdown & (NV_SLOWED_BY_HEAT | NV_SLOWED_BY_BRAKE))
            counters[COUNTER_THROTTLE] += seconds;
        rank->knows_throttle |= gpu->slowdown >= 0;
    }

    /* The time for which the training thread could run, but had no CPU. A kernel that does not
     * count it writes 0. */
    int thread = work->native_thread > 0 ? work->native_thread : work->pid;
    struct label folder = make_label("/proc/%d/task/%d", work->pid, thread);
    double waited = rank->progress.kind ? (double)file_number(folder.text, "schedstat", " ") : 0;
    if (waited > 0) {
        if (thread == rank->thread)
            counters[COUNTER_CPU] += (waited - rank->cpu_wait) / 1e9;
        rank->thread = thread;
        rank->cpu_wait = waited;
    }

    struct rank_row *row = &rank->row;
    row->gpu = gpu ? gpu->gpu->index : -1;
    int64_t memory = (int64_t)proc_memory(rank->pid);
    if (memory >= 0)
        row->memory = memory;
    row->memory_peak = MAX(row->memory_peak, memory);
    sample->memory = (double)(row->memory + row->children_memory);
    const double counts[] = {[BY_NOTHING] = now,
                             [BY_COLLECTIVES] = (double)rank->collectives,
                             [BY_BATCHES] = (double)rank->batches,
                             [BY_STEPS] = (double)progress_steps(progress)};
    sample->progress = counts[progress->last.kind];
    sample->time = now;
    samples_add(&rank->samples, sample);
}

static void sample_ranks(struct performance *performance, const struct gpu_monitor *monitor,
                         double now)
{
    struct rank_list trainers = ranks_training(monitor->ranks);
    size_t count = (size_t)(trainers.end - trainers.first);
    double least = fmax(SAMPLE_INTERVAL, (double)count / RANKS_A_SECOND);
    if (now < performance->began + least)
        return;
    FOR_EACH (rank, *performance)
        rank->active = false;
    FOR_RANKS (trainer, trainers) {
        const struct work *work = &trainer->hook.work;
        if (!trainer->process.running || trainer->stopped || rank_is_leaving(trainer))
            continue;
        struct rank_performance *rank = find_rank(performance, trainer->number);
        /* Another launcher outlives its ranks, and is not one of them. */
        rank->active = work->steps || work->batches || rank->progress.kind < BY_BATCHES;
        double since = now - rank->sample.time;
        bool is_due = work->heard_at > rank->sample.time || since >= WITHOUT_HEARTBEAT;
        if (!rank->active || since < least || !is_due)
            continue;
        /* Its GPU is the one on which NVML lists it, or else the one that goes with its rank. */
        rank->pid = rank_pid(trainer);
        const struct watched_gpu *gpu = gpu_monitor_find(monitor, rank->pid);
        bool has_gpu =
            monitor->plan->allocation->chosen || trainer->uses_gpu || trainer->hook.uses_cuda;
        bool has_its_own = trainer->gpu || count == monitor->count;
        if (!gpu && has_gpu && (has_its_own || monitor->count == 1))
            gpu = &monitor->items[has_its_own ? trainer - trainers.first : 0];
        sample_rank(&performance->progress, rank, work, gpu, now);
    }

    if (now < performance->children_read_at + (CHILDREN_INTERVAL * least / SAMPLE_INTERVAL))
        return;
    performance->children_read_at = now;
    FOR_EACH (rank, *performance) {
        if (!rank->active)
            continue;
        const struct job_snapshot *job = children_snapshot();
        rank->row.children_memory = 0;
        FOR_EACH (process, *job)
            if (process->proc.pid != rank->pid && descends_from(process, rank->pid))
                rank->row.children_memory += (int64_t)fmax(0, proc_memory(process->proc.pid));
    }
}

/* A reading from after its rank has left would hide what the job used. */
static bool is_in_use(const struct performance *performance, int index)
{
    bool any = false;
    FOR_EACH (rank, *performance) {
        if (rank->row.gpu == index)
            return rank->active;
        any |= rank->active;
    }
    return any;
}

void performance_step(struct performance *performance, const struct gpu_monitor *monitor)
{
    double now = clock_now();
    note_progress(performance, now);
    sample_ranks(performance, monitor, now);
    for (size_t i = 0; i < monitor->count; i++) {
        const struct watched_gpu *use = &monitor->items[i];
        struct gpu_performance *gpu = &performance->gpus[i];
        struct gpu_row *row = &gpu->row;
        if (use->read_at <= gpu->read_at || !is_in_use(performance, row->index))
            continue;
        gpu->read_at = use->read_at;
        row->memory_used = use->memory_used;
        row->memory_total = use->memory_total;
        row->memory_peak = MAX(row->memory_peak, use->memory_used);
        row->load_peak = MAX(row->load_peak, use->load);
        double load = (double)use->load;
        if (load >= 0) {
            gpu->mean_load += (load - gpu->mean_load) / ++gpu->load_count;
            gpu->load += (load - gpu->load) / fmin(gpu->load_count, LOAD_READINGS);
        }
    }
}

double performance_trains_since(const struct performance *performance, bool has_succeeded)
{
    const struct progress_reading *last = &performance->progress.last;
    bool awaits_step = performance->has_optimizer && !has_succeeded;
    if (last->kind >= BY_BATCHES || (last->kind && !awaits_step))
        return last->began;
    return performance->uses_torch && !has_succeeded ? INFINITY : 0;
}

double performance_stalled_for(const struct performance *performance)
{
    if (isinf(performance_trains_since(performance, false)))
        return 0;
    return progress_stalled_for(&performance->progress, clock_now());
}

struct looks performance_median(const struct performance *performance)
{
    AUTO_FREE struct looks *all = xcalloc(performance->count, sizeof *all);
    for (size_t i = 0; i < performance->count; i++)
        all[i] = performance->items[i].looks;
    return looks_median(all, performance->count);
}

static struct rank_row make_row(const struct rank_performance *rank, struct delay delay,
                                bool is_live)
{
    struct rank_row row = rank->row;
    row.host = xstrdup(host_name());
    if (row.memory < 0)
        row.children_memory = -1;

    struct shares judged = samples_judge(&rank->samples, is_live);
    /* With no sign of training, the host may just be importing or preparing. */
    const bool measures[] = {[COUNTER_DATA] = rank->batches,
                             [COUNTER_CPU] = rank->thread,
                             [COUNTER_GC] = rank->progress.kind,
                             [COUNTER_THROTTLE] = rank->knows_throttle};
    for (int cause = 0; cause < CAUSE_COUNT; cause++) {
        if (!measures[cause]) {
            judged.spent[cause] = -1;
            continue;
        }
        strv_add(&row.measured, bottleneck_causes[cause]);
        if (judged.holds_back[cause])
            strv_add(&row.bottlenecks, bottleneck_causes[cause]);
    }
    if (!rank->batches)
        judged.spent[COUNTER_EPOCH_STARTS] = -1;
    if (judged.seconds <= 0)
        return row;
    row.shares = xcalloc(1, sizeof judged);
    *row.shares = judged;

    if (delay.share >= 0) {
        strv_add(&row.measured, bottleneck_causes[CAUSE_STRAGGLER]);
        /* While its GPU has work, a late host delays no other rank. */
        row.awaited = fmax(0, fmin(delay.share, judged.gpu_idle));
    }
    if (row.awaited >= LEAST_SHARE) {
        strv_add(&row.bottlenecks, bottleneck_causes[CAUSE_STRAGGLER]);
        row.awaited_at = copy_or_null(delay.place);
    }
    return row;
}

/* All ranks of a node take from the same memory, so they have one forecast. A row keeps its growth
 * only if that matters to the forecast. */
static void add_forecast(struct usage_rows *usage, double total, double seen_for)
{
    struct host_memory memory = {.left = -1};
    if (total > 0)
        memory = host_limits_memory();
    double left = (double)memory.left / fmax(total, 1);
    bool is_near = left >= 0 && left < FORECAST_FACTOR * seen_for;
    FOR_ARRAY (row, usage->ranks, usage->rank_count) {
        if (is_near && (double)row->memory_growth >= total / 10 / usage->local_ranks) {
            row->memory_limit = memory.left_under;
            row->memory_seconds_left = left;
        } else {
            row->memory_growth = -1;
        }
    }
}

json_t *performance_usage(const struct performance *performance, bool is_live)
{
    struct usage_rows usage = {
        .cpus = -1, .local_ranks = (int)performance->count, .world_size = performance->world_size};
    /* Under another launcher, we started one process, and know the ranks only as they report. */
    if (usage.world_size <= 1)
        usage.world_size = usage.local_ranks;
    FOR_ARRAY (gpu, performance->gpus, performance->gpu_count) {
        struct gpu_row row = gpu->row;
        row.host = xstrdup(host_name());
        row.load = llround(is_live ? gpu->load : gpu->mean_load);
        *APPEND(usage.gpus, usage.gpu_count) = row;
    }
    struct looks reference = performance->reference;
    if (!reference.count)
        reference = performance_median(performance);
    double growth = 0; /* of all ranks' memory */
    double seen_for = 0;
    FOR_EACH (rank, *performance) {
        struct delay delay = straggler_judge(&rank->looks, &reference, usage.world_size);
        struct rank_row row = make_row(rank, delay, is_live);
        double seconds;
        double rate = samples_memory_growth(&rank->samples, &seconds);
        row.memory_growth = (int64_t)rate;
        growth += rate;
        if (rate > 0)
            seen_for = fmax(seen_for, seconds);
        if (row.bottlenecks.count && usage.cpus < 0) { /* only the advice needs it */
            struct cpus allowed = cpus_allowed();
            usage.cpus = host_limits_cpus(cpus_count(&allowed));
        }
        *APPEND(usage.ranks, usage.rank_count) = row;
    }
    add_forecast(&usage, growth, seen_for);
    json_t *object = fields_write(&usage, node_usage_fields);
    fields_free(&usage, node_usage_fields);
    return object;
}

/* Four digits, for steps that take microseconds or hours. */
static double round_speed(double speed)
{
    return strtod(make_label("%.4g", speed).text, NULL);
}

void performance_describe(const struct performance *performance, struct record *record,
                          json_t *bottleneck)
{
    const struct progress *progress = &performance->progress;
    int64_t steps = progress_steps(progress);
    bool has_steps = steps > 0 || performance->has_optimizer;
    if (!has_steps && !performance->uses_torch && !json_is_object(bottleneck))
        return;
    struct training *training = record->performance = xcalloc(1, sizeof *training);
    *training = (struct training){steps, .stalled_for = -1, .bottleneck = json_incref(bottleneck)};
    double now = 0;
    double speed = progress_mean_speed(progress);
    if (record_is_live(record)) {
        now = clock_now();
        speed = progress_speed_now(progress, now);
        if (performance_stalled_for(performance) > 0)
            training->stalled_for = performance_stalled_for(performance);
    }
    training->steps_per_second = round_speed(speed);
    struct plot *plot = training->plot = xcalloc(1, sizeof *plot);
    double speeds[PLOT_COLUMNS];
    size_t columns = progress_plot(progress, now, speeds, &plot->interval);
    FOR_ARRAY (column, speeds, columns)
        *APPEND(plot->speeds, plot->count) = round_speed(*column);
    if (!columns) /* it has made no steps yet */
        free_at(&training->plot);
    if (!has_steps) {
        training->steps = -1;
        strv_add(&training->not_measured, "steps");
    }
    for (int cause = 0; cause <= CAUSE_STRAGGLER; cause++)
        if (!usage_measures(record->usage, cause))
            strv_add(&training->not_measured, bottleneck_causes[cause]);
}
