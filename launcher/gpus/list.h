/* The value of --gpus: nvidia-smi's numbers or UUIDs, inside any inherited CUDA_VISIBLE_DEVICES. */
#pragma once

#include "base/error.h"
#include "health/gpus/inventory.h"

/* Gives the GPUs in the order typed. An error holds the reason, without the value. */
int gpu_list_select(const char *typed, const struct inventory *inventory, char *const *env,
                    struct gpu_set *chosen, struct error *err);
/* Whether a word of the command line can only be a further piece of a list. */
bool gpu_list_continues(const char *word);
