/* What a probe rank measures once its sums are verified. */
#pragma once

#include "health/probe/probe_session.h"

struct buffers {
    float *send;
    float *receive;
    size_t count;
};

/* Gives the seconds that one round took. */
double measure_all_reduce(const struct session *session, const struct buffers *buffers, int rounds);
/* Adds to `result` what the request's depth asks for. */
void measure_all(struct session *session, const struct buffers *buffers, json_t *result);
