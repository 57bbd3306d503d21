/* The folder of this user's records: reading them, finding the job that a user means, and keeping
 * one job's record. It has STATE/jobs-UID/ID.json, and ID.log for a detached job. A record that
 * cannot be read is ignored. One that cannot be written there goes to a spare folder on this host,
 * so that a full home folder hides no job, and no failure of a sweep.
 *
 * A job's lock, the abstract socket "job/ID", shows whether it is alive. Its record does not, since
 * that stays as it was after a SIGKILL or a reboot. The lock cannot be seen from another host or
 * container, so a job there counts as alive for as long as its record is being rewritten. */
#pragma once

#include "launcher/records/record.h"

#define AUTO_RECORDS __attribute__((cleanup(records_free)))
#define AUTO_SELECTION __attribute__((cleanup(selection_free)))
#define RECORD_REWRITE_SECONDS 60

/* Some records, which it does not own. */
struct selection {
    struct record **items;
    size_t count;
};

/* The records that a command has read, which stay in place. Its owner sets the first two members.
 */
struct records {
    char *const *env;
    struct strv typed; /* the names and ids on the command line, which it does not own */
    struct selection all;
    bool is_listed;
};

void selection_add(struct selection *selection, struct record *record);
/* NULL if it has no record with this id. */
struct record *selection_get(const struct selection *selection, const char *id);
void selection_free(struct selection *selection);

/* NULL if GPULAUNCH_STATE_DIR, XDG_STATE_HOME and HOME are all unset. */
char *record_state_folder(char *const *env);
/* Makes STATE/jobs-UID, and returns its real path. NULL, with errno, unless this user owns it. */
char *record_main_folder(char *const *env);
bool record_is_id(const char *text);

/* Replaces `record`, unless it returns false. The state may become lost or unknown. */
bool record_read(struct record *record, char *const *env, const char *id);
/* Adds the records that one of the typed words may mean. If there are no such words, it adds the
 * live ones and the last `most_ended` others. They come without what they measured, the last
 * written first. Those that it already has stay as they are. The hosts of a job with --hosts have
 * records too, which are left out while that of the whole job tells how they are. */
void records_read(struct records *records, size_t most_ended);
/* Moves the record into `records`, and returns its new place. */
struct record *records_keep(struct records *records, struct record *record);
/* The jobs of this name, or with NULL all of them. */
struct selection records_named(const struct records *records, const char *typed);
/* The live jobs of this name, or with NULL those that this process can reach; the oldest first. */
struct selection records_live(const struct records *records, const char *typed);
/* For qsort, on the items of a selection. */
int first_launched_first(const void *a, const void *b);
void records_free(struct records *records);

/* Which job is meant if several have the name, or if no name is given. A name also finds a job that
 * has ended. */
enum job_choice {
    CHOOSE_ONLY_LIVE,       /* running and queued jobs count alike, since a guess could do harm */
    CHOOSE_RUNNING,         /* a running job comes before queued ones */
    CHOOSE_RUNNING_OR_LAST, /* and with no live job, the last that ended is meant */
};

/* `typed` is one of records->typed, or NULL. `command`, such as "logs", is for the message
 * that asks to choose. Returns a record that `records` owns, or NULL. The first call on `records`
 * also reads what the job measured. */
struct record *record_find(struct records *records, const char *command, const char *typed,
                           enum job_choice choice, struct error *err);

/* Keeps one job's record until this process exits. It works on a thread, so that a stuck home
 * folder blocks nothing else. It also removes old records, makes the record again if that is
 * removed, and rewrites it every minute to show that the job is alive. It keeps both arguments. */
struct record_writer *record_writer_new(char *const *env, const char *id);
/* Does not wait. The first failure causes a warning. */
void record_write(struct record_writer *writer, const struct record *record);
/* Waits, for a few seconds at most, until the last one is written. */
void record_flush(struct record_writer *writer);
