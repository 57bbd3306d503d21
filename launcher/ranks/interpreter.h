/* Finds what the ranks will execute, so that a missing file is named before any GPU is touched. */
#pragma once

#include "launcher/config/config.h"

/* The interpreter: --python, PYTHON_EXEC, the one beside gpulaunch if gpulaunch was started by its
 * path and that environment has torch, the active environment's, PATH's. */
char *program_find_python(const struct config *config, struct error *err);
/* For check and exec, which need none unless --python named it. `why_none` gets the reason. */
int program_find_python_to_check(const struct config *config, char **python, char **why_none,
                                 struct error *err);
/* Refuses a --nccl-lib or --cudart-lib that is not there. */
int program_check_libraries(const struct check_config *config, struct error *err);
/* The file to execute: the interpreter, or with --no-python the program. */
char *program_find(const struct config *config, struct error *err);
/* Why execve failed with this errno, and what to do. */
char *program_explain(const char *path, int cause, bool exists);
