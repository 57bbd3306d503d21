/* `gpulaunch rerun`: makes the command line of a recorded job again. */
#pragma once

#include "launcher/config/options.h"

/* Changes to the job's folder, and gives its command, with the words that follow that in `args`. */
int rerun_prepare(struct strv *args, const struct options *options, struct error *err);
