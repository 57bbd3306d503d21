/* Resolves a name on a thread of its own, since a name server may take minutes to say nothing. */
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
/* Does not wait. Takes NULL, and leaves it. */
void resolver_drop(struct resolver **resolver);
