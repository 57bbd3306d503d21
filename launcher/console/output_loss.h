/* Output of the ranks that is nowhere. It stops no rank, but the job is then no success. */
#pragma once

#include "base/alloc.h"

/* For any thread. The first call warns. */
void output_note_loss(const char *format, ...) PRINTF_LIKE(1, 2);
/* The first call's text, or NULL. */
const char *output_loss(void);
