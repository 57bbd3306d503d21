/* The report's "bad_nodes": the nodes whose hardware has failed, and how to leave them out. */
#pragma once

#include "health/gpus/inventory.h"

/* Adds this node to the array `list`, which may be NULL. `finding` is a finding's id. */
void bad_nodes_add(json_t *list, const char *finding, const struct gpu_set *gpus, char *const *env);
/* Adds lines to `*message`, if a scheduler has a name for any of the nodes. */
void bad_nodes_advise(char **message, const json_t *list, char *const *env);
