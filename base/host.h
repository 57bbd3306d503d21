/* This machine's name, and random identifiers.  */
#pragma once

#include "base/text.h"

const char *host_name(void);
/* "BOOT/NETWORK": this run of this kernel, and the network namespace of `pid`, or ours for 0. That
 * is as far as a name of base/abstract_socket.h reaches. A part that cannot be read is empty. */
struct label host_place(pid_t pid);
bool host_same_boot(const char *place);
void random_bytes(void *bytes, size_t length);
/* A version 4 UUID. */
struct label random_uuid(void);

/* A name from /etc/passwd alone, since getpwuid may wait for a directory server; or the number. */
struct label user_name(uid_t uid);
