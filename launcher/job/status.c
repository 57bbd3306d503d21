#include "launcher/job/status.h"

#include "base/file.h"
#include "base/host.h"
#include "base/secret.h"
#include "launcher/cluster/host_node.h"
#include "launcher/config/options.h"
#include "launcher/console/console.h"
#include "launcher/job/control_server.h"
#include "launcher/ranks/capture.h"
#include "launcher/records/folder.h"

#define SECONDS_FOR_A_SUMMARY 60
/* The record is written often at first, when people watch, and then at a tenth of the job's age, to
 * spare a file server. */
#define LEAST_RECORD_INTERVAL 2
#define RECORDS_IN_ITS_AGE 10
/* The nodes' usage goes to the endpoint this often, but from no more than this many a second. */
#define SHARE_INTERVAL 2
#define NODES_A_SECOND 50

static int count_nodes(const struct config *config)
{
    return MAX(MAX(config->meeting.rdzv.most, (int)config->hosts.count), 1);
}

static void describe(struct job *job)
{
    const struct config *config = job->config;
    struct record *record = &job->record;
    AUTO_STRV struct strv words = secret_hide_in_words(config->command.items);
    AUTO_STRV struct strv variables = option_variables(config->env);
    if (config->program == PROGRAM_MODULE)
        strv_add(&record->command, "-m");
    strv_add_all(&record->command, words.items);
    record->id = xstrdup(job->id.text);
    record->name = copy_or_null(config->sharing.name);
    record->host = xstrdup(host_name());
    record->place = xstrdup(host_namespace_id(0).text);
    record->folder = getcwd(NULL, 0);
    record->created = clock_read(CLOCK_REALTIME);
    record->exit_code = job->status.nodes = -1;
    if (!record->local_ranks) /* it has no GPUs yet */
        record->local_ranks = -1;
    record->nodes = count_nodes(config);
    record->part_of = copy_or_null(host_node.part_of);
    FOR_EACH (host, config->hosts)
        strv_add(&record->hosts, host->name);
    record->launched_by = xstrdup(command_specs[config->command_id].name);
    record->options = secret_hide_in_words(config->typed_options.items);
    record->variables = secret_hide_in_words(variables.items);
    record->bad_nodes = job->bad_nodes; /* the same array, so it is always current */
    record->repeats = xstrdup(config->rerun.id);
    if (!config->exec)
        record->python = copy_or_null(job->python);
    if (config->gpus && *config->gpus_source != '-')
        record->gpus_from = xstrdup(config->gpus_source);
    else if (!config->gpus && env_get(config->env, "CUDA_VISIBLE_DEVICES"))
        record->gpus_from = xstrdup("CUDA_VISIBLE_DEVICES");
}

int job_status_check_rerun(const struct job *job, struct error *err)
{
    const struct rerun_config *rerun = &job->config->rerun;
    int nodes = count_nodes(job->config);
    int ranks = job->allocation.ranks;
    if (rerun->nodes > 0 && rerun->nodes != nodes)
        return FAIL(err, EXIT_USAGE,
                    "job %s was not started again: it had %d node%s, and would now have %d; start "
                    "rerun as the job was started, or give --nnodes",
                    rerun->id, rerun->nodes, plural((size_t)rerun->nodes), nodes);
    if (rerun->local_ranks > 0 && rerun->local_ranks != ranks)
        return FAIL(err, EXIT_USAGE,
                    "job %s was not started again: it had %d rank%s on its node, and would now "
                    "have %d; give --gpus or --nproc-per-node",
                    rerun->id, rerun->local_ranks, plural((size_t)rerun->local_ranks), ranks);
    return 0;
}

/* Brings the part of the view up to date that `show` asks a running job for. */
static void measure(struct job *job)
{
    if (job->status.follows)
        return;
    struct record *record = &job->record;
    const struct performance *performance = &job->performance;
    bool is_live = record_is_live(record);
    json_auto_t *own = json_pack("[o]", performance_usage(performance, is_live));
    json_auto_t *found = json_incref(job->status.shared_usage);
    if (!found)
        found = bottleneck_find(own);
    /* In a large job, each node has only its own rows. */
    json_t *rows = json_object_get(found, "ranks") ? found : json_array_get(own, 0);
    json_auto_t *answer = json_pack("{sO}", "usage", rows);
    fields_read(record, answer_fields, answer); /* this also clears record->performance */
    record->usage->nodes = job->status.nodes;
    for (size_t i = 0; !is_live && i < record->usage->rank_count; i++)
        record->usage->ranks[i].memory_seconds_left = -1; /* another node may have run for longer */
    performance_describe(performance, record, json_object_get(found, "bottleneck"));
    record->time = timeline_read(job->timeline, &performance->progress,
                                 performance_trains_since(performance, false));
}

