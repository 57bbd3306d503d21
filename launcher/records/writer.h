/* Writes one job's record on a thread, so that a stuck home folder blocks nothing else. The thread
 * also removes old records, makes the record again if it is removed, and rewrites it every minute
 * to show that the job is alive. It runs until this process exits. */
#pragma once

#include "launcher/records/record.h"

struct record_writer *record_writer_new(char *const *env, const char *id);
/* A failure gives one warning. */
void record_write(struct record_writer *writer, const struct record *record);
/* Waits, in the supervisor's loop and for a few seconds at most, until the last one is written. */
void record_flush(struct record_writer *writer);
