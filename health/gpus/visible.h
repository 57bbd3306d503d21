/* How CUDA reads CUDA_VISIBLE_DEVICES. NVML ignores the variable, so we must apply it. */
#pragma once

#include "health/gpus/inventory.h"

/* The GPUs that a process with this environment sees, as cuda:0, cuda:1 and so on. If CUDA would
 * stop at a bad entry, `dropped` (which may be NULL) gets that entry and the reason. */
struct gpu_set visible_gpus(const struct inventory *inventory, char *const *env,
                            struct text *dropped);
/* The value that shows exactly these GPUs under CUDA_DEVICE_ORDER=PCI_BUS_ID. */
char *visible_value(const struct gpu_set *set);
