/* Standard output and error, behind bounded queues and writer threads, so that a blocked terminal
 * stalls nothing. O_NONBLOCK is no option: it would reach the user's shell as well. */
#pragma once

#include "launcher/mixer.h"

enum outlet_manner {
    OUTLET_PATIENT, /* keep pace with a reader that is slow, but do not wait for one that is stuck
                     */
    OUTLET_AT_ONCE,
    OUTLET_RESERVE, /* at once, with room in reserve */
};

/* Until this is called, writes go directly. */
void outlet_start(void);
/* For any thread. Returns false if the queue is full, and the bytes are dropped. */
bool outlet_write(int fd, struct source *source, const char *bytes, size_t length,
                  enum outlet_manner manner);
/* Waits for what is queued, giving up once nothing has moved for `patience` seconds.
 * Returns whether all was written. */
bool outlet_flush(double patience);
