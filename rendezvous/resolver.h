/* Resolves a name on a separate thread, since a name server may take minutes to time out. */
#pragma once

#include "rendezvous/address.h"

struct resolved {
    union address addresses[8];
    size_t count;
    const char *problem; /* if there are none */
};

struct resolver *resolver_start(const char *name);
/* NULL until it is known. */
const struct resolved *resolver_result(const struct resolver *resolver);
/* Does not wait. `*resolver` may be NULL, and is set to NULL. */
void resolver_drop(struct resolver **resolver);
