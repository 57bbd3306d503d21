#include "launcher/job/timeline.h"

/* So that a crash loop does not fill the record. The first attempt and the last ones stay. */
#define MOST_ATTEMPTS 100
#define WHOLE_CAUSES 5 /* of the last attempts, besides that of the first */
#define LONGEST_LINE 300

void timeline_enter(struct timeline *timeline, enum time_use use)
{
    double now = clock_now();
    timeline->spent[timeline->use] += timeline->since > 0 ? now - timeline->since : 0;
    timeline->since = now;
    timeline->use = use != TIME_CHECKING && timeline->history ? TIME_RESTARTING : use;
}

void timeline_begin_attempt(struct timeline *timeline, int number)
{
    timeline_enter(timeline, TIME_STARTING);
    timeline->ranks_run = true;
    timeline->stopped_at = 0;
    timeline->history = timeline->history ? timeline->history : json_array();
    json_array_append_new(timeline->history,
                          json_pack("{si so sn sn}", "attempt", number, "started",
                                    encode_rounded(clock_read(CLOCK_REALTIME), 3), "ended",
                                    "cause"));
}

/* Only now is it known how much of the attempt was its start. */
static void divide_attempt(struct timeline *timeline, const struct progress *progress,
                           double trains_since)
{
    double end = timeline->stopped_at > 0 ? timeline->stopped_at : clock_now();
    double began = fmin(fmax(trains_since, timeline->since), end);
    double is_stalled_for = progress_stalled_for(progress, end);
    double stalled = fmin(progress->stalled + is_stalled_for, end - began);
    timeline->spent[timeline->use] += began - timeline->since;
    timeline->spent[TIME_STALLED] += stalled;
    timeline->spent[TIME_TRAINING] += end - began - stalled;
    if (began < end)
        timeline->use = is_stalled_for > 0 ? TIME_STALLED : TIME_TRAINING;
    timeline->since = end;
    timeline->ranks_run = false;
}

static json_t *last_attempt(const struct timeline *timeline)
{
    return json_array_get(timeline->history, json_array_size(timeline->history) - 1);
}

static void shorten_cause(json_t *cause)
{
    const char *message = field_text(cause, "message");
    AUTO_FREE char *line =
        xformat("%.*s", (int)fmin(LONGEST_LINE, (double)strcspn(message, "\n")), message);
    fields_add(cause, json_pack("{so sn}", "message", encode_text(line), "exception"));
}

void timeline_end_attempt(struct timeline *timeline, const struct progress *progress,
                          double trains_since, json_t *cause)
{
    divide_attempt(timeline, progress, trains_since);
    json_t *history = timeline->history;
    fields_add(last_attempt(timeline),
               json_pack("{so so}", "ended", encode_rounded(clock_read(CLOCK_REALTIME), 3), "cause",
                         cause));
    size_t count = json_array_size(history);
    if (count > WHOLE_CAUSES + 1)
        shorten_cause(json_object_get(json_array_get(history, count - WHOLE_CAUSES - 1), "cause"));
    if (count > MOST_ATTEMPTS)
        json_array_remove(history, 1);
}

void timeline_restart(struct timeline *timeline)
{
    timeline->use = timeline->history ? TIME_RESTARTING : timeline->use;
}

json_t *timeline_to_json(const struct timeline *timeline, const struct progress *progress,
                         double trains_since)
{
    struct timeline copy = *timeline;
    if (copy.ranks_run)
        divide_attempt(&copy, progress, trains_since);
    timeline_enter(&copy, copy.use);
    json_t *object = json_pack("{sn}", "total");
    double total = 0;
    for (int use = 0; use < TIME_USE_COUNT; use++) {
        json_object_set_new(object, time_uses[use], encode_rounded(fmax(0, copy.spent[use]), 3));
        total += field_number(object, time_uses[use]);
    }
    json_object_set_new(object, "total", encode_rounded(total, 3));
    return object;
}
