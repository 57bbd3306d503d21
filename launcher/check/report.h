/* The reports of `gpulaunch check`: the screen, JSON and JUnit XML, for one host or for several.
 *
 * Both functions print the report, write the JUnit file if there is one, and return the exit code,
 * or -1 if that file cannot be written. */
#pragma once

#include "health/checks/findings.h"
#include "launcher/config/config.h"
#include "launcher/records/result_file.h"

int check_report(const struct config *config, const struct findings *findings,
                 struct result_file *junit, struct error *err);
/* `documents` has, in the order of the nodes, {"host": its name as typed, "check": its document
 * from `check --json` or null, "problem": why there is none}. They become "hosts" in the JSON, and
 * are changed for that. */
int check_report_hosts(const struct config *config, json_t *documents, struct result_file *junit,
                       struct error *err);
