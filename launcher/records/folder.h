/* The folder of this user's records: STATE/jobs-UID/ID.json, and ID.log for a detached job. A
 * record that cannot be read is ignored.
 *
 * A job's lock, the abstract socket "job/ID", shows whether it is alive; its record does not. The
 * lock cannot be seen from another host or container, so a job there counts as alive for as long as
 * its record is being rewritten. */
#pragma once

#include "launcher/records/record.h"

#define AUTO_RECORDS __attribute__((cleanup(records_free)))
#define RECORD_REWRITE_SECONDS 60

struct records {
    struct record *items;
    size_t count;
};

/* NULL if GPULAUNCH_STATE_DIR, XDG_STATE_HOME and HOME are all unset. */
char *record_state_folder(char *const *env);
/* The records' folder, made if `create`. NULL, with errno, unless this user owns it. */
char *record_folder(char *const *env, bool create);
bool record_is_id(const char *text);
/* The ids of the records in `folder`, the last written first. */
struct strv record_ids(const char *folder);

/* The live records and the last `most_ended` others, the last written first. Each state is brought
 * up to date, which may make it lost or unknown. */
struct records records_read(char *const *env, size_t most_ended);
void records_free(struct records *records);
/* Keeps only the records of this name. */
void records_keep_named(struct records *records, const char *typed);
/* The live jobs of this name, or with NULL those that this process can reach; the oldest first. */
struct strv records_live_ids(const struct records *all, const char *typed);
/* Replaces `record`, unless it gives false. */
bool record_read(struct record *record, char *const *env, const char *id);
/* The job that `typed` names; with NULL the only live one, or, if `or_latest`, the last that ended.
 * `all` starts empty, and keeps the records for the next call if they had to be read. */
int record_find(struct record *record, char *const *env, struct records *all, const char *typed,
                bool or_latest, struct error *err);
