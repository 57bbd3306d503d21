/* What passes between the processes of a job that was started with --hosts.
 *
 * A frame holds any bytes, so arguments, variables and output need no quoting. It begins with a
 * mark, so a reader skips whatever else a login script prints. The header and FRAME_HELLO must stay
 * the same in all releases, which recognize each other by them. */
#pragma once

#include "base/json.h"

enum frame_kind {
    FRAME_NONE = 0,
    /* To a host. */
    FRAME_WORD = 'a',     /* one word of the command to start */
    FRAME_VARIABLE = 'v', /* NAME=VALUE, or a NAME to remove */
    FRAME_START = 's',    /* the folder */
    FRAME_SIGNAL = 'k',   /* one byte: its number */
    FRAME_ASK = 'q',      /* a line for the launcher's control socket */
    FRAME_PROCEED = 'g',  /* a line for host_node_meet */
    FRAME_DONE = 'd',     /* all has arrived, so the host's files may be removed */
    FRAME_PING = 'p',     /* it is sent back */
    /* From a host. */
    FRAME_HELLO = 'h', /* {"version", "id", "is_here", "variables"}, with a checksum of each */
    FRAME_STDOUT = '1',
    FRAME_STDERR = '2',
    FRAME_NEWS = 'n', /* an object from the launcher; see launcher/cluster/host_node.h */
    FRAME_EXIT = 'x', /* one byte: the launcher's exit code */
};

struct frame {
    enum frame_kind kind;
    struct text body;
};

void frame_add(struct text *out, enum frame_kind kind, const char *bytes, size_t length);
/* Takes ownership of `value`. */
void frame_add_json(struct text *out, enum frame_kind kind, json_t *value);
/* Moves the next whole frame from `unread` to `frame`, which starts zeroed. It frees the previous
 * body, so a loop that runs until it returns false has nothing to free. */
bool frame_take(struct text *unread, struct frame *frame);
