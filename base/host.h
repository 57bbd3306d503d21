/* This machine's name and identity, user names, and random identifiers. */
#pragma once

#include "base/text.h"

const char *host_name(void);
/* "BOOT/NETWORK": the kernel's boot id, and the network namespace of `pid` (0 for ours). Processes
 * with the same value see the same abstract sockets. A part that cannot be read is empty. */
struct label host_namespace_id(pid_t pid);
bool host_same_boot(const char *place);
void random_bytes(void *bytes, size_t length);
/* A version 4 UUID. */
struct label random_uuid(void);

/* The name in /etc/passwd, or else the number. getpwuid could block on a directory server. */
struct label user_name(uid_t uid);