/* `show` asks us because the record is written seldom. `ps` reads only records, so that one frozen
 * job cannot delay the list. */
static json_t *answer_show(void *context)
{
    struct job *job = context;
    if (record_is_live(&job->record))
        measure(job);
    return fields_write(&job->record, answer_fields);
}

static void update_view(struct job *job, enum job_state state, const char *waits_for)
{
    struct record *record = &job->record;
    record->state = state;
    set_text(&record->waits_for, waits_for);
    measure(job);
    record->measured_at = clock_read(CLOCK_REALTIME);
    record->attempts = job->attempts;
    record->steps_per_second = record->performance ? record->performance->steps_per_second : -1;
}

static json_t *view_for_hosts(const struct record *record)
{
    json_t *view = fields_write(record, followed_fields);
    fields_add(view, json_pack("{si sO so}", "state", record->state, "bad_nodes", record->bad_nodes,
                               "log_folder", encode_text(record->log_folder)));
    return view;
}

static void write_record(struct job *job)
{
    strv_free(&job->record.output);
    job->record.output = writer_files();
    if (has_text(host_node.log))
        strv_add(&job->record.output, host_node.log);
    if (host_node.id && record_is_live(&job->record))
        host_node_tell(json_pack("{so}", "view", view_for_hosts(&job->record)));
    record_write(job->status.writer, &job->record);
}

static void enter(struct job *job, enum job_state state, const char *waits_for)
{
    if (!job->status.writer) {
        describe(job);
        job->status.writer = record_writer_new(environ, job->id.text);
        result_file_begin(job->report);
        job->control = control_open(&job->record, answer_show, job);
    }
    update_view(job, state, waits_for);
    write_record(job);
    double age = job->began < 0 ? 0 : loop_now() - job->began;
    job->status.record_due =
        loop_now() +
        fmin(RECORD_REWRITE_SECONDS, fmax(LEAST_RECORD_INTERVAL, age / RECORDS_IN_ITS_AGE));
}

/* Under --detach: lets the process that the shell started exit. */
static void release_shell(struct job *job)
{
    record_flush(job->status.writer);
    writer_flush(0.2);
    file_write_all(job->to_shell, "", 1);
    close_at(&job->to_shell);
}

void job_status_queued(struct job *job, const char *waits_for)
{
    timeline_enter(&job->timeline, TIME_QUEUED);
    enter(job, JOB_QUEUED, waits_for);
    if (job->to_shell >= 0)
        release_shell(job);
}

void job_status_starting(struct job *job)
{
    struct record *record = &job->record;
    const struct gpu_set *used = &job->allocation.used;
    record->gpus.count = 0;
    strv_free(&record->gpu_uuids);
    for (size_t i = 0; i < used->count; i++) {
        numbers_add(&record->gpus, used->items[i]->index);
        strv_add(&record->gpu_uuids, used->items[i]->uuid);
    }
    record->local_ranks = job->config->hosts.count ? -1 : job->allocation.ranks;
    set_text(&record->log_folder, job->run_folder);
    bool console_is_kept =
        has_text(host_node.log) || (writer_is_file(STDOUT_FILENO) && writer_is_file(STDERR_FILENO));
    int ranks = record->local_ranks < 0 ? MAX_LOCAL_RANKS : record->local_ranks;
    record->redirected = (job->run_folder || job->config->hosts.count) &&
                         (!console_is_kept || logs_have_only_copy(&job->config->output, ranks));
    enter(job, JOB_STARTING, NULL);
}

static void end_exec_watch(void *context)
{
    struct job_status *status = context;
    loop_unwatch(&status->exec_watch);
    close_at(&status->exec_fd);
}

/* A rank's pipe closes, empty, when its exec succeeds. If one is still open, that wakes the loop.
 */
static bool all_have_begun(struct job_status *status, const struct ranks *ranks)
{
    for (int i = 0; i < ranks->count; i++) {
        const struct child *child = &ranks->items[i].process;
        struct pollfd report = {.fd = child->exec_fd, .events = POLLIN};
        bool is_pending = child->running && poll(&report, 1, 0) < 1;
        if (is_pending && !status->exec_watch) {
            /* It watches a copy, since the pipe is closed when the rank is reaped. */
            status->exec_fd = fcntl(child->exec_fd, F_DUPFD_CLOEXEC, 0);
            status->exec_watch = loop_watch(status->exec_fd, end_exec_watch, status);
        }
        if (is_pending || child->exec_errno || (report.revents & POLLIN))
            return false;
    }
    return true;
}

