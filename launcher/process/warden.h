/* The second of the three processes of launcher/process/front.h. */
#pragma once

#include "launcher/process/front.h"

#define EMERGENCY_KILL_SECONDS 30

/* `commands` is the pipe from the front. Returns the exit code, in the warden and the supervisor.
 */
int warden_main(const struct config *config, supervised_work *work, int commands);
/* Makes this process a subreaper in a session of its own, woken when its parent dies. */
void subreaper_become(const char *name);
/* Kills and reaps everything of the job below this process. */
void subreaper_kill_all(void);
