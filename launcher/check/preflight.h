/* The check before the start. Unless forced, it runs nothing on a GPU that someone is using. It
 * stops a job only if NCCL cannot work on GPUs that the user chose, a GPU that Slurm chose is
 * faulty or gives wrong sums, or a stated limit is missed. */
#pragma once

#include "launcher/check/local_check.h"

#define NO_RANK_STARTED "no rank was started; --no-check starts them anyway"

/* Judges what is known of the GPUs without running anything on them, and sets `is_due`. */
int preflight_review(struct local_check *check, struct error *err);
/* Takes the answer of the search, if that has not been done. Without one, nothing is due. */
int preflight_find_libraries(struct local_check *check);
/* Runs this node's all-reduce, if it is due. Adds the changes of --apply-fix to `fixes`, as
 * env_merge takes them. */
int preflight_allreduce(struct local_check *check, struct strv *fixes, struct error *err);
