#include "launcher/watch/node_report.h"

#include "base/clock.h"
#include "base/host.h"
#include "launcher/process/file_task.h"
#include "launcher/process/loop.h"
#include "launcher/ranks/interpreter.h"
#include "launcher/watch/failure_advice.h"
#include "rendezvous/wire.h"

#include <stdlib.h>

static json_t *rank_record(const struct watch_state *watch, size_t i, double shift)
{
    const struct rank *rank = &watch->ranks->items[i];
    const struct witness *witness = &watch->witnesses[i];
    json_t *record = witness_to_json(witness, clock_now() + shift - loop_now(), shift);
    AUTO_TEXT struct text name = {0};
    rank_describe(&name, rank);
    json_object_set_new(record, "name", json_text(name.data));
    json_object_set_new(record, "host", json_text(host_name()));
    json_object_set_new(record, "gpu", json_known(rank->gpu ? rank->gpu->index : -1));
    /* Only this node can read its memory counters and files. */
    AUTO_TEXT struct text advice = {0};
    if ((witness->status && !witness->stopped) || witness->exception || witness->exit_code > 0)
        advice_add(&advice, watch, witness);
    json_object_set_new(record, "advice", json_text(text_get(&advice)));
    if (rank->child.exec_errno) {
        AUTO_FREE char *content = file_task_read(watch->plan->program);
        AUTO_FREE char *why =
            program_explain(watch->plan->program, rank->child.exec_errno, content != NULL);
        json_object_set_new(record, "exec_failure", json_text(why));
    }
    return record;
}

json_t *testimony_give(const struct watch_state *watch, double shift)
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
    json_t *testimony = json_pack("{so so}", "ranks", ranks, "host", json_text(host_name()));
    if (watch->store_death)
        json_object_set_new(testimony, "store", json_text(watch->store_death));
    const struct sentence *sentence = &watch->sentence;
    if (sentence->kind)
        json_object_set_new(testimony, "sentence",
                            json_pack("{ss si so so}", "kind", sentence->kind, "exit_code",
                                      sentence->exit_code, "message", json_text(sentence->message),
                                      "rank",
                                      json_known(sentence->who ? sentence->who->rank : -1)));
    return testimony;
}

struct evidence evidence_gather(const json_t *testimonies)
{
    struct evidence evidence = {.witnesses = xcalloc(1, sizeof(struct witness))}; /* never NULL */
    for (size_t node = 0; node < json_array_size(testimonies); node++) {
        size_t i;
        const json_t *record;
        json_array_foreach (json_object_get(json_array_get(testimonies, node), "ranks"), i,
                            record) {
            size_t count = evidence.count;
            *APPEND(evidence.records, count) = record;
            witness_from_json(APPEND(evidence.witnesses, evidence.count), record);
        }
    }
    evidence.fewest = witness_fewest_launched(evidence.witnesses, evidence.count);
    return evidence;
}

const json_t *evidence_record(const struct evidence *evidence, const struct witness *witness)
{
    return witness ? evidence->records[witness - evidence->witnesses] : NULL;
}

void evidence_free(struct evidence *evidence)
{
    for (size_t i = 0; i < evidence->count; i++)
        witness_free(&evidence->witnesses[i]);
    json_decref(evidence->fewest);
    free(evidence->witnesses);
    free((void *)evidence->records);
}
