/* Messages between the supervisor and its children: one JSON object a line, on a socket. */
#pragma once

#include "base/json.h"

/* The descriptor of the channel in a helper. */
#define CHANNEL_FD 3
/* A longer line is dropped, so a peer cannot exhaust the reader's memory. */
#define CHANNEL_LINE_MAX ((size_t)256 * 1024)

struct channel {
    int fd;
    struct text unread;
    struct text *other_lines; /* if not NULL, it gets the lines that are not JSON */
};

/* Takes ownership of `message`. Returns -1 if the peer is gone or does not read. */
int channel_send(int fd, json_t *message);
/* For a helper: reports its next step, so that we can say where it hung or crashed. */
void channel_announce(const char *stage);
/* For a helper: waits for the supervisor's next message, and returns NULL at the end. */
json_t *channel_request(void);
/* One read. Returns the bytes read, 0 at the end, or -1 if nothing is there yet. */
int channel_fill(struct channel *channel);
/* The next whole message, or NULL. Lines that are not a JSON object are ignored. */
json_t *channel_next(struct channel *channel);
void channel_close(struct channel *channel);
