/* The host's RAM and /dev/shm, as causes of SIGKILL and SIGBUS. */
#pragma once

#include "base/text.h"

/* A number that could not be read is -1. */
struct oom_counters {
    long long cgroup_kills;
    long long host_kills;
};

struct oom_counters oom_read(void);
/* Adds whether the OOM killer has run since `before`, with the memory limit and the peak. */
void oom_explain(struct text *text, struct oom_counters before);
/* Adds the size of /dev/shm and what is free. */
void shm_describe(struct text *text);
