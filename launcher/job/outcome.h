/* How the job ended: the last lines on the terminal, the --report file and the exit code. */
#pragma once

#include "base/error.h"
#include "base/json.h"
#include "base/proc.h"
#include "launcher/records/result_file.h"

struct cause {
    const char *kind; /* NULL if the job succeeded */
    int rank;         /* -1 if no rank is to blame */
    int gpu;
    char *message;
    char *host; /* NULL for this one */
    json_t *exception;
    bool is_deadline; /* the time limit, which no restart may get round */
};

struct outcome {
    int exit_code;
    int attempts;
    struct cause cause;
    json_t *ranks;
    json_t *allreduce;
    json_t *cluster; /* the all-reduce across the nodes */
    json_t *cut_off; /* the processes that we ended before they were done; NULL for none */
};

/* Takes the message over. */
void outcome_set_cause(struct outcome *outcome, int exit_code, const char *kind, char *message);
/* From a verdict of health/ranks/failure_report.h, with this node's roles as "own", if it has any.
 */
void outcome_from_verdict(struct outcome *outcome, const json_t *verdict);
/* For a job that ended before, or without, its ranks. */
void outcome_from_error(struct outcome *outcome, const struct error *err);
void outcome_note_cut_off(struct outcome *outcome, const struct proc *proc);
void outcome_write_report(const struct outcome *outcome, struct result_file *file);
void outcome_free(struct outcome *outcome);
