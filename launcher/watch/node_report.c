#include "launcher/watch/node_report.h"

#include "base/clock.h"
#include "base/host.h"
#include "launcher/process/file_task.h"
#include "launcher/process/loop.h"
#include "launcher/ranks/interpreter.h"
#include "launcher/watch/failure_advice.h"
#include "rendezvous/wire.h"

#include <stdlib.h>

static json_t *rank_record(const struct rank_watch *watch, size_t i, double shift)
{
    const struct rank *rank = &watch->ranks->items[i];
    const struct rank_state *state = &watch->states[i];
    json_t *record = rank_state_to_json(state, clock_now() + shift - loop_now(), shift);
    AUTO_TEXT struct text name = {0};
    rank_describe(&name, rank);
    json_object_set_new(record, "name", encode_text(name.data));
    json_object_set_new(record, "host", encode_text(host_name()));
    json_object_set_new(record, "gpu", encode_known(rank->gpu ? rank->gpu->index : -1));
    /* Only this node can read its memory counters and files. */
    AUTO_TEXT struct text advice = {0};
    if ((state->status && !state->stopped) || state->exception || state->exit_code > 0)
        advice_add(&advice, watch, state);
    json_object_set_new(record, "advice", encode_text(text_get(&advice)));
    if (rank->child.exec_errno) {
        AUTO_FREE char *content = file_task_read(watch->plan->program);
        AUTO_FREE char *why =
            program_explain(watch->plan->program, rank->child.exec_errno, content != NULL);
        json_object_set_new(record, "exec_failure", encode_text(why));
    }
    return record;
}

json_t *node_report_make(const struct rank_watch *watch, double shift)
{
    static const char *const bulky[] = {"stack", "exception", "output", "nccl", "advice"};
    json_t *ranks = json_array();
    size_t size = 0;
    for (size_t i = 0; i < (size_t)watch->ranks->count; i++) {
        json_t *record = rank_record(watch, i, shift);
        if (watch->plan->membership.nodes > 1)
            size += json_dumpb(record, NULL, 0, JSON_COMPACT);
        for (size_t j = 0; size > WIRE_MESSAGE_MAX / 2 && j < COUNT_OF(bulky); j++)
            json_object_del(record, bulky[j]);
        json_array_append_new(ranks, record);
    }
    json_t *node_report = json_pack("{so so}", "ranks", ranks, "host", encode_text(host_name()));
    if (watch->store_death)
        json_object_set_new(node_report, "store", encode_text(watch->store_death));
    const struct abort_reason *abort_reason = &watch->abort_reason;
    if (abort_reason->kind)
        json_object_set_new(
            node_report, "sentence",
            json_pack("{ss si so so}", "kind", abort_reason->kind, "exit_code",
                      abort_reason->exit_code, "message", encode_text(abort_reason->message),
                      "rank", encode_known(abort_reason->who ? abort_reason->who->rank : -1)));
    return node_report;
}

struct evidence evidence_gather(const json_t *node_reports)
{
    struct evidence evidence = {.states = xcalloc(1, sizeof(struct rank_state))}; /* never NULL */
    for (size_t node = 0; node < json_array_size(node_reports); node++) {
        size_t i;
        const json_t *record;
        json_array_foreach (json_object_get(json_array_get(node_reports, node), "ranks"), i,
                            record) {
            size_t count = evidence.count;
            *APPEND(evidence.records, count) = record;
            rank_state_from_json(APPEND(evidence.states, evidence.count), record);
        }
    }
    evidence.fewest = rank_state_fewest_launched(evidence.states, evidence.count);
    return evidence;
}

const json_t *evidence_record(const struct evidence *evidence, const struct rank_state *state)
{
    return state ? evidence->records[state - evidence->states] : NULL;
}

void evidence_free(struct evidence *evidence)
{
    for (size_t i = 0; i < evidence->count; i++)
        rank_state_free(&evidence->states[i]);
    json_decref(evidence->fewest);
    free(evidence->states);
    free((void *)evidence->records);
}
