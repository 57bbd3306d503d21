/* This machine's name, and random identifiers. Neither can block. */
#pragma once

#include "base/text.h"

const char *host_name(void);
void random_bytes(void *bytes, size_t length);
/* A version 4 UUID. */
struct label random_uuid(void);
