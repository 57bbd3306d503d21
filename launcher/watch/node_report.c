#include "launcher/watch/node_report.h"

#include "base/host.h"
#include "launcher/process/file_task.h"
#include "launcher/ranks/interpreter.h"
#include "launcher/watch/failure_advice.h"
#include "rendezvous/wire.h"

static json_t *describe_rank(const struct rank_watch *watch, size_t i, double shift, bool brief)
{
    const struct rank *rank = &watch->ranks->items[i];
    struct rank_state state = watch->states[i];
    AUTO_TEXT struct text name = {0};
    AUTO_TEXT struct text advice = {0};
    AUTO_FREE char *exec_failure = NULL;
    rank_describe(&name, rank);
    /* Only this node can read its memory counters and files. */
    if (!brief && ((state.status && !state.stopped) || state.exception || state.exit_code > 0))
        advice_add(&advice, watch, &watch->states[i]);
    if (rank->child.exec_errno) {
        AUTO_FREE char *content = file_task_read(watch->plan->program);
        exec_failure =
            program_explain(watch->plan->program, rank->child.exec_errno, content != NULL);
    }
    if (brief) {
        state.stack = state.exception = state.nccl = NULL;
        state.output = NULL;
    }
    state.name = name.data;
    state.host = host_name();
    state.gpu = rank->gpu ? rank->gpu->index : -1;
    state.advice = advice.data;
    state.exec_failure = exec_failure;
    return rank_state_to_json(state, clock_now() + shift - loop_now(), shift);
}

json_t *node_report_make(const struct rank_watch *watch, struct node_report report, double shift)
{
    json_auto_t *ranks = json_array();
    json_auto_t *reason = watch->abort_reason.kind ? cause_to_json(&watch->abort_reason) : NULL;
    size_t size = 0;
    for (size_t i = 0; i < (size_t)watch->ranks->count; i++) {
        json_auto_t *whole = describe_rank(watch, i, shift, false);
        if (watch->plan->membership.nodes > 1)
            size += json_dumpb(whole, NULL, 0, JSON_COMPACT);
        json_array_append_new(ranks, size > WIRE_MESSAGE_MAX / 4
                                         ? describe_rank(watch, i, shift, true)
                                         : json_incref(whole));
    }
    report.ranks = ranks;
    report.host = host_name();
    report.abort_reason = reason;
    report.store_death = watch->store_death;
    return fields_write(&report, node_report_fields);
}
