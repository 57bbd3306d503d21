/* Slurm's lists of nodes, such as "gpu[01-03,07],rack[1-2]n[1-4]". Containers have no scontrol. */
#pragma once

#include "base/strv.h"

/* Fails on a list that is malformed, empty, or longer than `most`. */
bool hostlist_expand(const char *list, size_t most, struct strv *names);