void job_status_running(struct job *job, const struct ranks *ranks)
{
    struct record *record = &job->record;
    AUTO_STRV struct strv files = writer_files(); /* under --detach they change if a disk fills */
    if (record->started == 0)
        record->started = clock_read(CLOCK_REALTIME);
    bool steps = progress_speed_now(&job->performance.progress, clock_now()) > 0;
    bool has_changed = record->state != JOB_RUNNING || files.count != record->output.count ||
                       steps != (record->steps_per_second > 0);
    if (has_changed || loop_now() >= job->status.record_due)
        enter(job, JOB_RUNNING, NULL);
    if (job->to_shell >= 0 && all_have_begun(&job->status, ranks))
        release_shell(job);
}

void job_status_note_stall(struct job *job, const struct heartbeat *heartbeat)
{
    double stalled = performance_stalled_for(&job->performance);
    /* A deadlock may be reported before the job has made steps to compare a pause with. */
    if (heartbeat->warned_stalled)
        stalled = fmax(stalled, heartbeat->stalled);
    if ((stalled > 0) == (job->record.stalled_since > 0))
        return;
    job->record.stalled_since = stalled > 0 ? clock_read(CLOCK_REALTIME) - stalled : 0;
    job_status_refresh(job);
}

void job_status_refresh(struct job *job)
{
    enter(job, job->record.state, NULL);
}

static void take_view(struct job *job, const json_t *view)
{
    fields_read(&job->record, followed_fields, view);
    job->attempts = job->record.attempts;
    job->status.follows = true;
    const json_t *bad_nodes = json_object_get(view, "bad_nodes");
    for (size_t i = 0; i < json_array_size(bad_nodes); i++)
        array_add_once(job->bad_nodes, json_array_get(bad_nodes, i));
}

void job_status_follow(struct job *job, const json_t *view)
{
    enum job_state state = (enum job_state)MIN(JOB_RUNNING, MAX(0, field_int(view, "state")));
    take_view(job, view);
    if (state == JOB_RUNNING && job->began < 0) {
        job->began = loop_now();
        job->record.started = clock_read(CLOCK_REALTIME);
    }
    enter(job, state, job->record.waits_for);
    if (job->to_shell >= 0 && state != JOB_STARTING)
        release_shell(job);
}

void job_status_take_end(struct job *job, const json_t *end, bool is_leader)
{
    if (!job->ranks_report)
        job->ranks_report = json_array();
    json_array_extend(job->ranks_report, json_object_get(end, "ranks"));
    job->record.survivors |= field_bool(end, "survivors");
    cut_off_add_json(&job->record.cut_off, json_object_get(end, "cut_off"));
    if (!end || !is_leader)
        return;
    take_view(job, json_object_get(end, "view"));
    job->allreduce_report = json_incref(json_object_get(end, "allreduce"));
    job->cluster_report = json_incref(json_object_get(end, "cluster"));
}

void measured_begin_attempt(struct job *job, const struct plan *plan)
{
    timeline_begin_attempt(&job->timeline);
    record_begin_attempt(&job->record, plan->membership.round - 1);
    performance_begin_attempt(&job->performance, plan);
    job->status.nodes = plan->membership.nodes;
    json_decrefp(&job->status.shared_usage);
}

static void take_shared(struct job *job)
{
    json_t *answer = cluster_take(USAGE_KEY);
    if (answer) {
        json_decref(job->status.shared_usage);
        job->status.shared_usage = answer;
        looks_free(&job->performance.reference);
        looks_add(&job->performance.reference, json_object_get(answer, "reference"));
    }
}

