#include "launcher/job/outcome.h"

#include "base/host.h"
#include "base/secret.h"
#include "launcher/console/messages.h"

#include <stdlib.h>
#include <string.h>

void outcome_set_cause(struct outcome *outcome, int exit_code, const char *kind, char *message)
{
    free(outcome->cause.message);
    free(outcome->cause.host);
    json_decref(outcome->cause.exception);
    outcome->exit_code = exit_code;
    AUTO_FREE char *given = message;
    outcome->cause = (struct cause){
        .kind = kind, .rank = -1, .gpu = -1, .message = given ? secret_hide(given) : NULL};
    outcome->cause.is_deadline = kind && strcmp(kind, "time-limit") == 0;
}

void outcome_from_verdict(struct outcome *outcome, const json_t *verdict)
{
    static const char *const kinds[] = {"exit", "signal",     "exception",   "heartbeat",
                                        "hang", "time-limit", "interrupted", "check",
                                        "node", "store"};
    const char *named = field_text(verdict, "kind");
    const char *kind = *named ? "node" : NULL;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        kind = strcmp(named, kinds[i]) == 0 ? kinds[i] : kind;
    outcome_set_cause(outcome, (int)(field_int(verdict, "exit_code") & 255), kind,
                      xstrdup(field_text(verdict, "message")));
    struct cause *cause = &outcome->cause;
    cause->rank = (int)field_int(verdict, "rank");
    cause->gpu = (int)field_int(verdict, "gpu");
    cause->exception = json_incref(json_object_get(verdict, "exception"));
    if (*field_text(verdict, "host"))
        cause->host = xstrdup(field_text(verdict, "host"));
    size_t i;
    json_t *role;
    json_array_foreach (json_object_get(verdict, "own"), i, role)
        json_object_set(json_array_get(outcome->ranks, i), "role", role);
}

void outcome_from_error(struct outcome *outcome, const struct error *err)
{
    outcome_set_cause(outcome, err->exit_code,
                      err->exit_code > EXIT_SIGNAL_BASE ? "interrupted" : "check",
                      xstrdup(err->text));
}

static json_t *cause_record(const struct cause *cause)
{
    if (!cause->kind)
        return json_null();
    return json_pack("{ss so so so so sO?}", "kind", cause->kind, "rank", encode_known(cause->rank),
                     "host", encode_text(cause->host ? cause->host : host_name()), "gpu",
                     encode_known(cause->gpu), "message", encode_text(cause->message), "exception",
                     cause->exception);
}

void outcome_note_cut_off(struct outcome *outcome, const struct proc *proc)
{
    enum { MOST = 64 };
    AUTO_FREE char *command = proc_command(proc);
    outcome->cut_off = outcome->cut_off ? outcome->cut_off : json_array();
    for (size_t i = 0; i < json_array_size(outcome->cut_off); i++)
        if (field_int(json_array_get(outcome->cut_off, i), "pid") == proc->pid)
            return;
    if (json_array_size(outcome->cut_off) < MOST)
        json_array_append_new(outcome->cut_off, json_pack("{si so}", "pid", proc->pid, "command",
                                                          encode_text(command)));
}

void outcome_write_report(const struct outcome *outcome, struct result_file *file)
{
    json_auto_t *report =
        json_pack("{si si si so so sO? sO? so}", "schema", 1, "exit_code", outcome->exit_code,
                  "attempts", outcome->attempts, "cause", cause_record(&outcome->cause), "ranks",
                  outcome->ranks ? json_incref(outcome->ranks) : json_array(), "allreduce",
                  outcome->allreduce, "cluster", outcome->cluster, "cut_off",
                  outcome->cut_off ? json_incref(outcome->cut_off) : json_array());
    AUTO_FREE char *text = encode_document(report);
    struct error err;
    if (result_file_write(file, text, &err) < 0)
        say_warning("%s", err.text);
}

void outcome_free(struct outcome *outcome)
{
    outcome_set_cause(outcome, 0, NULL, NULL);
    json_decref(outcome->ranks);
    json_decref(outcome->allreduce);
    json_decref(outcome->cluster);
    json_decref(outcome->cut_off);
}
