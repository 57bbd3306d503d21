#include "launcher/job/status.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/secret.h"
#include "launcher/console/writer.h"
#include "launcher/job/control_server.h"
#include "launcher/job/detach.h"
#include "launcher/process/children.h"
#include "launcher/ranks/log_dir.h"
#include "launcher/records/record.h"
#include "launcher/records/writer.h"

#include <poll.h>
#include <string.h>
#include <unistd.h>

static json_t *record;

static void put(const char *key, json_t *value)
{
    json_object_set_new(record, key, value);
}

static json_t *now(void)
{
    return json_real(clock_read(CLOCK_REALTIME));
}

/* Under --detach they change if a disk fills. Gives whether they have. */
static bool update_output(void)
{
    AUTO_STRV struct strv files = writer_files();
    json_t *listed = json_object_get(record, "output");
    size_t known = json_array_size(listed);
    for (size_t i = known; i < files.count; i++)
        json_array_append_new(listed, record_text(record, files.items[i]));
    return files.count > known;
}

static json_t *command_words(const struct config *config)
{
    AUTO_STRV struct strv safe = secret_hide_in_words(config->command.items);
    json_t *words = json_array();
    if (config->program == PROGRAM_MODULE)
        json_array_append_new(words, json_string("-m"));
    for (size_t i = 0; i < safe.count; i++)
        json_array_append_new(words, record_text(record, safe.items[i]));
    return words;
}

static void open_record(const struct job *job)
{
    const struct config *config = job->config;
    if (record)
        return;
    AUTO_FREE char *folder = getcwd(NULL, 0);
    record = json_pack("{si ss so sn}", "schema", RECORD_SCHEMA, "id", job->id.text, "name",
                       encode_text(config->sharing.name), "state");
    put("command", command_words(config));
    put("folder", record_text(record, folder));
    fields_add(record, json_pack("{so ss so sn sn s[] s[] sn sn sn s[] sn}", "host",
                                 encode_text(host_name()), "place", host_place(0).text, "created",
                                 now(), "started", "ended", "gpus", "gpu_uuids", "waits_for",
                                 "exit_code", "cause", "output", "log_folder"));
    result_file_begin(config->files.result);
    control_open(job->id.text);
}

static void enter(const struct job *job, const char *state)
{
    put("state", json_string(state));
    update_output();
    control_set_state(state);
    record_write(record, job->config->env);
}

void job_status_queued(struct job *job, const char *need)
{
    open_record(job);
    put("waits_for", encode_text(need));
    enter(job, "queued");
    if (detach_is_awaited()) {
        record_flush();
        detach_release();
    }
}

void job_status_starting(const struct job *job)
{
    open_record(job);
    put("waits_for", json_null());
    put("gpus", gpu_set_indices(&job->allocation.used));
    put("gpu_uuids", gpu_set_uuids(&job->allocation.used));
    if (job->run_folder) {
        put("log_folder", record_text(record, job->run_folder));
        put("redirected",
            json_boolean(logs_matter(&job->config->output, job->allocation.ranks) ||
                         !writer_is_file(STDOUT_FILENO) || !writer_is_file(STDERR_FILENO)));
    }
    enter(job, "starting");
}

/* A rank's pipe closes, empty, when its exec succeeds. */
static bool all_have_begun(const struct ranks *ranks)
{
    for (int i = 0; i < ranks->count; i++) {
        const struct child *child = &ranks->items[i].child;
        struct pollfd report = {.fd = child->exec_fd, .events = POLLIN};
        if (child->exec_errno ||
            (child->running && (poll(&report, 1, 10) < 1 || (report.revents & POLLIN))))
            return false;
    }
    return true;
}

void job_status_step(const struct job *job, struct rank_watch *watch)
{
    if (json_is_null(json_object_get(record, "started")))
        put("started", now());
    if (update_output() || strcmp(field_text(record, "state"), "running") != 0)
        enter(job, "running");
    if (detach_is_awaited() && all_have_begun(watch->ranks)) {
        record_flush();
        detach_release();
    }
    control_step(watch);
}

void job_status_ended(const struct job *job)
{
    enum { MOST_MESSAGE = 1000 };
    const struct cause *cause = &job->outcome.cause;
    if (!record)
        return;
    put("ended", now());
    put("exit_code", json_integer(job->outcome.exit_code));
    put("waits_for", json_null());
    if (children_any_abandoned())
        put("survivors", json_true());
    if (job->outcome.cut_off)
        put("cut_off", json_incref(job->outcome.cut_off));
    const char *state = "succeeded";
    if (cause->kind) {
        AUTO_FREE char *message = xstrndup(cause->message, MOST_MESSAGE);
        put("cause", json_pack("{ss so so}", "kind", cause->kind, "rank", encode_known(cause->rank),
                               "message", encode_text(message)));
        state = strcmp(cause->kind, "interrupted") == 0 ? "stopped" : "failed";
    }
    enter(job, state);
    record_flush();
}
