/* The ranks' standard streams in one attempt. They are inherited unless logs are asked for; then
 * one thread copies them, so that a slow disk or terminal can block a rank, but not the loop. */
#pragma once

#include "launcher/ranks/environment.h"

struct capture;

struct capture *capture_new(const struct plan *plan);
/* Fills in a rank's descriptors 0 to 2. The caller closes those above 2 after the spawn. */
int capture_connect(struct capture *capture, int local_rank, int *fds, struct error *err);
int capture_start(struct capture *capture, struct error *err);
/* Once the writers are gone: copies what is left in the pipes. */
void capture_finish(struct capture *capture);
/* After capture_finish: the end of what a rank printed, or NULL unless its stderr was captured. */
const char *capture_tail(struct capture *capture, int local_rank);
/* Takes NULL. If its disk has not answered yet, it is added to `unfinished` instead. */
void capture_free(struct capture *capture, struct capture **unfinished);
/* At the end of the job: waits for the output of that list. */
void capture_await_files(struct capture *unfinished);
