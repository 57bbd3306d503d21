/* Signal names, and the signal state that the launcher inherited. */
#pragma once

#include "base/text.h"

/* "SIGTERM", or "signal 40". */
struct label signal_name(int number);
/* Takes SIGTERM, term or 15. Gives 0 for anything else. */
int signal_number(const char *typed);

/* Blocks all signals, so that they are only ever read from a descriptor, and undoes an inherited
 * "ignore" of SIGCHLD, which would make the kernel discard exit statuses. */
void signals_take_over(void);
bool signal_is_ignored(int number);
/* A non-blocking descriptor that delivers these signals. */
int signals_open(const sigset_t *signals);
/* The next pending signal, or 0. `sender` may be NULL; for SIGCHLD it gets the child. */
int signals_read(int fd, pid_t *sender);
