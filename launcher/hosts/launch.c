#include "launcher/job/launch.h"

#include "launcher/hosts/commands.h"
#include "launcher/hosts/hosts.h"
#include "launcher/job/control_server.h"
#include "launcher/job/notify.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"

#define SHOW_EVERY 2
#define SECONDS_TO_ANSWER 10

static struct hosts hosts;

/* The answers to `gpulaunch stacks`. */
static struct {
    char **of_host;
    size_t awaited;
    double deadline; /* 0 unless they have been asked for */
} stacks;

static void on_news(void *context, struct host *host, json_t *news)
{
    struct job *job = context;
    if (json_object_get(news, "stacks") || json_object_get(news, "state")) {
        set_text(&stacks.of_host[host - hosts.items],
                 text_or(field_text(news, "stacks"), field_text(news, "state")));
        stacks.awaited -= stacks.awaited > 0;
    }
    if (host != hosts_leader(&hosts) || !hosts.has_begun || job->config->dry_run)
        return;
    if (json_object_get(news, "view"))
        job_status_follow(job, json_object_get(news, "view"));
    else if (json_object_get(news, "time")) /* the answer to "show" */
        fields_read(&job->record, answer_fields, news);
    else if (json_object_get(news, "stall"))
        notify_stall(job, field_text(news, "stall"));
    else if (json_object_get(news, "restart"))
        notify_restart(job, field_text(news, "restart"));
}

static void gather_stacks(struct job *job)
{
    if (!control_wants_stacks(job->control))
        return;
    if (stacks.deadline == 0) {
        stacks.deadline = loop_awake() + SECONDS_TO_ANSWER;
        stacks.awaited = 0;
        FOR_EACH (host, hosts) {
            set_text(&stacks.of_host[host - hosts.items], "no answer");
            stacks.awaited += host_ask(host, "stacks");
        }
    }
    if (stacks.awaited && loop_awake() < stacks.deadline)
        return;
    AUTO_TEXT struct text text = {0};
    FOR_EACH (host, hosts)
        text_item(&text, "\n", "on %s:\n%s", host->listed->name,
                  stacks.of_host[host - hosts.items]);
    control_answer_stacks(job->control, text.data);
    stacks.deadline = 0;
}

/* All nodes have the same cause, unless one has failed after the job, or has not heard of it. */
static void take_results(struct job *job)
{
    const struct host *leader = hosts_leader(&hosts);
    struct cause *cause = &job->cause;
    FOR_EACH (host, hosts) {
        job_status_take_end(job, host->end, host == leader);
        if (!cause->kind)
            cause_from_json(cause, json_object_get(host->end, "cause"));
    }
    FOR_EACH (host, hosts)
        if (!cause->kind && host->exit_code)
            cause_set(cause, CAUSE_NODE, EXIT_SETUP, "the launcher on %s has exited with code %d",
                      host->listed->name, host->exit_code);
    /* A node may hear of the signal from another node first. */
    struct error stopped;
    if (cause_is_stop(cause) && supervisor_check_stop(&stopped) < 0)
        cause_set(cause, CAUSE_INTERRUPTED, stopped.exit_code, "%s", stopped.text);
    if (leader)
        return;
    const char *name = hosts.items->listed->name;
    const char *id = field_text(hosts.items->hello, "id");
    job->is_out_of_reach = true;
    cause_set(cause, CAUSE_NODE, EXIT_SETUP,
              "all connections were lost; the job goes on in the background while its hosts reach "
              "each other\nssh %s gpulaunch logs -f %s follows it, and ssh %s gpulaunch stop %s "
              "stops it on all hosts",
              name, id, name, id);
}

static int run(struct job *job, struct error *err)
{
    hosts =
        (struct hosts){{job->config, job->id.text, .python = job->python}, on_news, .context = job};
    stacks.of_host = (char **)xcalloc(job->config->hosts.count, sizeof *stacks.of_host);
    if (!job->config->dry_run)
        job_status_starting(job);
    AUTO_FREE char *table = hosts_start(&hosts);
    if (table && !*table)
        return supervisor_check_stop(err);
    if (table)
        cause_set(&job->cause, CAUSE_CHECK, EXIT_SETUP, "%s", table);
    if (table || job->config->dry_run)
        return 0;
    for (double show_at = 0; hosts_step(&hosts);) {
        struct host *leader = hosts_leader(&hosts);
        if (leader && !leader->is_silent && loop_awake() >= show_at) {
            host_ask(leader, "show");
            show_at = loop_awake() + SHOW_EVERY;
        }
        gather_stacks(job);
        notify_step(job);
    }
    take_results(job);
    return 0;
}

int launch_on_hosts(const struct config *config, struct error *err)
{
    return launch_with(config, run, err);
}
