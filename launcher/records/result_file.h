/* The file of --report or --junit. It replaces only an empty file or an earlier result of ours.
 *
 * The earlier one is removed at the start, so whatever is there at the end was written meanwhile,
 * as by another node that was given the same path. Ours then goes beside it, to
 * NAME.also-from-HOST.EXT. */
#pragma once

#include "base/common.h"

struct result_file;

/* Changes nothing, and may block. A process has one result, which keeps `option` and `path`. */
struct result_file *result_file_check(const char *option, const char *path, char *const *env,
                                      struct error *err);
/* For the supervisor, once the command line is known to be good: removes the earlier result, so
 * that an old success is not left there if this run is killed. Takes NULL, and acts once. */
void result_file_begin(struct result_file *file);
bool result_file_has_begun(const struct result_file *file);
int result_file_write(struct result_file *file, const char *content, struct error *err);
