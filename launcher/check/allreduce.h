/* The first all-reduce of a check, on the libraries that the ranks' torch will load. */
#pragma once

#include "health/probe/diagnosis.h"
#include "launcher/config/config.h"

/* Fills in the plan's libraries. `libraries` is query_libraries' answer, or NULL. */
void allreduce_choose_libraries(struct probe_plan *plan, const struct check_config *config,
                                const json_t *libraries);
/* With our own probe, or through PyTorch where NCCL is built into that. */
struct probe_result allreduce_run(struct probe_plan *plan, const struct check_config *config,
                                  const json_t *libraries, const char *python);
/* Unless someone has taken one of the GPUs since. */
struct probe_result allreduce_run_again(const struct probe_plan *plan);
/* Whether it was run, and did not pass. */
bool allreduce_failed(const struct probe_result *verdict);
/* Where our own probe has not passed, PyTorch gives a second opinion. If that passes, the verdict
 * is a pass that keeps our probe's `failure`, and the plan goes through PyTorch from then on. */
void allreduce_ask_torch(struct probe_plan *plan, const json_t *libraries, const char *python,
                         struct probe_result *verdict);
bool allreduce_torch_has_nccl(const json_t *libraries);
/* Looks again: someone may have started work on one of the plan's GPUs since it was made. */
bool allreduce_gpus_taken(const struct probe_plan *plan);
/* For further probes like the plan's, which all end within ten timeouts of `began`. */
struct diagnosis allreduce_diagnosis(const struct probe_plan *plan, const struct strv *interfaces,
                                     const struct nccl_settings *settings, double began);
