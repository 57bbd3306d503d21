/* The first all-reduce of a check, on the libraries that the ranks' torch will load. */
#pragma once

#include "health/diagnosis.h"
#include "launcher/config.h"

/* Fills in the plan's libraries. `libraries` is survey_libraries' answer, or NULL. */
void allreduce_choose_libraries(struct probe_plan *plan, const struct check_config *config,
                                const json_t *libraries);
/* Where our own probe fails, PyTorch gives a second opinion. If that passes, the verdict is a pass
 * that keeps our probe's `failure`, and the plan goes through PyTorch from then on. */
struct probe_verdict allreduce_run(struct probe_plan *plan, const struct check_config *config,
                                   const json_t *libraries, const char *python);
bool allreduce_torch_has_nccl(const json_t *libraries);
/* Looks again: someone may have started work on one of the plan's GPUs since it was made. */
bool allreduce_gpus_taken(const struct probe_plan *plan);
/* For further probes like the plan's, which all end within ten timeouts of `began`. */
struct diagnosis allreduce_diagnosis(const struct probe_plan *plan, const struct strv *interfaces,
                                     double began);
