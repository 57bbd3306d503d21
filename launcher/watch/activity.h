/* Whether what is left of a job is still saving something. A checkpoint or an upload moves 100 kB a
 * second or more, with pauses; a monitor's line a second does not count. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct activity {
    /* Ranks that train on also move data, between each other. So for them only files count, and
     * what they send to a web server. */
    bool of_ranks;
    struct activity_sample *samples; /* by pid */
    size_t count;
    double began; /* 0 before the first step */
    double sampled_at;

    bool writing;
    bool computing;
    pid_t writer; /* the one that has written most of late */
};

/* Call on every turn while the attempt ends. A quick end costs nothing. */
void activity_step(struct activity *activity, bool of_ranks, double now);
void activity_free(struct activity *activity);
