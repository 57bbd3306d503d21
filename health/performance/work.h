/* What the hook has counted in one process since it started. Times are clock_now's, or 0. */
#pragma once

#include "base/json.h"

struct work {
    pid_t pid; /* 0 until it has reported */
    double heard_at;
    bool has_optimizer;
    int64_t steps, batches;
    double first_step, last_step, first_batch;
    int native_thread; /* that made the last step, or 0 */
    int workers;       /* of the DataLoader that it last used */
    /* Seconds spent waiting for data; of those, while an epoch's workers start; and collecting. */
    double data, epoch_starts, gc;
};

/* Does nothing unless the hook's message has "work". */
void work_read(struct work *work, const json_t *message, pid_t sender);
