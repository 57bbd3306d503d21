#include "launcher/job/launch.h"

#include "launcher/hosts/commands.h"
#include "launcher/hosts/hosts.h"
#include "launcher/job/control_server.h"
#include "launcher/job/notify.h"
#include "launcher/job/status.h"

#define SHOW_EVERY 2
#define SECONDS_TO_ANSWER 10

static struct job *job;

static void note_log_folder(const struct host *host)
{
    const char *folder = field_text(json_object_get(host->told, "view"), "log_folder");
    AUTO_FREE char *entry = xformat("%s:%s", host->name, folder);
    if (!*folder || strv_has(&job->record.host_logs, entry))
        return;
    strv_add(&job->record.host_logs, entry);
    job_status_refresh(job);
}

static void on_news(struct host *host, const json_t *news)
{
    const json_t *view = json_object_get(news, "view");
    if (view)
        note_log_folder(host);
    bool is_queued = job->began < 0 && field_int(view, "state") == JOB_QUEUED;
    if (host != hosts_leader() && !is_queued)
        return;
    if (view) {
        notes_print(&hosts.messages, hosts.count, job->to_shell >= 0); /* before --detach returns */
        job_status_follow(job, view);
    } else if (json_object_get(news, "time")) { /* the answer to "show" */
        fields_read(&job->record, answer_fields, news);
    } else if (json_object_get(news, "stall")) {
        notify_stall(job, field_text(news, "stall"));
    } else if (json_object_get(news, "restart")) {
        notify_restart(job, field_text(news, "restart"));
    }
}

static void gather_stacks(void)
{
    static double deadline; /* 0 until the hosts have been asked */
    if (deadline == 0) {
        deadline = loop_awake() + SECONDS_TO_ANSWER;
        FOR_EACH (host, hosts) {
            json_object_del(host->told, "stacks");
            json_object_del(host->told, "state");
            host_ask(host, "stacks");
        }
    }
    AUTO_TEXT struct text text = {0};
    FOR_EACH (host, hosts) {
        const char *answer =
            text_or(field_text(host->told, "stacks"), field_text(host->told, "state"));
        if (!*answer && host->state == HOST_RUNNING && loop_awake() < deadline)
            return;
        text_item(&text, "\n", "on %s:\n%s", host->name, text_or(answer, "no answer"));
    }
    control_answer_stacks(job->control, text.data);
    deadline = 0;
}

/* All nodes have the same cause, unless one has failed after the job, or has not heard of it. */
static void take_results(struct cause *cause)
{
    FOR_EACH (host, hosts) {
        const json_t *end = json_object_get(host->told, "end");
        job_status_take_end(job, end, host == hosts_leader());
        if (!cause->kind)
            cause_from_json(cause, json_object_get(end, "cause"));
    }
    FOR_EACH (host, hosts)
        if (!cause->kind && host->exit_code)
            cause_set(cause, CAUSE_NODE, EXIT_SETUP, "the launcher on %s has exited with code %d",
                      host->name, host->exit_code);
    /* A node may hear of the signal from another node first. */
    struct error stopped;
    if (cause_is_stop(cause) && supervisor_check_stop(&stopped) < 0)
        cause_set(cause, CAUSE_INTERRUPTED, stopped.exit_code, "%s", stopped.text);
    if (hosts_leader())
        return;
    const char *name = hosts.items->name;
    const char *id = field_text(hosts.items->told, "id");
    job->is_out_of_reach = true;
    cause_set(cause, CAUSE_NODE, EXIT_SETUP,
              "all connections were lost; the job goes on in the background while its hosts reach "
              "each other\nssh %s gpulaunch logs -f %s follows it, and ssh %s gpulaunch stop %s "
              "stops it on all hosts",
              name, id, name, id);
}

static int run(struct job *launched, struct error *err)
{
    (void)err;
    job = launched;
    request = (struct request){job->config, job->id.text, .python = job->python};
    if (!job->config->dry_run)
        job_status_starting(job);
    if (!hosts_start(&job->cause))
        return 0;
    json_int_t ranks = 0;
    AUTO_TEXT struct text plans = {0};
    FOR_EACH (host, hosts) {
        ranks += field_int(host->told, "ranks");
        text_printf(&plans, "# on %s\n%s", host->name, text_get(&host->printed));
    }
    if (job->config->dry_run) {
        output_print(plans.data);
        return 0;
    }
    say("starting %lld rank%s on %zu host%s", ranks, plural((size_t)ranks), hosts.count,
        plural(hosts.count));
    hosts.on_news = on_news;
    for (double show_at = 0; hosts_step();) {
        struct host *leader = hosts_leader();
        if (leader && !leader->is_silent && loop_awake() >= show_at) {
            host_ask(leader, "show");
            show_at = loop_awake() + SHOW_EVERY;
        }
        if (control_wants_stacks(job->control))
            gather_stacks();
        notify_step(job);
    }
    take_results(&job->cause);
    return 0;
}

int launch_on_hosts(const struct config *config, struct error *err)
{
    return launch_with(config, run, err);
}
