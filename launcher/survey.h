/* Asks helpers what this node has. */
#pragma once

#include "base/error.h"
#include "health/inventory.h"

enum survey_depth { SURVEY_BASICS, SURVEY_USE, SURVEY_HEALTH };

/* A driver that hangs or crashes gives an inventory that says so. */
void survey_gpus(struct inventory *inventory, char *const *env, double timeout,
                 enum survey_depth depth);
/* The answer of health/python/find_libraries.py, or NULL. */
json_t *survey_libraries(const char *python, char *const *env, double timeout, struct error *err);
