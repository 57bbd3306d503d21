/* The commands that ask a running job: show, stacks and stop. They are the clients of
 * launcher/job/control_server.h, and may block. */
#include "base/abstract_socket.h"
#include "base/channel.h"
#include "base/parse.h"
#include "base/spawn.h"
#include "launcher/cmd/commands.h"
#include "launcher/cmd/show_screen.h"
#include "launcher/console/console.h"
#include "launcher/records/folder.h"

#define SECONDS_TO_ANSWER 15
#define SECONDS_TO_SHOW 1 /* after that, the record is shown */
#define SECONDS_FOR_THE_FRONT 5

struct call {
    struct channel channel;
    struct proc front; /* the last of the launcher's processes to end; pid 0 if not visible */
    json_t *answer;    /* NULL if it has failed, or if the job has just ended */
    struct error err;  /* its exit code is 0 unless it has failed */
};

#define AUTO_CALL __attribute__((cleanup(call_close)))

static void call_close(struct call *call)
{
    channel_close(&call->channel);
    json_decref(call->answer);
}

static int connect_to(const char *id)
{
    AUTO_CLOSE int fd = abstract_connect(make_label(JOB_LOCK_PREFIX "%s", id).text);
    if (fd < 0 || abstract_peer(fd).uid == geteuid())
        return take_fd(&fd);
    errno = EACCES;
    return -1;
}

/* As record_find. A full id also finds a running job that has no record in these folders. */
static struct record *find_job(struct records *records, const char *command, const char *typed,
                               enum job_choice choice, struct error *err)
{
    struct record *job = record_find(records, command, typed, choice, err);
    AUTO_FREE char *id = parse_clean(or_empty(typed));
    if (job || !record_is_id(id))
        return job;
    AUTO_CLOSE int fd = connect_to(id);
    if (fd < 0)
        return NULL;
    struct record bare = {
        .id = xstrdup(id), .name = xstrdup(""), .state = JOB_RUNNING, .here = true};
    return records_keep(records, &bare);
}

static bool is_readable(const struct channel *channel, int seconds)
{
    return poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, seconds * 1000) > 0;
}

/* Fills all of `call`, which the caller closes in every case. */
static int ask(struct call *call, const struct record *job, const char *question, int seconds)
{
    struct error *err = &call->err;
    struct channel *channel = &call->channel;
    *call = (struct call){.channel.fd = -1};
    if (!job->here)
        return FAIL(
            err, EXIT_SETUP,
            "job %s was started on %s, in another host or container; run gpulaunch %s %s there",
            job->id, job->host, question, job->id);
    channel->fd = connect_to(job->id);
    if (channel->fd < 0 && errno != ECONNREFUSED)
        return FAIL(err, EXIT_SETUP, "cannot reach job %s: %s; see gpulaunch ps", job->id,
                    strerror(errno));
    struct proc supervisor, warden;
    if (proc_read(abstract_peer(channel->fd).pid, &supervisor) &&
        proc_read(supervisor.parent, &warden) && !proc_read(warden.parent, &call->front))
        call->front.pid = 0;
    if (channel->fd < 0 || channel_send(channel->fd, json_pack("{ss}", "ask", question)) < 0)
        return 0;
    while (!(call->answer = channel_next(channel))) {
        if (!is_readable(channel, seconds))
            return FAIL(
                err, EXIT_SETUP,
                "job %s has not answered in %d s: it may be ending, frozen, or stuck on a "
                "file system; the request is still pending, and gpulaunch ps shows the result",
                job->id, seconds);
        if (channel_fill(channel) == 0)
            break;
    }
    return 0;
}

int command_show(const struct config *config, struct error *err)
{
    AUTO_RECORDS struct records records = {config->env, .typed = config->command};
    struct record *job =
        record_find(&records, "show", config->command.items[0], CHOOSE_RUNNING_OR_LAST, err);
    if (!job)
        return -1;
    if (record_is_live(job)) {
        AUTO_CALL struct call call;
        ask(&call, job, "show", SECONDS_TO_SHOW);
        if (json_object_get(call.answer, "time")) { /* the first release has no such answer */
            fields_read(job, answer_fields, call.answer);
            job->measured_at = clock_read(CLOCK_REALTIME);
        }
    }
    AUTO_FREE char *text = NULL;
    if (config->check.json) {
        json_auto_t *shown = record_to_shown(job);
        text = encode_document(shown);
    } else {
        text = show_screen(job, terminal_size(STDOUT_FILENO, 80));
    }
    output_print(text);
    return 0;
}

static int check_reach(const struct record *job, struct error *err)
{
    if (record_is_out_of_reach(job))
        return FAIL(err, EXIT_SETUP, "%s", job->cause->message);
    return 0;
}

