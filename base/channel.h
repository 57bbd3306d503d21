/* Messages between the supervisor and its children: one JSON object a line, on a socket. */
#pragma once

#include "base/json.h"
#include "base/text.h"

/* Where a helper finds its end. */
#define CHANNEL_FD 3
/* A longer line is dropped, so a peer cannot exhaust the reader's memory. */
#define CHANNEL_LINE_MAX ((size_t)256 * 1024)

struct channel {
    int fd;
    struct text unread;
    bool skipping; /* inside an overlong line */
};

/* Takes the message over. Returns -1 if the peer is gone or does not read. */
int channel_send(int fd, json_t *message);
/* For a helper: names its next step, so that a hang or a crash can be placed. */
void channel_announce(const char *stage);
/* One read. Gives the bytes read, 0 at the end, or -1 if nothing is there yet. */
int channel_fill(struct channel *channel);
/* The next whole message, or NULL. Lines that are no JSON object are passed over. */
json_t *channel_next(struct channel *channel);
/* For a blocking descriptor: waits for a message, and gives NULL at the end. */
json_t *channel_receive(struct channel *channel);
void channel_close(struct channel *channel);
