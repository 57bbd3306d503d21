#include "health/performance/work.h"

#define MOST_COUNTED (1LL << 48) /* so that sums cannot overflow */

#define WORK(member) FIELD(work, member)
static const struct field fields[] = {WORK(has_optimizer), WORK(steps),     WORK(batches),
                                      WORK(first_step),    WORK(last_step), WORK(first_batch),
                                      WORK(native_thread), WORK(workers),   WORK(data),
                                      WORK(epoch_starts),  WORK(gc),        {0}};

static int64_t as_count(int64_t number)
{
    return number < 0 || number > MOST_COUNTED ? 0 : number;
}

void work_read(struct work *work, const json_t *message, pid_t sender)
{
    const json_t *object = json_object_get(message, "work");
    if (!object)
        return;
    *work = (struct work){.pid = sender, .heard_at = clock_now()};
    fields_read(work, fields, object);
    work->steps = as_count(work->steps);
    work->batches = as_count(work->batches);
    /* In a time namespace, the rank's clock is not ours. */
    double shift = work->heard_at - field_number(message, "time");
    double *times[] = {&work->first_step, &work->last_step, &work->first_batch};
    for (size_t i = 0; i < COUNT_OF(times); i++)
        if (*times[i] > 0)
            *times[i] = fmin(*times[i] + (fabs(shift) > 60 ? shift : 0), work->heard_at);
}
