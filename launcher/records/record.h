/* The one view of a job. Its record, --report, `show`, `ps` and the input of --notify are all
 * written from this struct, and records and a running supervisor's answer are read into it. It does
 * no I/O. docs/reference.md describes the fields.
 *
 * Secrets are hidden when a text enters the view, so whatever is in it may be printed. */
#pragma once

#include "base/cause.h"
#include "base/proc.h"
#include "health/performance/bottleneck.h"
#include "health/performance/progress.h"

#define AUTO_RECORD __attribute__((cleanup(record_free)))

/* A job in one of the first three is live. */
enum job_state {
    JOB_QUEUED,
    JOB_STARTING,
    JOB_RUNNING,
    JOB_SUCCEEDED,
    JOB_FAILED,
    JOB_STOPPED,
    JOB_LOST,
    JOB_UNKNOWN,
};

/* It ends in NULL. */
extern const char *const job_state_names[];

/* The processes that we stopped or killed before they had finished. */
struct cut_off {
    struct cut_process {
        pid_t pid;
        char *command;
    } *items;
    size_t count;
};

struct past_attempt {
    int attempt;
    double started, ended; /* `ended` is -1 while it runs */
    struct cause *cause;
};

/* The report's "performance". */
struct training {
    int64_t steps;
    double steps_per_second, stalled_for;
    json_t *bottleneck; /* from bottleneck_find, or NULL */
    struct plot {
        double interval;
        double *speeds;
        size_t count;
    } *plot;
    struct strv not_measured;
};

/* Texts are the bytes that the job had, which need not be UTF-8; one that was read is never NULL.
 * Moments are Unix times, or 0. Any other number that is not known is -1. */
struct record {
    char *id, *name, *folder, *python, *host, *place, *waits_for, *log_folder;
    enum job_state state;
    struct strv command, output, gpu_uuids;
    struct numbers gpus;
    double created, started, ended;
    double stalled_since; /* 0 while it makes progress */
    double steps_per_second;
    bool redirected; /* some output is only in the log folder */

    /* For rerun: "run" or "exec", the variable that chose the GPUs, the typed options, and the
     * NAME=VALUE of the variables that set other options. */
    char *launched_by, *gpus_from;
    struct strv options, variables;
    int local_ranks, nodes;
    char *repeats; /* the id of the job that this one is a rerun of */

    /* With --hosts, the job on this machine has their names, and each host's node has its id. */
    struct strv hosts;
    struct strv host_logs; /* HOST:FOLDER for each that has a log folder */
    char *part_of;

    /* How it ended. */
    int exit_code, attempts;
    struct cause *cause; /* NULL unless it has failed; a cause in the view always has a summary */
    struct cut_off cut_off;
    bool survivors; /* some processes were still running after SIGKILL */

    /* What was measured. A record in a list has none of it. */
    double measured_at;
    struct past_attempt *history;
    size_t history_count;
    json_t *bad_nodes;
    struct training *performance; /* NULL if no rank with the hook has imported torch */
    struct usage_rows *usage;     /* NULL in a record of the first release */
    struct times time;

    /* These are not stored, but set when the record is read. */
    double last_seen; /* of a job that is lost or unknown */
    bool here;        /* this process can reach the job */
};

/* The row of each use has its name. */
extern const struct field time_fields[];
/* A running supervisor's answer to `show`, which is newer than its record. */
extern const struct field answer_fields[];
/* What a job that was started with --hosts takes from one of its nodes. */
extern const struct field followed_fields[];

/* The file of the record. */
json_t *record_to_json(const struct record *record);
/* Changes `object`. Returns false if it is not a record. */
bool record_from_json(struct record *record, json_t *object);
/* Parses a record's text member by member, and stops after the one with the key `last`, which may
 * be NULL. It always stops before "measured", which is most of a record. NULL if it is damaged. */
json_t *record_parse_start(const char *text, const char *last);
/* The object of `show --json`, to which --report and --notify add their own fields. */
json_t *record_to_shown(const struct record *record);
/* An entry of "jobs" in `ps --json`. */
json_t *record_to_listed(const struct record *record);

void record_set_cause(struct record *record, const struct cause *cause);
void record_begin_attempt(struct record *record, int number);
void record_end_attempt(struct record *record, const struct cause *cause);
void cut_off_add(struct cut_off *cut_off, const struct proc *proc);
/* Adds those of another host, as cut_off_to_json wrote them. */
void cut_off_add_json(struct cut_off *cut_off, const json_t *array);
json_t *cut_off_to_json(const struct cut_off *cut_off);

bool record_is_live(const struct record *record);
/* A job of --hosts that has lost all its connections may still be running there. */
bool record_is_out_of_reach(const struct record *record);
/* "job 1a2b3c4d (name)". */
char *record_describe(const struct record *record);
/* "9.8", "120" or "0.033". */
struct label show_speed(double steps_per_second);
void record_free(struct record *record);