void measured_share(struct job *job, bool is_last)
{
    if (!cluster_has_others())
        return;
    take_shared(job);
    job->performance.clock_shift = cluster_clock_shift();
    if (!is_last && loop_now() < job->status.share_at)
        return;
    const struct membership *membership = cluster_membership();
    job->status.share_at =
        loop_now() + fmax(SHARE_INTERVAL, (double)membership->nodes / NODES_A_SECOND);
    if (!job->performance.count)
        return;
    bool is_large = membership->world_size > MOST_RANKS_SHARED;
    json_t *usage = performance_usage(&job->performance, !is_last);
    json_t *ranks = json_object_get(usage, "ranks");
    /* The endpoint passes on no rows of a large job, and needs only these for its verdict. */
    for (size_t i = json_array_size(ranks); is_large && i-- > 0;)
        if (!json_array_size(json_object_get(json_array_get(ranks, i), "bottlenecks")))
            json_array_remove(ranks, i);
    if (membership->first_rank < MOST_RANKS_SHARED) { /* enough to find a typical rank */
        struct looks median = performance_median(&job->performance);
        json_object_set_new(usage, "reference", looks_to_json(&median));
    }
    cluster_share(USAGE_KEY, usage);
}

void measured_end_attempt(struct job *job)
{
    take_shared(job);
    timeline_end_attempt(&job->timeline, &job->performance.progress,
                         performance_trains_since(&job->performance, !job->cause.kind));
    record_end_attempt(&job->record, &job->cause);
}

void job_status_conclude(struct job *job)
{
    const struct cause *cause = &job->cause;
    struct record *record = &job->record;
    if (!record->id)
        describe(job);
    enum job_state state = JOB_SUCCEEDED;
    if (cause->kind)
        state = cause_is_stop(cause) ? JOB_STOPPED : JOB_FAILED;
    update_view(job, job->is_out_of_reach ? JOB_UNKNOWN : state, NULL);
    record->ended = record->measured_at;
    record->exit_code = cause->exit_code;
    record->survivors |= children_any_abandoned();
    record->stalled_since = 0;
    record_set_cause(record, cause);
}

/* What --report has besides the record. */
static json_t *report_fields(const struct job *job)
{
    json_t *fields =
        json_pack("{s[] sO? sO? so}", "ranks", "allreduce", job->allreduce_report, "cluster",
                  job->cluster_report, "cut_off", cut_off_to_json(&job->record.cut_off));
    json_array_extend(json_object_get(fields, "ranks"), job->ranks_report);
    return fields;
}

void job_status_tell_end(const struct job *job)
{
    const struct record *record = &job->record;
    json_t *end = report_fields(job);
    fields_add(end, json_pack("{so so sb}", "view", view_for_hosts(record), "cause",
                              record->cause ? cause_to_json(record->cause) : json_null(),
                              "survivors", record->survivors));
    host_node_tell(json_pack("{so}", "end", end));
}

void job_status_write_report(struct job *job)
{
    json_auto_t *report = record_to_shown(&job->record);
    fields_add(report, report_fields(job));
    AUTO_FREE char *text = encode_document(report);
    struct error err;
    if (result_file_write(job->report, text, &err) == 0)
        return;
    if (job->cause.kind) {
        say_warning("%s", err.text);
        return;
    }
    cause_set(&job->cause, CAUSE_OUTPUT, EXIT_SETUP, "the ranks succeeded, but gpulaunch %s",
              err.text);
    job_status_conclude(job);
}

void job_status_say_summary(const struct job *job)
{
    if (job->began < 0 || loop_now() < job->began + SECONDS_FOR_A_SUMMARY)
        return;
    const struct record *record = &job->record;
    struct training training = {.steps = -1, .steps_per_second = -1};
    if (record->performance)
        training = *record->performance;
    AUTO_TEXT struct text text = {0};
    if (training.steps >= 0)
        text_printf(&text, "%lld step%s", (long long)training.steps,
                    plural((size_t)training.steps));
    else
        text_printf(&text, "steps were not measured");
    if (training.steps_per_second >= 0)
        text_printf(&text, ", %s a second", show_speed(training.steps_per_second).text);
    text_printf(&text, "; %s in all", show_duration(record->time.spent[TIME_TOTAL]).text);
    if (training.steps > 0)
        text_printf(&text, ", %s of it training",
                    show_duration(record->time.spent[TIME_TRAINING]).text);
    if (json_is_object(training.bottleneck))
        say("%s. %s", text.data, field_text(training.bottleneck, "message"));
    else
        say("%s; see gpulaunch show %s", text.data, record->id);
}

void job_status_ended(struct job *job)
{
    const struct config *config = job->config;
    /* A job of a sweep that could not start must still count for `wait`. */
    bool was_refused =
        config->sharing.name && !config->dry_run && job->cause.exit_code != EXIT_USAGE;
    if (!job->status.writer && was_refused)
        job->status.writer = record_writer_new(environ, job->id.text);
    if (!job->status.writer)
        return;
    write_record(job);
    record_flush(job->status.writer);
}
