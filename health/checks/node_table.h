/* The nodes of `gpulaunch check` beside each other. A node is like another if it is the same model
 * of machine, with the same model of GPU. */
#pragma once

#include "health/checks/rdma_ports.h"
#include "health/gpus/inventory.h"

struct node_readings {
    const char *machine; /* its model */
    const struct inventory *inventory;
    const struct gpu_set *tested;
    bool is_whole;         /* the user has not chosen among its GPUs */
    const json_t *summary; /* of its own all-reduce; may be NULL */
    double busbw;          /* the best of its measurements; negative for none */
    struct rdma_use ports;
};

#define AUTO_NODE_TABLE __attribute__((cleanup(node_table_free)))
#define NODE_TABLE_LEGEND "after each < is the median of the nodes of that model"

struct node_table {
    struct strv lines; /* the heading, and then one for each node */
    struct numbers behind;
    bool any_slow; /* in its own all-reduce */
};

json_t *node_table_row(const struct node_readings *node);
struct node_table node_table_make(const json_t *rows);
void node_table_free(struct node_table *table);
/* The endpoint's reducer for the rows. It gives {"text", "any_behind", "any_slow"}, the last for
 * the all-reduce alone. Every node gets it, so the text has a limited number of rows. */
json_t *node_table_reduce(const json_t *rows);
