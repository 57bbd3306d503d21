/* A name that one process at a time can hold, across users, and that the kernel frees when the
 * holder dies: an abstract socket. It covers one network namespace. */
#pragma once

#define CLAIM_PREFIX "gpulaunch/"

/* Gives a descriptor to keep open, or -1; errno is EADDRINUSE if someone else holds the name. */
int claim_name(const char *name);
