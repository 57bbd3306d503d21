/* The folder of one run, in torchrun's layout:
 *
 *     LOG_DIR/RUNID_xxxxxxxx/attempt_N/LOCAL_RANK/{stdout.log,stderr.log,error.json}
 *     LOG_DIR/latest -> RUNID_xxxxxxxx */
#pragma once

#include "launcher/config.h"

/* Whether some output will be nowhere but in the files. */
bool logs_matter(const struct output_config *output, int ranks);
/* `folder` becomes NULL if no files are wanted or possible. */
int logs_make_run_folder(char **folder, const struct config *config, int ranks, const char *run_id,
                         const char *scratch, struct error *err);
/* With a folder for each rank. NULL on failure, which costs the files and not the job. */
char *logs_make_attempt_folder(const char *run_folder, int attempt, int ranks);
/* Refuses a --log-dir that logs_make_run_folder would. */
int logs_check_folder(const struct config *config, struct error *err);
