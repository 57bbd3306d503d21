/* The folder of one run, in torchrun's layout:
 *
 *     LOG_DIR/RUNID_xxxxxxxx/attempt_N/LOCAL_RANK/{stdout.log,stderr.log,error.json}
 *     LOG_DIR/latest -> RUNID_xxxxxxxx */
#pragma once

#include "launcher/config/config.h"

/* Whether some output goes only to the files. */
bool logs_have_only_copy(const struct output_config *output, int ranks);
/* Whether --log-dir is /dev/null. */
bool logs_are_discarded(const struct output_config *output);
/* `folder` becomes NULL if no files are wanted. */
int logs_make_run_folder(char **folder, const struct config *config, int ranks, const char *run_id,
                         struct error *err);
/* Also makes a folder for each rank, and the run's folder if that has been removed. */
bool logs_make_attempt_folder(const char *run_folder, const char *folder, int ranks);
/* Fails early for a --log-dir on which logs_make_run_folder would fail. */
int logs_check_folder(const struct config *config, struct error *err);
