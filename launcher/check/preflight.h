/* The check before the start. Unless forced, it runs nothing on a GPU that someone is using. It
 * stops a job only if NCCL cannot work on GPUs that the user chose, a GPU that Slurm chose is
 * faulty or gives wrong sums, or a stated limit is missed. */
#pragma once

#include "launcher/check/local_check.h"
#include "launcher/gpus/allocation.h"
#include "launcher/process/question.h"

struct preflight_input {
    const struct allocation *allocation;
    struct question *library_search; /* may be open already; it is closed afterwards */
    double began;                    /* when the GPUs were read, by loop_now */
};

/* Adds the changes of --apply-fix to `fixes`, as env_merge takes them. */
int preflight_run(struct local_check *local, const struct preflight_input *input,
                  struct strv *fixes, struct error *err);
