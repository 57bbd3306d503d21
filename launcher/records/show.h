/* A job as `gpulaunch show --json` prints it, and its short forms for people. */
#pragma once

#include "launcher/records/record.h"

enum time_use {
    TIME_QUEUED,
    TIME_CHECKING,
    TIME_STARTING,
    TIME_TRAINING,
    TIME_STALLED,
    TIME_RESTARTING,
    TIME_USE_COUNT
};

extern const char *const time_uses[TIME_USE_COUNT];

/* What a record of an earlier release lacks is null or empty. */
json_t *show_to_json(const struct record *record);
/* Its steps, its time and what held it back, on one line. */
char *show_summary(const json_t *job);
/* A few words from the message of a cause: "ValueError: shard 17 is empty". */
char *show_error(const char *message);
/* "9.8", "120" or "0.033". */
struct label show_speed(double steps_per_second);
