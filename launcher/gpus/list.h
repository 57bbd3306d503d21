/* The value of --gpus: nvidia-smi's numbers or UUIDs, inside any inherited CUDA_VISIBLE_DEVICES. */
#pragma once

#include "health/gpus/inventory.h"

/* Gives the GPUs in the order typed. An error gives the reason, and the caller adds the value. */
int gpu_list_select(const char *typed, const struct inventory *inventory, char *const *env,
                    struct gpu_set *chosen, struct error *err);
