#include "launcher/job/nodes.h"

#include "base/file.h"
#include "health/checks/node_table.h"
#include "health/performance/bottleneck.h"
#include "health/ranks/reports.h"
#include "launcher/check/multinode.h"
#include "launcher/cluster/host_node.h"
#include "launcher/job/status.h"
#include "launcher/process/supervisor.h"

json_t *nodes_reduce(const char *key, const json_t *posts)
{
    static const struct {
        const char *name;
        json_t *(*reduce)(const json_t *posts);
    } reducers[] = {
        {"ended", failure_report},           {"hang", hang_report},
        {"facts", multinode_reduce_facts},   {"addresses", network_reduce_addresses},
        {"offers", multinode_reduce_offers}, {"probe", multinode_reduce_probe},
        {"table", node_table_reduce},        {USAGE_KEY, bottleneck_find},
    };
    AUTO_FREE char *name = copy_until(key, "/");
    FOR_ARRAY (reducer, reducers, COUNT_OF(reducers)) {
        if (same_text(name, reducer->name)) {
            json_t *answer = reducer->reduce(posts);
            return answer ? answer : json_object();
        }
    }
    /* For any other key, each field comes from the first post that has it. */
    json_t *answer = json_object();
    for (size_t node = 0; node < json_array_size(posts); node++)
        json_object_update_missing(answer, json_array_get(posts, node));
    return answer;
}

void nodes_open(struct job *job)
{
    cluster_open(&job->config->meeting.rdzv, job->bad_nodes, nodes_reduce);
}

void nodes_meet(struct job *job, int ranks)
{
    const struct strv *command = &job->config->command;
    struct rdzv_settings rdzv = job->config->meeting.rdzv;
    rdzv.local_ranks = ranks;
    rdzv.script = path_name(command->items[0]);
    rdzv.script_checksum = job->script_checksum;
    static struct strv arguments;
    if (!arguments.items) {
        arguments = strv_copy(command->items + 1);
        strv_add_all(&arguments, job->config->restart_args.items);
    }
    rdzv.arguments = arguments.items;
    rdzv.python = job->python_identity;
    host_node_meet(job->config, &rdzv, job->allocation.visible.count);
    cluster_connect(&rdzv);
}

int nodes_take_result(struct job *job, struct error *err)
{
    if (!cluster_state().interrupted)
        return -1;
    json_auto_t *result = cluster_end_round(json_object());
    if (supervisor_check_stop(err) < 0)
        return -1;
    job_take_result(job, result);
    job->attempt_seconds = 0;
    return 0;
}

void nodes_leave(struct job *job, const struct error *why)
{
    /* A mistake in the command line is shown at once instead, and so is any under --hosts. */
    if (why->exit_code == EXIT_SETUP && !job->config->dry_run && !job->config->is_host_node &&
        !rdzv_is_elastic(&job->config->meeting.rdzv))
        nodes_meet(job, 1);
    cluster_leave(why);
}
