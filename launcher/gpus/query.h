/* Asks helpers what this node has. */
#pragma once

#include "health/gpus/inventory.h"
#include "launcher/process/question.h"

struct gpu_query {
    char *const *env;
    double timeout;
    enum inventory_depth depth;
    bool in_order;           /* CUDA is asked how it numbers the GPUs */
    struct strv known_order; /* an earlier cuda_order, so that CUDA is not asked again */
};

/* If the driver hangs or crashes, the inventory says so. Returns the seconds that it took. */
double query_gpus(struct inventory *inventory, const struct gpu_query *query);
/* Opens the question that health/probe/python/find_libraries.py answers. */
void query_libraries(struct question *question, const char *python, char *const *env);