int command_stacks(const struct config *config, struct error *err)
{
    AUTO_RECORDS struct records records = {config->env, .typed = config->command};
    struct record *job =
        find_job(&records, "stacks", config->command.items[0], CHOOSE_RUNNING, err);
    if (!job || check_reach(job, err) < 0)
        return -1;
    AUTO_FREE char *name = record_describe(job);
    if (!record_is_live(job))
        return FAIL(err, 1, "%s is not running (%s); see gpulaunch logs %s", name,
                    job_state_names[job->state], job->id);
    AUTO_CALL struct call call;
    if (ask(&call, job, "stacks", SECONDS_TO_ANSWER) < 0) {
        *err = call.err;
        return -1;
    }
    if (!json_object_get(call.answer, "stacks"))
        return FAIL(err, 1, "%s has no running ranks: it is %s; see gpulaunch ps", name,
                    text_or(field_text(call.answer, "state"), "over"));
    AUTO_FREE char *safe = printable(field_text(call.answer, "stacks"));
    puts(safe);
    return 0;
}

static bool may_be_alive(const struct record *job)
{
    return record_is_live(job) || job->state == JOB_UNKNOWN;
}

/* After Ctrl-Z the front stays until its shell continues it, but it holds no resources. */
static bool front_runs(const struct proc *front)
{
    struct proc now;
    return proc_is_alive(front) && proc_read(front->pid, &now) && now.state != 'T';
}

/* Every wait in the job has a timeout, so this one needs none. */
static int await_end(struct call *call, const char *id, char *const *env, const char *name)
{
    struct channel *channel = &call->channel;
    for (bool first = true; channel->fd >= 0; first = false) {
        if (is_readable(channel, 1) && channel_fill(channel) == 0)
            break;
        if (first)
            say("waiting for %s to exit; its ranks have until --shutdown-timeout to save their "
                "work",
                name);
        say_progress("waiting for %s to exit", name);
    }
    double deadline = clock_now() + SECONDS_FOR_THE_FRONT;
    while (front_runs(&call->front) && clock_now() < deadline)
        poll(NULL, 0, 10);
    AUTO_RECORD struct record after = {.state = JOB_UNKNOWN};
    record_read(&after, env, id);
    if (check_reach(&after, &call->err) < 0)
        return -1;
    if (after.survivors)
        return FAIL(&call->err, EXIT_SETUP,
                    "%s has ended, but some of its processes are still running after SIGKILL; its "
                    "output names them, and dmesg may say why",
                    name);
    if (record_is_live(&after))
        return FAIL(&call->err, EXIT_SETUP, "%s did not accept the request; try again", name);
    say("%s has ended", name);
    return 0;
}

/* Returns the exit code. */
static int stop_all(const struct selection *jobs, char *const *env)
{
    spawn_raise_file_limit(); /* each job takes a connection */
    AUTO_FREE struct call *calls = xcalloc(jobs->count, sizeof *calls);
    /* Queued jobs first, or one would start on the GPUs that another has just freed. */
    for (int queued = 1; queued >= 0; queued--) {
        for (size_t i = 0; i < jobs->count; i++) {
            const struct record *job = jobs->items[i];
            if (may_be_alive(job) && (job->state == JOB_QUEUED) == queued)
                ask(&calls[i], job, "stop", SECONDS_TO_ANSWER);
        }
    }
    int exit_code = 0;
    for (size_t i = 0; i < jobs->count; i++) {
        const struct record *job = jobs->items[i];
        struct call *call = &calls[i];
        AUTO_FREE char *name = record_describe(job);
        if (!may_be_alive(job)) {
            say("%s had already ended (%s)", name, job_state_names[job->state]);
            continue;
        }
        if (call->err.exit_code || await_end(call, job->id, env, name) < 0) {
            say_failure("%s", call->err.text);
            exit_code = call->err.exit_code;
        }
        call_close(call);
    }
    return exit_code;
}

/* The jobs that --all stands for. */
static int find_all(struct selection *jobs, struct records *records, struct error *err)
{
    const struct strv *typed = &records->typed;
    const char *name = typed->items[0];
    if (typed->count > 1)
        return FAIL(err, EXIT_USAGE, "stop --all takes one name, but was also given '%s'",
                    typed->items[1]);
    records_read(records, 0);
    AUTO_SELECTION struct selection named = records_named(records, name);
    if (name && !named.count)
        return FAIL(err, EXIT_USAGE, "you have no job named '%.100s'; gpulaunch ps lists your jobs",
                    name);
    *jobs = records_live(records, name);
    if (!jobs->count)
        say("%s", name ? "all jobs of that name had already ended"
                       : "you have no job on this host to stop");
    return 0;
}

int command_stop(const struct config *config, struct error *err)
{
    const struct strv *typed = &config->command;
    AUTO_RECORDS struct records records = {config->env, .typed = config->command};
    AUTO_SELECTION struct selection jobs = {0};
    if (config->sharing.all && find_all(&jobs, &records, err) < 0)
        return -1;
    /* All are found first, so that a mistake in one name stops none. With no name, the NULL that
     * ends the list stands for the only live job. */
    for (size_t i = 0; !config->sharing.all && i < MAX(1, typed->count); i++) {
        struct record *job = find_job(&records, "stop", typed->items[i], CHOOSE_ONLY_LIVE, err);
        if (!job)
            return -1;
        selection_add(&jobs, job);
    }
    return stop_all(&jobs, config->env);
}
