#include "launcher/job/notify.h"

#include "base/containment.h"
#include "base/file.h"
#include "base/host.h"
#include "base/secret.h"
#include "launcher/cluster/host_node.h"
#include "launcher/console/table.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"

#include <sys/mman.h>
#include <sys/prctl.h>

#define INPUT_FD 4
#define LONGEST_SUMMARY 400
#define SECONDS_TO_NOTIFY 10
#define SECONDS_FOR_EARLIER_ONES 1 /* so that the end is usually the last message */

static char *make_summary(const struct job *job, const char *what, const char *detail)
{
    AUTO_FREE char *name = record_describe(&job->record);
    AUTO_TEXT struct text text = {0};
    text_printf(&text, "%s on %s %s", name, host_name(), what);
    if (*detail)
        text_printf(&text, ": %.*s", (int)strcspn(detail, "\n"), detail);
    AUTO_FREE char *safe = secret_hide(text.data);
    AUTO_FREE char *line = line_make(safe);
    return line_cut(line, LONGEST_SUMMARY, true);
}

static int start(struct helper *helper, struct job *job, const char *line, struct error *err)
{
    /* A file in memory, so that a command which does not read cannot block us. */
    AUTO_CLOSE int input = memfd_create("gpulaunch-notify", MFD_CLOEXEC);
    if (input < 0 || file_write_all(input, line, strlen(line)) < 0 || lseek(input, 0, SEEK_SET) < 0)
        return FAIL(err, EXIT_SETUP, "%s", strerror(errno));
    AUTO_STRV struct strv env = strv_copy(job->config->env);
    env_set(&env, NOTIFY_VARIABLE, "%s", job->config->notify);
    return helper_start(
        helper,
        &(struct helper_spec){
            .name = "notify", .scope = SCOPE_JOB, .env = env.items, .socket = input},
        err);
}

static void send_event(struct job *job, const char *event, const char *what, const char *detail)
{
    if (record_is_live(&job->record))
        job_status_refresh(job);
    json_auto_t *shown = record_to_shown(&job->record);
    AUTO_FREE char *summary = make_summary(job, what, detail);
    fields_add(shown, json_pack("{ss so}", "event", event, "summary", encode_text(summary)));
    AUTO_FREE char *line = encode_line(shown);
    struct helper *helper = xcalloc(1, sizeof *helper);
    struct error err;
    if (start(helper, job, line, &err) == 0) {
        *APPEND(job->notifier.running, job->notifier.count) = helper;
        return;
    }
    say_warning("cannot run the --notify command: %s", err.text);
    helper_close(helper);
    free(helper);
}

void notify_stall(struct job *job, const char *report)
{
    host_node_tell(json_pack("{so}", "stall", encode_text(report)));
    if (job->config->notify && cluster_state().is_endpoint)
        send_event(job, "stall", "has stalled", report);
}

void notify_restart(struct job *job, const char *why)
{
    if (job->config->is_host_node)
        job_status_refresh(job);
    host_node_tell(json_pack("{so}", "restart", encode_text(why)));
    if (job->config->notify && cluster_state().is_endpoint)
        send_event(job, "restart", "is restarting", why);
}

static void close_command(struct notifier *notifier, size_t at)
{
    struct helper *helper = notifier->running[at];
    json_auto_t *result = helper_next(helper);
    const char *failure = result ? field_text(result, "failure") : "was killed";
    AUTO_FREE char *words = copy_until(last_lines(text_get(&helper->output), 1), "\n");
    if (*failure)
        say_warning("the --notify command %s%s%.300s", failure, *words ? ": " : "", words);
    helper_close(helper);
    free(helper);
    notifier->running[at] = notifier->running[--notifier->count];
}

void notify_step(struct job *job)
{
    for (size_t i = job->notifier.count; i-- > 0;)
        if (!job->notifier.running[i]->child.running)
            close_command(&job->notifier, i);
}

/* A lost endpoint cannot tell of the end, so the next node does. Nodes that have not met know of
 * each other only if they were given numbers. */
void notify_choose_last_sender(struct job *job)
{
    int given_rank = job->config->meeting.rdzv.node_rank;
    struct round_status state = cluster_state();
    bool is_next = given_rank <= 1;
    if (given_rank < 0)
        is_next = !state.has_joined || state.was_node_one;
    bool has_no_endpoint = state.lost_endpoint || !state.has_joined;
    job->notifier.sends_end = state.is_endpoint || (has_no_endpoint && is_next);
}

static bool all_have_ended(void *context)
{
    struct job *job = context;
    notify_step(job);
    return !job->notifier.count;
}

void notify_end(struct job *job)
{
    const struct cause *cause = &job->cause;
    if (!job->config->notify || job->config->dry_run)
        return;
    supervisor_wait_until(all_have_ended, job, SECONDS_FOR_EARLIER_ONES);
    const struct record *record = &job->record;
    struct label what = make_label("failed with exit code %d", cause->exit_code);
    if (record->state == JOB_SUCCEEDED)
        what =
            make_label("succeeded after %s", show_duration(record->ended - record->started).text);
    if (record->state == JOB_STOPPED)
        what = make_label("has ended");
    if (record->state == JOB_UNKNOWN)
        what = make_label("is out of reach");
    bool was_refused = !job->status.writer && cause->exit_code == EXIT_USAGE;
    if (job->notifier.sends_end && !was_refused)
        send_event(job, "end", what.text, or_empty(cause->message));
    supervisor_wait_until(all_have_ended, job, SECONDS_TO_NOTIFY + 1);
    while (job->notifier.count)
        close_command(&job->notifier, 0);
}

/* Also waits for what the shell has left in the background. False at the time limit. */
static bool await_all(struct child *shell)
{
    for (double deadline = clock_now() + SECONDS_TO_NOTIFY; clock_now() < deadline;) {
        int status;
        pid_t ended = waitpid(-1, &status, WNOHANG);
        if (ended < 0)
            return true;
        if (ended == shell->pid)
            child_ended(shell, status);
        if (!ended)
            poll(NULL, 0, 10);
    }
    return false;
}

/* Returns how it failed, or NULL. */
static char *run_command(void)
{
    AUTO_STRV struct strv argv = strv_split("sh -c", " ");
    AUTO_STRV struct strv env = strv_copy(environ);
    strv_add(&argv, or_empty(env_get(environ, NOTIFY_VARIABLE)));
    env_unset(&env, NOTIFY_VARIABLE);
    fcntl(CHANNEL_FD, F_SETFD, FD_CLOEXEC);
    fcntl(INPUT_FD, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    struct spawn spawn = {
        .program = "/bin/sh", .argv = argv.items, .env = env.items, .fds = {INPUT_FD}};
    struct child shell;
    struct error err;
    if (spawn_child(&spawn, &shell, &err) < 0)
        return xformat("could not be started: %s", err.text);
    if (await_all(&shell))
        return shell.status ? status_describe(shell.status) : NULL;
    kill_all_children(1);
    return xformat("did not finish within %d s, and was killed", SECONDS_TO_NOTIFY);
}

int notify_helper_main(void)
{
    AUTO_FREE char *failure = run_command();
    channel_send(CHANNEL_FD, json_pack("{so}", "failure", encode_text(failure)));
    return 0;
}
