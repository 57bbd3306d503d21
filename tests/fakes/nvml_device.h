/* What the files of the stand-in NVML share. */
#pragma once

#include "node.h"

#include <nvml.h>

struct nvmlDevice_st {
    int gpu;
    const json_t *config;
};

nvmlReturn_t fake_nvml_enter(const char *call, nvmlDevice_t device);

/* Refuses a call before nvmlInit, and plays its planted fault. */
#define ENTER(device)                                                                              \
    do {                                                                                           \
        nvmlReturn_t refused = fake_nvml_enter(__func__, device);                                  \
        if (refused)                                                                               \
            return refused;                                                                        \
    } while (0)
