#include "launcher/outcome.h"

#include "base/file.h"
#include "base/host.h"
#include "launcher/console.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

void outcome_set_cause(struct outcome *outcome, int exit_code, const char *kind, char *message)
{
    free(outcome->cause.message);
    free(outcome->cause.host);
    json_decref(outcome->cause.exception);
    outcome->exit_code = exit_code;
    outcome->cause = (struct cause){.kind = kind, .rank = -1, .gpu = -1, .message = message};
    outcome->cause.is_deadline = kind && strcmp(kind, "time-limit") == 0;
}

void outcome_from_verdict(struct outcome *outcome, const json_t *verdict)
{
    static const char *const kinds[] = {"exit",        "signal", "exception",
                                        "heartbeat",   "hang",   "time-limit",
                                        "interrupted", "check",  "node"};
    const char *named = json_get_text(verdict, "kind");
    const char *kind = *named ? "node" : NULL;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        kind = strcmp(named, kinds[i]) == 0 ? kinds[i] : kind;
    outcome_set_cause(outcome, (int)(json_get_int(verdict, "exit_code") & 255), kind,
                      xstrdup(json_get_text(verdict, "message")));
    struct cause *cause = &outcome->cause;
    cause->rank = (int)json_get_int(verdict, "rank");
    cause->gpu = (int)json_get_int(verdict, "gpu");
    cause->exception = json_incref(json_object_get(verdict, "exception"));
    if (*json_get_text(verdict, "host"))
        cause->host = xstrdup(json_get_text(verdict, "host"));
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
    return json_pack("{ss so so so so sO?}", "kind", cause->kind, "rank", json_known(cause->rank),
                     "host", json_text(cause->host ? cause->host : host_name()), "gpu",
                     json_known(cause->gpu), "message", json_text(cause->message), "exception",
                     cause->exception);
}

static void write_report(const struct outcome *outcome, const char *path)
{
    json_auto_t *report =
        json_pack("{si si si so so sO? sO?}", "schema", 1, "exit_code", outcome->exit_code,
                  "attempts", outcome->attempts, "cause", cause_record(&outcome->cause), "ranks",
                  outcome->ranks ? json_incref(outcome->ranks) : json_array(), "allreduce",
                  outcome->allreduce, "cluster", outcome->cluster);
    AUTO_FREE char *text = json_document(report);
    if (file_check_writable(path) < 0 && outcome->exit_code == EXIT_USAGE)
        return; /* that is the error which is about to be printed */
    if (file_replace(path, text) < 0)
        say_warning("cannot write the report '%s': %s", path, strerror(errno));
}

void outcome_announce(const struct outcome *outcome, const char *report)
{
    if (report)
        write_report(outcome, report);
    if (outcome->cause.kind)
        say_always("%s", outcome->cause.message);
}

void outcome_free(struct outcome *outcome)
{
    outcome_set_cause(outcome, 0, NULL, NULL);
    json_decref(outcome->ranks);
    json_decref(outcome->allreduce);
    json_decref(outcome->cluster);
}
