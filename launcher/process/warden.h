/* The second of the three processes of launcher/process/front.h. */
#pragma once

#include "launcher/process/subreaper.h"

/* `commands` is the pipe from the front. Gives the exit code, in the warden and the supervisor. */
int warden_main(const struct supervision *supervision, int commands);
