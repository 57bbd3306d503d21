/* The records of this user's jobs: STATE/jobs-UID/ID.json, and ID.log for a detached job.
 * docs/shared-server.md gives the format. One that cannot be read is passed over.
 *
 * Whether a job lives is never taken from its record, but from its lock, the name "job/ID" of
 * base/abstract_socket.h. A job on another host or in another container is out of that name's
 * reach, so it counts as alive for as long as its record is being rewritten. */
#pragma once

#include "base/error.h"
#include "base/json.h"
#include "base/strv.h"
#include "base/text.h"

#define RECORD_SCHEMA 1
#define RECORD_REWRITE_SECONDS 60
#define RECORDS_KEPT 1000
#define RECORD_DAYS 30

/* NULL if no variable names one. */
char *record_state_folder(char *const *env);
/* The records' folder, made if `create`. NULL, with errno, unless it is this user's alone. */
char *record_folder(char *const *env, bool create);
bool record_is_id(const char *text);
/* Of the records in it, the last written first. */
struct strv record_ids(const char *folder);

/* The live records and the last `most_ended` others, the last written first. Each "state" is
 * brought up to date, which may make it "lost" or "unknown", and "here" says whether this process
 * can reach the job. */
json_t *records_read(char *const *env, size_t most_ended);
/* One of them, or NULL. */
json_t *record_read(char *const *env, const char *id);
/* As encode_text. Where that had to repair the bytes, the record keeps them, and record_bytes gives
 * them back. */
json_t *record_text(json_t *record, const char *bytes);
char *record_bytes(const json_t *record, const char *text);
bool record_is_live(const json_t *record);
/* The job that `typed` names; with NULL the only live one, or, if `or_latest`, the last that ended.
 * `all` starts as NULL, and keeps the records for the next call if they had to be read. */
json_t *record_find(char *const *env, json_t **all, const char *typed, bool or_latest,
                    struct error *err);
/* Adds "job 1a2b3c4d (name)". */
void record_describe(struct text *text, const json_t *record);

/* Removes the records without output that have not been written for RECORD_DAYS, or are beyond the
 * newest RECORDS_KEPT. It looks at most once an hour, and never outside the folder. */
void records_prune(const char *folder);
