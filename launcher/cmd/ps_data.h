/* `gpulaunch ps`: one document of the GPUs and this user's jobs, and the same as a screen. */
#pragma once

#include "launcher/cmd/gpu_usage.h"

json_t *overview_make(const struct gpu_usage *gpu_usage, const struct config *config);
/* Commands are cut to fit `width` columns. */
char *overview_screen(const json_t *overview, size_t width);
