/* A name that one process at a time can hold, across users, and that the kernel frees when the
 * holder dies: an abstract socket. It covers one network namespace. */
#pragma once

#include "base/strv.h"

#include <sys/socket.h>

#define ABSTRACT_PREFIX "gpulaunch/"
#define JOB_LOCK_PREFIX "job/" /* with a job's id: the name that its supervisor listens on */

/* Gives a descriptor to keep open, or -1; errno is EADDRINUSE if someone else holds the name. */
int abstract_bind(const char *name);
/* A non-blocking connection to a holder that listens, or -1. */
int abstract_connect(const char *name);
/* False only if it is certain that nobody listens on it. */
bool abstract_is_listening(const char *name);
/* The process at the other end of a connection: anyone on the machine can reach, or hold, a name.
 */
struct ucred abstract_peer(int fd);
/* Adds what follows `prefix` in each name that is held in the network namespace of `pid`, or in
 * ours for 0. It disturbs no holder, and may miss a name while other sockets come and go. */
int abstract_list(struct strv *names, const char *prefix, pid_t pid);
