/* Where a job's time went, and the history of its attempts. */
#pragma once

#include "health/performance/progress.h"
#include "launcher/records/show.h"

struct timeline {
    double spent[TIME_USE_COUNT];
    enum time_use use; /* of the time since then; while ranks run, of that before they train */
    double since;      /* by clock_now */
    bool ranks_run;
    double stopped_at; /* when they were told to stop, or 0 */
    json_t *history;
};

/* Not while ranks run. After an attempt, a wait or a start counts as restarting. */
void timeline_enter(struct timeline *timeline, enum time_use use);
void timeline_begin_attempt(struct timeline *timeline, int number);
/* `trains_since` is that of performance_trains_since. Takes ownership of `cause`. */
void timeline_end_attempt(struct timeline *timeline, const struct progress *progress,
                          double trains_since, json_t *cause);
/* The time since the ranks were told to stop belongs to this restart. */
void timeline_restart(struct timeline *timeline);
json_t *timeline_to_json(const struct timeline *timeline, const struct progress *progress,
                         double trains_since);
